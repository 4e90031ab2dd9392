// Copies from the cache into shared memory. FP8 lands at the start of its chunk, and the thread
// that copied it expands it there.

DEVICE void start_cached_copy(T* to, const Cached* from, bool present) {
    if constexpr (IS_FP8) {
        start_small_copy<PER_CHUNK<T>>(to, from, present);
    } else {
        start_copy(to, from, present);
    }
}

DEVICE void finish_cached_copy(T* to, float scale) {
    if constexpr (IS_FP8)
        store_chunk(to, load_cached(reinterpret_cast<const Cached*>(to)).expanded(scale));
}

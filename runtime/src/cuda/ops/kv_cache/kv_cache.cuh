// What the attention kernels share: the cache's layout.
//
// Given: T, the Cached type, which is T or fp8, HEAD_WIDTH of a key, VALUE_WIDTH, KV_HEADS,
// PAGE_TOKENS, KEY_PITCH, VALUE_PITCH.

// Keys, and likewise values, lie as [page][head][position in the page][pitch].
DEVICE i64 cache_row(int page, int head, int position) {
    return (i64(page) * KV_HEADS + head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

constexpr bool IS_FP8 = SAME<Cached, fp8>;

template <int LANES>
DEVICE void store_cached(Cached* to, const float (&values)[LANES], float scale) {
    if constexpr (IS_FP8) {
        float rounded[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) rounded[lane] =
            widen(narrow<T>(values[lane]));
        store_fp8(to, rounded, scale);
    } else {
        store(to, values);
    }
}

// What the cache has for a chunk of T.
struct alignas(PER_CHUNK<T> * sizeof(Cached)) CachedChunk {
    u32 words[PER_CHUNK<T> * sizeof(Cached) / 4];

    DEVICE Chunk expanded(float scale) const {
        if constexpr (IS_FP8) return expand_fp8<T>(words, 0, scale);
        Chunk chunk;
        UNROLL for (int word = 0; word < sizeof(words) / 4; word++) chunk.words[word] = words[word];
        return chunk;
    }
};

DEVICE CachedChunk load_cached(const Cached* from) {
    CachedChunk chunk;
    if constexpr (IS_FP8) {
        const u64 quantized = SAME<T, float> ? *reinterpret_cast<const u32*>(from)
                                             : *reinterpret_cast<const u64*>(from);
        UNROLL for (int word = 0; word < sizeof(chunk) / 4; word++) chunk.words[word] =
            quantized >> 32 * word;
    } else {
        const Chunk loaded = load_chunk(from);
        UNROLL for (int word = 0; word < sizeof(chunk) / 4; word++) chunk.words[word] =
            loaded.words[word];
    }
    return chunk;
}

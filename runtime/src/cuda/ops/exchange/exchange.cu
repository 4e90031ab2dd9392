// A collective between peers, by itself: every rank's run of elements is added up, or laid out.
//
// Given: THREADS.

enum Type { F32, BF16, F16 };

template <class T>
DEVICE void exchange_as(const void* run, i64 count, bool gathers, void* to) {
    const T* const x = static_cast<const T*>(run);
    T* const out = static_cast<T*>(to);
    for (i64 at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
        if (gathers) {
            UNROLL for (int rank = 0; rank < RANKS; rank++) out[rank * count + at] =
                *on_rank(rank, x + at);
        } else {
            float sum[1];
            load_sum(x + at, sum);
            store(out + at, sum);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) exchange(PARAMS) {
    meet(peers);
    if (dtype == F32) exchange_as<f32>(x, count, gathers, out);
    if (dtype == BF16) exchange_as<bf16>(x, count, gathers, out);
    if (dtype == F16) exchange_as<f16>(x, count, gathers, out);
}

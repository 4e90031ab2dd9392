// Rotary positions from tables of cosines and sines, with a thread for each element.
//
// Given: T, THREADS, X_PITCH, TOKEN_WIDTH, HEAD_WIDTH, the PAIRS of a head that rotate,
// INTERLEAVED.

extern "C" __global__ void __launch_bounds__(THREADS) rope(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= elements) return;
    const i64 token = at / TOKEN_WIDTH;
    const T* const own = x + token * X_PITCH + at % TOKEN_WIDTH;
    const int column = at % HEAD_WIDTH;
    float value = widen(*own);
    if (column < 2 * PAIRS) {
        constexpr int APART = INTERLEAVED ? 1 : PAIRS;
        const bool is_second = column / APART % 2;
        const i64 pair = token * PAIRS + (INTERLEAVED ? column / 2 : column % PAIRS);
        const float partner = is_second ? widen(own[-APART]) : -widen(own[APART]);
        value = value * cosines[pair] + partner * sines[pair];
    }
    out[at] = narrow<T>(value);
}

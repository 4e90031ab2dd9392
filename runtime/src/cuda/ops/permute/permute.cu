// Gathers the columns of `x` into the order of a matrix; see `core/tiled.rs`. A thread writes 8 of
// them.
//
// Given: T, THREADS, WIDTH, X_PITCH, and if it HAS_EXPERTS, MATRIX_BYTES and the SLOTS_PER_ROW of
// `x`.

extern "C" __global__ void __launch_bounds__(THREADS) permute(PARAMS) {
    constexpr int LANES = 8;
    let_next_kernel_start();
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * LANES, row = first / WIDTH;
    if (row >= rows) return;
    if constexpr (HAS_EXPERTS) wait_for_earlier_kernels();
    const int expert = HAS_EXPERTS ? experts[row] : 0;
    if (expert == ELSEWHERE) return;
    const int* const order =
        reinterpret_cast<const int*>(orders + expert * MATRIX_BYTES) + first % WIDTH;
    const Chunk columns[] = {load_chunk(order), load_chunk(order + LANES / 2)};
    wait_for_earlier_kernels();

    float values[LANES];
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        const int column = columns[lane / 4].words[lane % 4];
        values[lane] = column < 0 ? 0.0f : widen(x[row / SLOTS_PER_ROW * X_PITCH + column]);
    }
    store(out + first, values);
}

// Copies the rows of a table that `indices` name, a block a row. Indices outside it give zeros.
//
// Given: T, the table's Element, which if fp8 has a scale, THREADS, WIDTH, PITCH of the table,
// LANES.

extern "C" __global__ void __launch_bounds__(THREADS) gather(PARAMS) {
    let_next_kernel_start();
    const int row = indices[blockIdx.x] - first;
    wait_for_earlier_kernels();
    for (int column = threadIdx.x * LANES; column < WIDTH; column += THREADS * LANES) {
        float values[LANES] = {};
        if (row >= 0 && row < rows) load(table + i64(row) * PITCH + column, values);
        if constexpr (SAME<Element, fp8>) {
            UNROLL for (float& value : values) value *= scale;
        }
        store(out + i64(blockIdx.x) * WIDTH + column, values);
    }
}

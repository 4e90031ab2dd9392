// Copies the rows of a table that `indices` name, a block a row. Indices outside it give zeros.
//
// Given: T, the table's Element, which if fp8 has a scale, THREADS, WIDTH, PITCH of the table,
// LANES, and the Index. An f32 is the model's own, and gives NaN unless it is below `all_rows`.

extern "C" __global__ void __launch_bounds__(THREADS) gather(PARAMS) {
    let_next_kernel_start();
    if constexpr (SAME<Index, float>) wait_for_earlier_kernels();
    const Index index = indices[blockIdx.x];
    const bool is_known = !SAME<Index, float> || (index >= 0 && index < all_rows);
    const int row = is_known ? int(index) - first : -1;
    wait_for_earlier_kernels();
    for (int column = threadIdx.x * LANES; column < WIDTH; column += THREADS * LANES) {
        float values[LANES] = {};
        if (!is_known) fill(__uint_as_float(0x7fc00000), values);
        if (row >= 0 && row < rows) load(table + i64(row) * PITCH + column, values);
        if constexpr (SAME<Element, fp8>) {
            UNROLL for (float& value : values) value *= scale;
        }
        store(out + i64(blockIdx.x) * WIDTH + column, values);
    }
}

// A thread for each element of a lookup. An operand without an address is zeros.
//
// Given: THREADS, T, the types of an Entry and an Index, the LEN and STRIDE of the entries, and
// where an element lies `in_table` and `in_indices`.

extern "C" __global__ void __launch_bounds__(THREADS) lookup(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= elements) return;
    const float index = indices ? widen(indices[in_indices(at)]) : 0.0f;
    out[at] = narrow<T>(table ? entry_of<LEN, STRIDE>(table + in_table(at), index) : 0.0f);
}

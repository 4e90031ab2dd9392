// A region in a kernel of its own.
//
// Given: Region, THREADS in a block, ROW_THREADS that share a row.

extern "C" __global__ void __launch_bounds__(THREADS)
    region(const __grid_constant__ Operands<Region> operands, i64 rows) {
    let_next_kernel_start();
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= rows * ROW_THREADS) return;

    Row<Region, ROW_THREADS, ToMemory<Region>> row(operands, thread / ROW_THREADS,
                                                   thread % ROW_THREADS, {operands});
    row.fetch(WEIGHT);
    wait_for_earlier_kernels();
    row.fetch(ACTIVATION);
    Region::body(row);
}

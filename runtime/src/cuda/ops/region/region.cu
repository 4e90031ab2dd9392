// A region in a kernel of its own.
//
// Given: Region, THREADS in a block, ROW_THREADS that share a row.

extern "C" __global__ void __launch_bounds__(THREADS) region(PARAMS) {
    run_region<Region, THREADS, ROW_THREADS>(operands, rows, ToMemory<Region>{operands});
}

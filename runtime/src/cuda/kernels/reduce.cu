// An all-reduce and the region that reads it, such as residual and norm. The sum is never stored.
//
// Given: Region, and the THREADS that share a row.

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce(const __grid_constant__ Peers peers, const __grid_constant__ Operands<Region> operands,
           i64 rows) {
    Row<Region, THREADS, ToMemory<Region>> row(operands, blockIdx.x, threadIdx.x, {operands});
    if (row.index < rows) row.fetch(WEIGHT);
    meet(peers);
    while (row.index < rows) {
        row.fetch(ACTIVATION);
        Region::body(row);
        row.index += gridDim.x;
        if (row.index < rows) row.fetch(WEIGHT);
    }
}

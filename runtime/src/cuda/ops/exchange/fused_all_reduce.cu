// An all-reduce and the region that reads it, such as residual and norm. The sum is never stored,
// and a result may be quantised.
//
// Given: Region, the THREADS that share a row, and a First region that makes this rank's term.

// A block makes the rows that the same block of each rank will read.
template <class Term>
DEVICE void make_term(const Operands<Term>& operands, i64 rows) {
    if constexpr (!SAME<Term, NoRegion>) {
        wait_for_earlier_kernels();
        for (i64 index = blockIdx.x; index < rows; index += gridDim.x) {
            Row<Term, THREADS, ToMemory<Term>> row(operands, index, threadIdx.x, {operands});
            row.fetch(ACTIVATION);
            Term::body(row);
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) fused_all_reduce(PARAMS) {
    Row<Region, THREADS, Quantizer<THREADS>> row(operands, blockIdx.x, threadIdx.x,
                                                 {operands, quantized, static_scale});
    if (row.index < rows) row.fetch(WEIGHT);
    make_term(first, rows);
    meet(peers);
    while (row.index < rows) {
        row.fetch(ACTIVATION);
        Region::body(row);
        finish_row(row.write, row);
        row.index += gridDim.x;
        if (row.index < rows) row.fetch(WEIGHT);
    }
}

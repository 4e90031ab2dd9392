// Up to four independent regions in one kernel, each on blocks of its own.
//
// Given: THREADS, and Region0 to Region3, each with the ROW_THREADS that share its rows.

// Returns the first block of the next.
template <int ROW_THREADS, class Region>
DEVICE int run_from(int first, const Operands<Region>& operands, int rows) {
    const int end = first + ceil_div(rows * ROW_THREADS, THREADS);
    if constexpr (!SAME<Region, NoRegion>) {
        if (blockIdx.x >= first && blockIdx.x < end) {
            run_region<Region, THREADS, ROW_THREADS>(operands, rows, ToMemory<Region>{operands},
                                                     first);
        }
    }
    return end;
}

extern "C" __global__ void __launch_bounds__(THREADS) regions(PARAMS) {
    int block = run_from<ROW_THREADS_0>(0, first, first_rows);
    block = run_from<ROW_THREADS_1>(block, second, second_rows);
    block = run_from<ROW_THREADS_2>(block, third, third_rows);
    run_from<ROW_THREADS_3>(block, fourth, fourth_rows);
}

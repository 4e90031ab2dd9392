// A region, such as a norm or an activation, whose result is quantised on its way to memory.
//
// Given: THREADS in a block, ROW_THREADS that share a row.

extern "C" __global__ void __launch_bounds__(THREADS) quantize(PARAMS) {
    run_region<Region, THREADS, ROW_THREADS>(operands, rows,
                                             Quantizer<ROW_THREADS>{operands, out, static_scale});
}

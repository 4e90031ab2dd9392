// Runs a user's function.
//
// Given: THREADS, and the USER_CALL, which may be PER_SEQUENCE.

extern "C" __global__ void __launch_bounds__(THREADS) custom(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
#ifdef PER_SEQUENCE
    const auto [first_row, rows, first_position, slot] = sequences[blockIdx.y];
    const Sequence sequence = {first_row, rows, first_position};
    if (rows == 0) return;
#endif
    USER_CALL;
}

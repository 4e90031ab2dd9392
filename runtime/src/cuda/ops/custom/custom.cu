// Runs a user's function.
//
// Given: THREADS, and the USER_CALL.

extern "C" __global__ void __launch_bounds__(THREADS) custom(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    USER_CALL;
}

// Zeroes the state of each sequence that starts, a block a sequence.
//
// Given: THREADS, and the length of a STATE.

extern "C" __global__ void __launch_bounds__(THREADS) clear_states(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const SequenceRows sequence = sequences[blockIdx.x];
    if (sequence.rows == 0 || sequence.first_position > 0) return;
    for (int at = threadIdx.x; at < STATE; at += THREADS)
        states[i64(sequence.slot) * STATE + at] = 0.0f;
}

// Running sums along each sample's tokens. A thread takes one column of one sample.
//
// Given: T, THREADS, WIDTH, X_PITCH, and whether it HAS_SEQUENCES.

extern "C" __global__ void __launch_bounds__(THREADS) running_sum(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
    const int sample = thread / WIDTH, column = thread % WIDTH;
    if (sample >= samples) return;
    const i64 first = HAS_SEQUENCES ? int(starts[sample]) : 0;
    const i64 end = HAS_SEQUENCES ? first + int(lengths[sample]) : rows;
    float total = 0.0f;
    UNROLL_BY(8) for (i64 row = first; row < end; row++) {
        total += widen(x[row * X_PITCH + column]);
        out[row * WIDTH + column] = total;
    }
}

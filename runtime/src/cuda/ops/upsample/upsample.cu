// Copies each pixel to a block of them. A thread writes LANES channels.
//
// Given: T, THREADS, WIDTH, X_PITCH, LANES, and the block's HEIGHT_FACTOR and WIDTH_FACTOR.

extern "C" __global__ void __launch_bounds__(THREADS) upsample(PARAMS) {
    let_next_kernel_start();
    const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * LANES;
    const int pixel = first / WIDTH, row = pixel / columns, column = pixel % columns;
    const i64 source = row / HEIGHT_FACTOR * (columns / WIDTH_FACTOR) + column / WIDTH_FACTOR;
    wait_for_earlier_kernels();
    if (pixel < pixels) copy<LANES>(out + first, x + source * X_PITCH + first % WIDTH);
}

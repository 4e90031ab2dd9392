// Each token's entry in a list, or with `of_chunk` the entry that it names in that one.
//
// Given: THREADS.

extern "C" __global__ void __launch_bounds__(THREADS) positions(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const int token = blockIdx.x * THREADS + threadIdx.x;
    if (token < tokens) out[token] = of_chunk ? of_chunk[of_token[token]] : of_token[token];
}

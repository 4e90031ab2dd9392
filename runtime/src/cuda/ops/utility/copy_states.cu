// Saves or restores a snapshot of a sequence's recurrent state. A row of the grid takes one
// layer's.
//
// Given: THREADS, the LENS of the layers' states, and their ALIGNMENT.

extern "C" __global__ void __launch_bounds__(THREADS) copy_states(PARAMS) {
    for (int earlier = 0; earlier < blockIdx.y; earlier++) {
        states += (slots * LENS[earlier] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    const i64 len = LENS[blockIdx.y];
    const float* __restrict__ const source = states + from * len;
    float* __restrict__ const target = states + to * len;
    UNROLL_BY(8)
    for (i64 at = blockIdx.x * THREADS + threadIdx.x; at < len; at += gridDim.x * THREADS) {
        target[at] = source[at];
    }
}

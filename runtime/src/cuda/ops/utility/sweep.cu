// Reads more zeros than L2 holds, so that a trial finds none of its weights there. Writing would
// also do that, but would leave the trial to write those lines back.
//
// Given: THREADS.

extern "C" __global__ void __launch_bounds__(THREADS) sweep(PARAMS) {
    Chunk* const own = zeros + i64(blockIdx.x) * THREADS + threadIdx.x;
    const Chunk chunk = *own;
    if (chunk.words[0] | chunk.words[1] | chunk.words[2] | chunk.words[3]) *own = {};
}

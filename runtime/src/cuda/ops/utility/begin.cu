// Fetches a step's description from the host's memory. A step that follows the last one before the
// host has read it takes its first `async_tokens` token ids from what that one sampled.
//
// Given: THREADS.

extern "C" __global__ void __launch_bounds__(THREADS) begin(PARAMS) {
    const int at = blockIdx.x * THREADS + threadIdx.x, token = at - first_id;
    if (at < count)
        words[at] = token >= 0 && token < async_tokens ? sampled_tokens[token].id : from[at];
}

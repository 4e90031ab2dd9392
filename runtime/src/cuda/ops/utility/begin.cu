// Fetches a step's description from the host's memory. With async scheduling the host does not know
// the ids that the last step samples, so it names their rows.
//
// Given: THREADS, and the bit that says that an id FOLLOWS.

extern "C" __global__ void __launch_bounds__(THREADS) begin(PARAMS) {
    const int at = blockIdx.x * THREADS + threadIdx.x;
    const u32 word = at < count ? from[at] : 0;
    wait_for_earlier_kernels();
    const bool follows = at >= first_id && at <= last_id && (word & FOLLOWS);
    if (at < count) words[at] = follows ? sampled_ids[word - FOLLOWS] : word;
}

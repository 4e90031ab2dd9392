// Merges the splits of latent attention, a block for each head of each token.
//
// Given: THREADS, which is also the most splits.

static_assert(PADDED_VALUE_WIDTH <= 4 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) mla_merge(PARAMS) {
    let_next_kernel_start();
    const int token = blockIdx.x / HEADS, head = blockIdx.x % HEADS, within = head % BLOCK_HEADS;
    if (first_pages[token] < 0) return leave_early();
    const int count = count_of(positions[token]);
    const int splits = ceil_div(count, split_length(count, most_splits));
    partials += (token * HEAD_BLOCKS + head / BLOCK_HEADS) * most_splits;
    wait_for_earlier_kernels();

    const bool has_split = threadIdx.x < splits;
    const float own_largest = has_split ? partials[threadIdx.x].largest[within] : NO_SCORE;
    const float own_total = has_split ? partials[threadIdx.x].total[within] : 0.0f;
    __shared__ float weights[THREADS];
    weights[threadIdx.x] = weight_of(own_largest, across_block<THREADS>(own_largest, Largest()));
    const float scale = 1.0f / across_block<THREADS>(own_total * weights[threadIdx.x], Sum());

    const int column = 4 * threadIdx.x;
    if (column >= VALUE_WIDTH) return;
    float sums[4] = {};
    UNROLL_BY(8) for (int split = 0; split < splits; split++) {
        float mixed[4];
        load(&partials[split].mixed[within][column], mixed);
        UNROLL for (int lane = 0; lane < 4; lane++) sums[lane] += weights[split] * mixed[lane];
    }
    UNROLL for (int lane = 0; lane < 4; lane++) {
        if (column + lane >= VALUE_WIDTH) break;
        out[i64(blockIdx.x) * VALUE_WIDTH + column + lane] = narrow<T>(sums[lane] * scale);
    }
}

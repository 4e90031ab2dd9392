// Samples from the logits that were kept; see `sample.cuh`.

DEVICE float gumbel(const SamplingParams& sampling, u32 id) {
    u64 z = (u64(sampling.seed_high) << 32 | sampling.seed_low) + (id + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return -logf(-logf((u32((z ^ z >> 31) >> 41) + 0.5f) * 0x1p-23f));
}

// Orders by score, then by the lower id.
DEVICE u64 ranking(float score, u32 id) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

// So many `blocks` share a row. `results` is host memory.
extern "C" __global__ void __launch_bounds__(THREADS, 2) choose(PARAMS) {
    constexpr u64 OVERFLOWED = ~0ull;
    let_next_kernel_start();
    const i64 row = blockIdx.x / blocks;
    const SamplingParams sampling = samplings[row];
    wait_for_earlier_kernels();
    if (!sampling.is_sampled) return;

    Tally& tally = tallies[row];
    const float* const logits = rows + row * VOCABULARY;
    u64 best = 0;
    const auto rank_by = [&](auto score_of) {
        constexpr int AT_ONCE = 4;
        const int stride = blocks * THREADS;
        for (int first = blockIdx.x % blocks * THREADS + threadIdx.x; first < VOCABULARY;
             first += AT_ONCE * stride) {
            float loaded[AT_ONCE];
            UNROLL for (int at = 0; at < AT_ONCE; at++) loaded[at] =
                logits[min(first + at * stride, VOCABULARY - 1)];
            UNROLL for (int at = 0; at < AT_ONCE; at++) {
                const int id = min(first + at * stride, VOCABULARY - 1);
                best = max(best, loaded[at] < infinity() ? ranking(score_of(loaded[at], id), id)
                                                         : OVERFLOWED);
            }
        }
    };
    if (sampling.temperature > 0.0f) {
        const Tally kept = tally;
        const float floor = kept.top + sampling.min_p_depth;
        rank_by([&](float logit, int id) {
            return kept.key(logit) <= kept.cutoff && logit >= floor && logit > -infinity()
                       ? (logit - kept.top) / sampling.temperature + gumbel(sampling, first_id + id)
                       : -infinity();
        });
    } else {
        rank_by([](float logit, int) { return logit; });
    }
    best = across_block<THREADS>(best, Largest());
    if (threadIdx.x == 0) atomicMax(&tally.best, best);
    if (!arrives_last(&tally.arrivals, blocks)) return;

    __shared__ Token sampled;
    __shared__ float unedited;
    if (threadIdx.x == 0) {
        best = atomicExch(&tally.best, 0ull);
        const int id = ~u32(best);
        sampled = {best == OVERFLOWED ? -1 : first_id + id, unedited = logits[id]};
        sampled_ids[row] = first_id + id;
        results[row].sampled = sampled;
    }
    if (!sampling.logprobs) return;
    __syncthreads();
    const RowEdits own = edits ? reinterpret_cast<const RowEdits*>(edits)[row] : RowEdits{};
    for (int at = threadIdx.x; at < own.count; at += THREADS) {
        const Edit edit = reinterpret_cast<const Edit*>(edits + own.list)[at];
        if (edit.id == sampled.id) unedited = edit.bias;
    }
    __syncthreads();
    if (threadIdx.x == 0) results[row].own = {sampled.id, unedited};
}

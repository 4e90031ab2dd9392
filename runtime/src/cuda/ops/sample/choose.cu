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

// The logits are those of the ids from `first_id` on. `sampled_tokens` is host memory, in which a
// row with an overflowed logit gets the id -1.
extern "C" __global__ void __launch_bounds__(THREADS) choose(PARAMS) {
    constexpr u64 OVERFLOWED = ~0ull;
    const i64 row = blockIdx.x / BLOCKS;
    const SamplingParams sampling = samplings[row];
    wait_for_earlier_kernels();
    if (!sampling.slot) return;

    Tally& tally = tallies[row];
    u64 best = 0;
    UNROLL_BY(4)
    for (int id = blockIdx.x % BLOCKS * THREADS + threadIdx.x; id < VOCABULARY;
         id += BLOCKS * THREADS) {
        const float logit = rows[row * VOCABULARY + id];
        float score = logit;
        if (sampling.temperature > 0.0f) {
            const bool kept = tally.key(logit) <= tally.cutoff;
            score =
                kept ? (logit - tally.top) / sampling.temperature + gumbel(sampling, first_id + id)
                     : -infinity();
        }
        best = max(best, logit < infinity() ? ranking(score, id) : OVERFLOWED);
    }
    best = across_block<THREADS>(best, Largest());
    if (threadIdx.x == 0) atomicMax(&tally.best, best);
    if (arrives_last(&tally.arrivals, BLOCKS) && threadIdx.x == 0) {
        best = atomicExch(&tally.best, 0ull);
        const int id = ~u32(best);
        sampled_tokens[sampling.slot - 1] = {best == OVERFLOWED ? -1 : first_id + id,
                                             rows[row * VOCABULARY + id]};
    }
}

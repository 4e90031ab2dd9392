// A row's log-sum-exp and its top logits, before any edit, as `logprobs.rs` has them on the host.
// A block takes a row, and `results` and `top_tokens` are host memory.
//
// Given: the MOST_TOP tokens of a row.

constexpr int SHARE = (VOCABULARY + THREADS - 1) / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS, 2) logprobs(PARAMS) {
    let_next_kernel_start();
    const SamplingParams sampling = samplings[blockIdx.x];
    wait_for_earlier_kernels();
    if (!sampling.logprobs) return;

    const float* const logits = rows + i64(blockIdx.x) * VOCABULARY;
    constexpr int AT_ONCE = 8;
    float largest = -3e38f, total = 0.0f;
    u64 best = 0;
    UNROLL_BY(1) for (int first = threadIdx.x; first < VOCABULARY; first += AT_ONCE * THREADS) {
        float loaded[AT_ONCE], raised = largest;
        UNROLL for (int at = 0; at < AT_ONCE; at++) {
            const int id = first + at * THREADS;
            loaded[at] = id < VOCABULARY ? logits[id] : -infinity();
        }
        UNROLL for (int at = 0; at < AT_ONCE; at++) {
            const int id = first + at * THREADS;
            if (id < VOCABULARY) best = max(best, rank_key(loaded[at], id));
            raised = fmaxf(raised, loaded[at]);
        }
        total *= power_of_two((largest - raised) * LOG2_E);
        largest = raised;
        UNROLL for (const float logit : loaded) total += power_of_two((logit - largest) * LOG2_E);
    }
    const float top = across_block<THREADS>(largest, Largest());
    total = across_block<THREADS>(total * power_of_two((largest - top) * LOG2_E), Sum());
    if (threadIdx.x == 0) {
        results[blockIdx.x].log_sum_exp = top + logf(total);
        const u32 next = sampling.next - first_id;
        if (!sampling.is_sampled)
            results[blockIdx.x].own =
                next < VOCABULARY ? Token{int(sampling.next), logits[next]} : Token{-1};
    }

    // Each thread offers its best. The warp of the one that is taken finds that thread's next.
    int found = -1;
    for (int place = 0; place < sampling.logprobs - 1; place++) {
        const u64 taken = across_block<THREADS>(best, Largest());
        if (taken == 0) break;
        if (threadIdx.x == place) found = index_of(taken);
        const int owner = index_of(taken) % THREADS;
        if (threadIdx.x / 32 != owner / 32) continue;
        u64 next = 0;
        UNROLL_BY(4) for (int at = threadIdx.x % 32; at < SHARE; at += 32) {
            const int id = at * THREADS + owner;
            const u64 key = id < VOCABULARY ? rank_key(logits[id], id) : 0;
            if (key < taken) next = max(next, key);
        }
        next = across_lanes(next, Largest());
        if (threadIdx.x == owner) best = next;
    }
    if (threadIdx.x < sampling.logprobs - 1) {
        top_tokens[blockIdx.x * MOST_TOP + threadIdx.x] =
            found < 0 ? Token{-1} : Token{int(first_id) + found, logits[found]};
    }
}

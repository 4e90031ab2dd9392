// Draws a token from each row of logits, as `sampling.rs` does on the host: `filter` finds the
// logits that top-k and top-p keep, and `choose` takes the largest of them after adding Gumbel
// noise.
//
// Given: VOCABULARY, THREADS, and the BLOCKS of `choose` that share a row.

struct Draw {
    u32 wanted, seed_low, seed_high, top_k;
    float temperature, top_p;
};

// What the kernels hand on about a row. `best` and `arrivals` are zero between steps.
struct Tally {
    u64 best;
    u32 arrivals, cutoff;
    float top, to_key;

    // How far a logit lies below the top, in fixed point.
    DEVICE u32 key(float logit) const { return u32(fminf((top - logit) * to_key, 0x1p30f)); }
};

constexpr int DIGIT_BITS = 10, KEY_BITS = 30;
constexpr u32 LAST_KEY = 1u << KEY_BITS;
// No noise lifts a logit that lies this many temperatures below the top.
constexpr float OUT_OF_REACH = 32.0f;
static_assert(THREADS == 1 << DIGIT_BITS && sizeof(Tally) == TALLY_BYTES);

template <class Visit>
DEVICE void each_logit(const float* logits, Visit visit) {
    constexpr int AT_ONCE = 8;
    for (int first = threadIdx.x; first < VOCABULARY; first += AT_ONCE * THREADS) {
        float loaded[AT_ONCE];
        UNROLL for (int index = 0; index < AT_ONCE; index++) {
            loaded[index] = logits[min(first + index * THREADS, VOCABULARY - 1)];
        }
        UNROLL for (int index = 0; index < AT_ONCE; index++) {
            if (first + index * THREADS < VOCABULARY) visit(loaded[index]);
        }
    }
}

// The sum of `value` over this thread and those before it, and over all.
DEVICE u64 running_sum(u64 value, u64& total) {
    __shared__ u64 of_warp[THREADS / 32];
    const int lane = threadIdx.x % 32;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    if (lane == 31) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) {
        if (warp == threadIdx.x / 32) value += total;
        total += of_warp[warp];
    }
    return value;
}

// In shared memory only a 32-bit atomic is one instruction, so this carries by hand.
DEVICE void add_to(u64& bin, u64 weight) {
    u32* const halves = reinterpret_cast<u32*>(&bin);
    const u32 high = (weight + atomicAdd(halves, u32(weight))) >> 32;
    if (high > 0) atomicAdd(halves + 1, high);
}

// The first key by which the kept logits weigh `needed(their total)`. It finds a digit a pass.
// Weights are integers, so that the order of the atomics does not matter.
template <class Weigh, class Needed>
DEVICE u32 find_cutoff(const float* logits, const Tally& tally, Weigh weigh, Needed needed_of) {
    __shared__ u64 bins[THREADS], found_before;
    __shared__ u32 found_digit;
    u32 prefix = 0;
    u64 needed;
    for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        bins[threadIdx.x] = 0;
        __syncthreads();
        each_logit(logits, [&](float logit) {
            const u32 key = tally.key(logit);
            if (key <= tally.cutoff && key >> shift >> DIGIT_BITS == prefix) {
                add_to(bins[(key >> shift) % THREADS], weigh(logit));
            }
        });
        __syncthreads();
        u64 total;
        const u64 own = bins[threadIdx.x], through = running_sum(own, total);
        if (shift == KEY_BITS - DIGIT_BITS) needed = max(needed_of(total), 1ull);
        if (total < needed) return tally.cutoff;
        if (through - own < needed && needed <= through)
            found_digit = threadIdx.x, found_before = through - own;
        __syncthreads();
        prefix = prefix * THREADS + found_digit;
        needed -= found_before;
    }
    return prefix;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    filter(const float* rows, const Draw* draws, Tally* tallies) {
    let_next_kernel_start();
    const Draw draw = draws[blockIdx.x];
    wait_for_earlier_kernels();
    if (!draw.wanted || draw.temperature == 0.0f) return;

    const float* logits = rows + i64(blockIdx.x) * VOCABULARY;
    float top = -infinity(), depth = -infinity();
    each_logit(logits, [&](float logit) { top = fmaxf(top, logit), depth = fmaxf(depth, -logit); });
    top = across_block<THREADS>(top, Largest());
    depth = across_block<THREADS>(depth, Largest());
    const float range =
        fmaxf(fminf(1.01f * (top + depth), OUT_OF_REACH * draw.temperature), 1e-20f);

    Tally tally = {0, 0, LAST_KEY, top, LAST_KEY / range};
    if (draw.top_k > 0) {
        tally.cutoff = find_cutoff(
            logits, tally, [](float) { return 1ull; }, [&](u64) { return u64(draw.top_k); });
    }
    if (draw.top_p < 1.0f) {
        const auto mass = [&](float logit) {
            return u64(expf((logit - top) / draw.temperature) * 0x1p39f);
        };
        tally.cutoff = find_cutoff(logits, tally, mass,
                                   [&](u64 total) { return u64(double(total) * draw.top_p); });
    }
    if (threadIdx.x == 0) tallies[blockIdx.x] = tally;
}

DEVICE float gumbel(const Draw& draw, u32 id) {
    u64 z = (u64(draw.seed_high) << 32 | draw.seed_low) + (id + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return -logf(-logf((u32((z ^ z >> 31) >> 41) + 0.5f) * 0x1p-23f));
}

// Orders by score, then by the lower id.
DEVICE u64 ranking(float score, u32 id) {
    const u32 bits = __float_as_uint(score + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

struct Winner {
    int id;
    float logit;
};

// The logits are those of the ids from `first_id` on. `winners` is host memory, in which a row with
// an overflowed logit gets the id -1.
extern "C" __global__ void __launch_bounds__(THREADS)
    choose(const float* rows, const Draw* draws, Tally* tallies, int first_id, Winner* winners) {
    constexpr u64 OVERFLOWED = ~0ull;
    const i64 row = blockIdx.x / BLOCKS;
    const Draw draw = draws[row];
    wait_for_earlier_kernels();
    if (!draw.wanted) return;

    Tally& tally = tallies[row];
    u64 best = 0;
    UNROLL_BY(4)
    for (int id = blockIdx.x % BLOCKS * THREADS + threadIdx.x; id < VOCABULARY;
         id += BLOCKS * THREADS) {
        const float logit = rows[row * VOCABULARY + id];
        float score = logit;
        if (draw.temperature > 0.0f) {
            const bool kept = tally.key(logit) <= tally.cutoff;
            score = kept ? (logit - tally.top) / draw.temperature + gumbel(draw, first_id + id)
                         : -infinity();
        }
        best = max(best, logit < infinity() ? ranking(score, id) : OVERFLOWED);
    }
    best = across_block<THREADS>(best, Largest());
    if (threadIdx.x == 0) atomicMax(&tally.best, best);
    if (arrives_last(&tally.arrivals, BLOCKS) && threadIdx.x == 0) {
        best = atomicExch(&tally.best, 0ull);
        const int id = ~u32(best);
        winners[row] = {best == OVERFLOWED ? -1 : first_id + id, rows[row * VOCABULARY + id]};
    }
}

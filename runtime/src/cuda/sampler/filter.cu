// Finds the logits that top-k and top-p keep; see `sample.cuh`. A row's BLOCKS are a cluster.

constexpr int DIGIT_BITS = 10, KEY_BITS = 30;
constexpr u32 LAST_KEY = 1u << KEY_BITS;
// No noise lifts a logit that lies this many temperatures below the top.
constexpr float OUT_OF_REACH = 32.0f;
static_assert(THREADS == 1 << DIGIT_BITS && THREADS == 32 * 32);

// A thread's share of a row. Every pass reads it, so as much as fits stays in registers.
struct Logits {
    static constexpr int STRIDE = BLOCKS * THREADS, SHARE = (VOCABULARY + STRIDE - 1) / STRIDE;
    static constexpr int HELD = SHARE < 20 ? SHARE : 20;
    const float* row;
    int first = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
    float held[HELD];

    DEVICE Logits(const float* row) : row(row) {
        UNROLL for (int index = 0; index < HELD; index++) {
            held[index] = row[min(first + index * STRIDE, VOCABULARY - 1)];
        }
    }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        UNROLL for (int index = 0; index < HELD; index++) {
            if (first + index * STRIDE < VOCABULARY) visit(held[index]);
        }
        constexpr int AT_ONCE = 8;
        for (int start = first + HELD * STRIDE; start < VOCABULARY; start += AT_ONCE * STRIDE) {
            float loaded[AT_ONCE];
            UNROLL for (int index = 0; index < AT_ONCE; index++) {
                loaded[index] = row[min(start + index * STRIDE, VOCABULARY - 1)];
            }
            UNROLL for (int index = 0; index < AT_ONCE; index++) {
                if (start + index * STRIDE < VOCABULARY) visit(loaded[index]);
            }
        }
    }
};

template <bool SHOWS_WRITES>
DEVICE void meet_row() {
    if constexpr (BLOCKS == 1) {
        __syncthreads();
    } else {
        meet_cluster<SHOWS_WRITES>();
    }
}

// Combines what each block of the row has just written to this place in its shared memory. The
// others may read the place until the blocks next meet.
template <class Value, class Combine>
DEVICE Value across_row(const Value& own, Combine combine) {
    meet_row<true>();
    if constexpr (BLOCKS == 1) {
        return own;
    } else {
        Value value = *place_in(0, &own);
        UNROLL for (int block = 1; block < BLOCKS; block++) {
            value = combine(value, *place_in(block, &own));
        }
        return value;
    }
}

// The sum of `value` over this thread and those before it, and over all.
DEVICE u64 running_sum(u64 value, u64& total) {
    __shared__ u64 of_warp[32];
    value = through_lane(value);
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    const u64 own = of_warp[threadIdx.x % 32], through = through_lane(own);
    total = __shfl_sync(ALL_LANES, through, 31);
    return value + __shfl_sync(ALL_LANES, through - own, threadIdx.x / 32);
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
DEVICE u32 find_cutoff(const Logits& logits, const Tally& tally, Weigh weigh, Needed needed_of) {
    // Passes take turns, so that none clears what another block still reads.
    __shared__ u64 turns[2][THREADS], found_before;
    __shared__ u32 found_digit;
    u32 prefix = 0;
    u64 needed;
    for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        u64* const bins = turns[shift / DIGIT_BITS % 2];
        bins[threadIdx.x] = 0;
        __syncthreads();
        logits.each([&](float logit) {
            const u32 key = tally.key(logit);
            if (key <= tally.cutoff && key >> shift >> DIGIT_BITS == prefix) {
                add_to(bins[(key >> shift) % THREADS], weigh(logit));
            }
        });
        u64 total;
        const u64 own = across_row(bins[threadIdx.x], [](u64 a, u64 b) { return a + b; });
        const u64 through = running_sum(own, total);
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

extern "C" __global__ void __launch_bounds__(THREADS) filter(PARAMS) {
    let_next_kernel_start();
    const i64 row = blockIdx.x / BLOCKS;
    const SamplingParams sampling = samplings[row];
    wait_for_earlier_kernels();
    if (!sampling.is_sampled || sampling.temperature == 0.0f) return;

    const Logits logits(rows + row * VOCABULARY);
    float top = -infinity(), depth = -infinity();
    logits.each([&](float logit) { top = fmaxf(top, logit), depth = fmaxf(depth, -logit); });
    top = across_block<THREADS>(top, Largest());
    depth = across_block<THREADS>(depth, Largest());
    __shared__ float2 bounds;
    if (threadIdx.x == 0) bounds = {top, depth};
    const float2 of_row = across_row(
        bounds, [](float2 a, float2 b) { return float2{fmaxf(a.x, b.x), fmaxf(a.y, b.y)}; });
    top = of_row.x, depth = of_row.y;
    const float range =
        fmaxf(fminf(1.01f * (top + depth), OUT_OF_REACH * sampling.temperature), 1e-20f);

    Tally tally = {0, 0, LAST_KEY, top, LAST_KEY / range};
    if (sampling.top_k > 0) {
        tally.cutoff = find_cutoff(
            logits, tally, [](float) { return 1ull; }, [&](u64) { return u64(sampling.top_k); });
    }
    if (sampling.top_p < 1.0f) {
        const auto mass = [&](float logit) {
            return u64(expf((logit - top) / sampling.temperature) * 0x1p39f);
        };
        tally.cutoff = find_cutoff(logits, tally, mass,
                                   [&](u64 total) { return u64(double(total) * sampling.top_p); });
    }
    if (threadIdx.x == 0 && blockIdx.x % BLOCKS == 0) tallies[row] = tally;
    // A block must outlive the reads of its shared memory.
    meet_row<false>();
}

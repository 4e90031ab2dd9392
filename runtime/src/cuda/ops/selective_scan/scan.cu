// A selective scan for any rates. A block is one warp, which takes 8 channels of one sequence
// through all its tokens. The time goes into the exponentials, so each is taken once.
//
// The warp goes a tile of tokens at a time. A lane first reads one token's inputs for all, then
// scans four elements of one channel's state, and at last adds up and writes that token's results.
//
// Given: the pitches of the inputs, and the X_LANES, DT_LANES and STATE_LANES that are read at
// once.

constexpr int TOKENS = 32, WARP_CHANNELS = 8, SHARERS = 4, OWN = 4;
// The elements of a state that are scanned together.
constexpr int SLICE = SHARERS * OWN, SLICES = ceil_div(STATE, SLICE);

// The padding puts neighbouring tokens into different banks.
struct Shared {
    // The step of each channel, and the step times its input.
    alignas(16) float steps[TOKENS][2 * WARP_CHANNELS + 4];
    float b[TOKENS][SLICE + 4], c[TOKENS][SLICE + 4], results[TOKENS][32 + 4];
    float states[SLICES][32][OWN], rates[SLICES][32][OWN];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// 8 elements as they lie in memory, so that nothing waits for them until they are widened.
template <class Element>
struct Eight {
    Chunk chunks[sizeof(Element) / 2];

    // Those from `end` on are zeros. Every `SHARED` have one value.
    template <int LANES, int SHARED = 1>
    DEVICE void fetch(const Element* row, int first, int end) {
        if constexpr (LANES == 8) {
            UNROLL for (int at = 0; at < sizeof(Element) / 2; at++) {
                chunks[at] =
                    first < end ? load_chunk(row + first + at * PER_CHUNK<Element>) : Chunk{};
            }
        } else {
            Element own[8];
            UNROLL for (int at = 0; at < 8; at++) own[at] =
                first + at < end ? row[(first + at) / SHARED] : Element{};
            memcpy(chunks, own, sizeof(own));
        }
    }

    DEVICE void widen_to(float (&values)[8]) const {
        Element own[8];
        memcpy(own, chunks, sizeof(own));
        UNROLL for (int at = 0; at < 8; at++) values[at] = widen(own[at]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) scan(PARAMS) {
    let_next_kernel_start();
    const SequenceRows sequence = sequences[blockIdx.y];
    if (sequence.rows == 0) return leave_early();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    constexpr int GROUP_CHANNELS = CHANNELS / GROUPS,
                  GROUP_BLOCKS = ceil_div(GROUP_CHANNELS, WARP_CHANNELS);
    const int lane = threadIdx.x, group = blockIdx.x / GROUP_BLOCKS,
              end = (group + 1) * GROUP_CHANNELS;
    const int first = group * GROUP_CHANNELS + blockIdx.x % GROUP_BLOCKS * WARP_CHANNELS;
    const int channel = min(first + lane / SHARERS, end - 1), own = lane % SHARERS * OWN;
    float* const state = state_of(states, sequence, channel);
    const auto each_element = [&](auto visit) {
        UNROLL_BY(4)
        for (int at = 0; at < SLICES * OWN; at++)
            visit(at / OWN, at % OWN, at / OWN * SLICE + own + at % OWN);
    };
    wait_for_earlier_kernels();
    each_element([&](int slice, int index, int element) {
        shared.rates[slice][lane][index] =
            rate_of(a_log, channel / DIM, min(element, STATE - 1)) * LOG2_E;
        shared.states[slice][lane][index] =
            sequence.first_position > 0 && element < STATE ? state[element] : 0.0f;
    });
    float skips[8];
    UNROLL for (int at = 0; at < 8; at++) skips[at] = widen(d[min(first + at, end - 1) / DIM]);

    // The inputs of one slice of a tile are fetched while the one before is scanned.
    Eight<T> next_x, next_halves[4];
    Eight<Step> next_dt;
    const auto fetch = [&](int done, int slice) {
        const i64 row = sequence.first_row + min(done + lane, sequence.rows - 1);
        UNROLL for (int at = 0; at < 4; at++) {
            const T* const own = at < 2 ? b + row * B_PITCH : c + row * C_PITCH;
            next_halves[at].fetch<STATE_LANES>(own + group * STATE, slice * SLICE + at % 2 * 8,
                                               STATE);
        }
        if (slice > 0) return;
        next_x.fetch<X_LANES>(x + row * X_PITCH, first, end);
        next_dt.fetch<DT_LANES, DIM>(dt + row * DT_PITCH, first, end);
    };
    fetch(0, 0);

    for (int done = 0; done < sequence.rows; done += TOKENS) {
        const int count = min(TOKENS, sequence.rows - done);
        const i64 row = sequence.first_row + done + lane;
        float sums[8], steps[8];
        next_x.widen_to(sums), next_dt.widen_to(steps);

        UNROLL_BY(1) for (int slice = 0; slice < SLICES; slice++) {
            UNROLL for (int at = 0; at < 4; at++) {
                float half[8];
                next_halves[at].widen_to(half);
                store((at < 2 ? shared.b : shared.c)[lane] + at % 2 * 8, half);
            }
            if (slice == 0) {
                float pairs[2 * WARP_CHANNELS];
                UNROLL for (int at = 0; at < WARP_CHANNELS; at++) {
                    // A step of 0 leaves the state as it is.
                    pairs[2 * at] = lane < count ? steps[at] : 0.0f;
                    pairs[2 * at + 1] = pairs[2 * at] * sums[at];
                    sums[at] *= skips[at];
                }
                store(shared.steps[lane], pairs);
            }
            fetch(done + (slice + 1) / SLICES * TOKENS, (slice + 1) % SLICES);
            __syncwarp();

            float h[OWN], rates[OWN];
            load(shared.states[slice][lane], h), load(shared.rates[slice][lane], rates);
            constexpr int AT_ONCE = 16;
            UNROLL_BY(1) for (int run = 0; run < count; run += AT_ONCE) {
                float results[AT_ONCE] = {};
                UNROLL for (int at = 0; at < AT_ONCE; at++) {
                    const float2 step =
                        reinterpret_cast<const float2*>(shared.steps[run + at])[lane / SHARERS];
                    float in[OWN], from[OWN];
                    load(shared.b[run + at] + own, in), load(shared.c[run + at] + own, from);
                    UNROLL for (int n = 0; n < OWN; n++) {
                        h[n] = power_of_two(rates[n] * step.x) * h[n] + step.y * in[n];
                        results[at] += h[n] * from[n];
                    }
                }
                UNROLL for (int at = 0; at < AT_ONCE; at++) shared.results[run + at][lane] =
                    results[at];
            }
            store(shared.states[slice][lane], h);
            __syncwarp();
            UNROLL for (int at = 0; at < WARP_CHANNELS; at++) {
                float terms[SHARERS];
                load(shared.results[lane] + at * SHARERS, terms);
                sums[at] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
            }
        }
        if (lane >= count) continue;
        if constexpr (X_LANES == 8) {
            store(out + row * CHANNELS + first, sums);
        } else {
            UNROLL for (int at = 0; at < WARP_CHANNELS; at++) {
                if (first + at < end) out[row * CHANNELS + first + at] = narrow<T>(sums[at]);
            }
        }
    }
    each_element([&](int slice, int index, int element) {
        if (first + lane / SHARERS < end && element < STATE)
            state[element] = shared.states[slice][lane][index];
    });
}

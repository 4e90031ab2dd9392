// A selective scan on tensor cores, for heads with one rate each. A block takes BLOCK_DIM channels
// of one head of one sequence, a chunk of 64 tokens at a time.
//
// With `age[t]` the sum of `rate * dt` up to token `t` of the chunk:
//
//     mixing[t][s] = exp(age[t] - age[s]) * dt[s] * (c[t] . b[s]), for s <= t
//     out[t] = exp(age[t]) * (h . c[t]) + sum of mixing[t][s] * x[s] + d * x[t]
//     h = exp(age[last]) * h + sum of exp(age[last] - age[s]) * dt[s] * x[s] * b[s]
//
// Chunks must follow each other, so the two halves of that work run side by side. Each of the first
// warps, the readers, gives `out` for 16 tokens. Each of the others, the keepers, has `h` for 16
// channels in its sums. They also fetch the next chunk.
//
// Given: THREADS, BLOCK_DIM, the pitches of the inputs, and the X_LANES and STATE_LANES that are
// read at once.

constexpr int TOKENS = 64, READERS = TOKENS / 16 * 32, KEEPERS = BLOCK_DIM / 16 * 32;
constexpr int PADDED_STATE = round_up(STATE, 16), DIM_BLOCKS = ceil_div(DIM, BLOCK_DIM);
static_assert(THREADS == READERS + KEEPERS);

using P = Pair<T>;

// A thread's number among the readers, or among the keepers.
DEVICE u32 member() { return threadIdx.x % READERS; }
DEVICE int first_row() { return member() / 32 * 16; }

// Where element `index` of a lane's sums lies, in the warp's 16 rows.
DEVICE int row_of(int index) { return first_row() + threadIdx.x % 32 / 4 + index / 2 * 8; }
DEVICE int column_of(int fragment, int index) {
    return 8 * fragment + threadIdx.x % 4 * 2 + index % 2;
}

// The padding puts consecutive rows into different banks.
template <int ROWS, int WIDTH>
struct Panel {
    alignas(16) T rows[ROWS][WIDTH + 8];

    // What lies past `count` rows or `width` columns becomes zeros.
    template <int LANES>
    DEVICE void start_filling(const T* first, int pitch, int count, int width) {
        constexpr int STEP = LANES == 1 ? 1 : PER_CHUNK<T>;
        UNROLL_BY(8) for (u32 done = 0; done < ROWS * WIDTH; done += KEEPERS * STEP) {
            const int row = (done + member() * STEP) / WIDTH;
            const int column = (done + member() * STEP) % WIDTH;
            const bool present = row < count && column < width;
            const T* const from = first + (present ? row * pitch + column : 0);
            if constexpr (LANES == 1) {
                rows[row][column] = present ? *from : T{};
            } else {
                start_copy(&rows[row][column], from, present);
            }
        }
    }

    // `sums += a * square^T`, for the square of 16 x 16 with this corner.
    DEVICE void multiply_by_rows(float (*sums)[4], const P (&a)[4], int row, int column) const {
        P b[4];
        load_fragments<false>(b, by_columns(row, column));
        mma(sums[0], a, b[0], b[1]);
        mma(sums[1], a, b[2], b[3]);
    }

    // `sums += a * square`
    DEVICE void multiply_by_columns(float (*sums)[4], const P (&a)[4], int row, int column) const {
        P b[4];
        load_fragments<true>(b, by_rows(row, column));
        mma(sums[0], a, b[0], b[1]);
        mma(sums[1], a, b[2], b[3]);
    }

    // What a lane points at to read a square, with the second fragment below the first or beside
    // it.
    DEVICE const T* by_rows(int row, int column) const {
        return &rows[row + threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8];
    }
    DEVICE const T* by_columns(int row, int column) const {
        const int lane = threadIdx.x % 32;
        return &rows[row + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8];
    }
};

struct Stage {
    Panel<TOKENS, BLOCK_DIM> x;
    Panel<TOKENS, PADDED_STATE> b, c;
};

using Snapshot = Panel<BLOCK_DIM, PADDED_STATE>;

struct Shared {
    Stage stages[2];
    // The state before the chunk, rounded for the readers.
    Snapshot h;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Ages count halvings.
struct alignas(8) Clock {
    float steps[TOKENS], ages[TOKENS];
    // What is left of each token's input at the end of the chunk.
    float remains[TOKENS];

    // Each lane of one warp brings the steps of two neighbouring tokens.
    DEVICE void set(const float (&own)[2], float rate) {
        const int lane = threadIdx.x % 32;
        const float sum = through_lane(own[0] + own[1]);
        const float sums[] = {sum - own[1], sum}, last = __shfl_sync(ALL_LANES, sum, 31);
        UNROLL for (int side = 0; side < 2; side++) {
            const int t = 2 * lane + side;
            steps[t] = own[side], ages[t] = rate * sums[side];
            remains[t] = power_of_two(rate * (last - sums[side])) * own[side];
        }
    }
};

// A reader's tokens.
struct Results {
    float sums[BLOCK_DIM / 8][4];

    DEVICE void compute(const Stage& stage, const Snapshot& h, const Clock& clock, float skip) {
        float dots[TOKENS / 8][4] = {};
        UNROLL for (int at = 0; at < BLOCK_DIM / 2; at++) sums[at / 4][at % 4] = 0;
        UNROLL for (int depth = 0; depth < PADDED_STATE; depth += 16) {
            P c[4];
            load_fragments<false>(c, stage.c.by_rows(first_row(), depth));
            UNROLL for (int s = 0; s < TOKENS; s += 16) {
                stage.b.multiply_by_rows(&dots[s / 8], c, s, depth);
            }
            UNROLL for (int channel = 0; channel < BLOCK_DIM; channel += 16) {
                h.multiply_by_rows(&sums[channel / 8], c, channel, depth);
            }
        }
        const float ages[] = {clock.ages[row_of(0)], clock.ages[row_of(2)]};
        const float decays[] = {power_of_two(ages[0]), power_of_two(ages[1])};
        UNROLL for (int at = 0; at < BLOCK_DIM / 2; at++) sums[at / 4][at % 4] *=
            decays[at / 2 % 2];

        // The diagonal takes `d` too.
        const auto mixing_at = [&](int fragment, int index) {
            const int t = row_of(index), s = column_of(fragment, index);
            const float weight = power_of_two(ages[index / 2] - clock.ages[s]) * clock.steps[s];
            const float mixed = dots[fragment][index] * weight + (s == t ? skip : 0.0f);
            return s > t ? 0.0f : mixed;
        };
        UNROLL for (int s = 0; s < TOKENS; s += 16) {
            P mixing[4];
            UNROLL for (int pair = 0; pair < 4; pair++) {
                const int fragment = s / 8 + pair / 2, index = pair % 2 * 2;
                mixing[pair] = P::of(mixing_at(fragment, index), mixing_at(fragment, index + 1));
            }
            UNROLL for (int channel = 0; channel < BLOCK_DIM; channel += 16) {
                stage.x.multiply_by_columns(&sums[channel / 8], mixing, s, channel);
            }
        }
    }

    DEVICE void write(T* first, int tokens, int channels) const {
        UNROLL for (int at = 0; at < BLOCK_DIM / 2; at += 2) {
            const int t = row_of(at % 4), channel = column_of(at / 4, 0);
            const float* const pair = &sums[at / 4][at % 4];
            T* const place = first + t * CHANNELS + channel;
            if (t >= tokens || channel >= channels) continue;
            if constexpr (DIM % 2 == 0) {
                *reinterpret_cast<P*>(place) = P::of(pair[0], pair[1]);
            } else {
                place[0] = narrow<T>(pair[0]);
                if (channel + 1 < channels) place[1] = narrow<T>(pair[1]);
            }
        }
    }
};

// A keeper's channels.
struct State {
    float h[PADDED_STATE / 8][4];

    template <class Visit>
    DEVICE void each(float* first_channel, int channels, Visit visit) {
        UNROLL for (int at = 0; at < PADDED_STATE / 2; at++) {
            const int channel = row_of(at % 4), element = column_of(at / 4, at % 4);
            visit(h[at / 4][at % 4], first_channel + channel * STATE + element,
                  channel < channels && element < STATE);
        }
    }

    DEVICE void advance(const Stage& stage, const Clock& clock) {
        const float decay = power_of_two(clock.ages[TOKENS - 1]);
        UNROLL for (int at = 0; at < PADDED_STATE / 2; at++) h[at / 4][at % 4] *= decay;
        UNROLL for (int s = 0; s < TOKENS; s += 16) {
            P x[4];
            load_fragments<true>(x, stage.x.by_columns(s, first_row()));
            UNROLL for (int pair = 0; pair < 4; pair++) {
                const float* const remains = &clock.remains[s + column_of(pair / 2, 0)];
                x[pair] = x[pair].times(remains[0], remains[1]);
            }
            UNROLL for (int element = 0; element < PADDED_STATE; element += 16) {
                stage.b.multiply_by_columns(&h[element / 8], x, s, element);
            }
        }
    }

    DEVICE void show(Snapshot& snapshot) const {
        UNROLL for (int at = 0; at < PADDED_STATE / 2; at += 2) {
            T* const place = &snapshot.rows[row_of(at % 4)][column_of(at / 4, 0)];
            *reinterpret_cast<P*>(place) = P::of(h[at / 4][at % 4], h[at / 4][at % 4 + 1]);
        }
    }
};

// Unlike `__syncthreads`, the two roles may each reach it in their own code.
DEVICE void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(THREADS, 1) chunked_scan(PARAMS) {
    let_next_kernel_start();
    const SequenceRows sequence = sequences[blockIdx.y];
    if (sequence.rows == 0) return leave_early();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    __shared__ Clock clock;
    const int head = blockIdx.x / DIM_BLOCKS, skipped = blockIdx.x % DIM_BLOCKS * BLOCK_DIM;
    const int channel = head * DIM + skipped;
    const int channels = DIM % BLOCK_DIM == 0 ? BLOCK_DIM : min(BLOCK_DIM, DIM - skipped);

    if (threadIdx.x < READERS) {
        wait_for_earlier_kernels();
        const float skip = widen(d[head]);
        for (int done = 0, turn = 0; done < sequence.rows; done += TOKENS, turn ^= 1) {
            Results results;
            meet();
            results.compute(shared.stages[turn], shared.h, clock, skip);
            meet();
            results.write(out + i64(sequence.first_row + done) * CHANNELS + channel,
                          sequence.rows - done, channels);
        }
        return;
    }

    State state;
    float* const stored = state_of(states, sequence, channel);
    state.each(stored, channels, [&](float& h, const float* place, bool exists) {
        h = exists && sequence.first_position > 0 ? *place : 0.0f;
    });
    wait_for_earlier_kernels();
    const float rate = rate_of(a_log, head, 0) * LOG2_E;
    b += head / GROUP_HEADS * STATE, c += head / GROUP_HEADS * STATE;
    float steps[2];
    const auto start_loading = [&](Stage& stage, int done) {
        const i64 row = sequence.first_row + done;
        const int count = sequence.rows - done;
        UNROLL for (int side = 0; side < 2; side++) {
            const int t = threadIdx.x % 32 * 2 + side;
            const bool is_wanted = member() < 32 && t < count;
            steps[side] = is_wanted ? widen(dt[(row + t) * DT_PITCH + head]) : 0.0f;
        }
        stage.x.start_filling<X_LANES>(x + row * X_PITCH + channel, X_PITCH, count, channels);
        stage.b.start_filling<STATE_LANES>(b + row * B_PITCH, B_PITCH, count, STATE);
        stage.c.start_filling<STATE_LANES>(c + row * C_PITCH, C_PITCH, count, STATE);
        end_copy_group();
    };

    start_loading(shared.stages[0], 0);
    for (int done = 0, turn = 0; done < sequence.rows; done += TOKENS, turn ^= 1) {
        state.show(shared.h);
        if (member() < 32) clock.set(steps, rate);
        wait_for_copies<0>();
        meet();
        if (done + TOKENS < sequence.rows) start_loading(shared.stages[turn ^ 1], done + TOKENS);
        state.advance(shared.stages[turn], clock);
        meet();
    }
    state.each(stored, channels, [](float h, float* place, bool exists) {
        if (exists) *place = h;
    });
}

// A selective scan on tensor cores, for heads with one rate each. A block takes 64 channels of one
// head of one sequence, a chunk of 64 tokens at a time. A warp keeps the state of 16 channels in
// its sums, so its products give the results transposed.
//
// With `age[t]` the sum of `rate * dt` up to token `t` of the chunk:
//
//     mixing[t][s] = exp(age[t] - age[s]) * dt[s] * (c[t] . b[s]), for s <= t
//     out[t] = exp(age[t]) * (h . c[t]) + sum of mixing[t][s] * x[s] + d * x[t]
//     h = exp(age[last]) * h + sum of exp(age[last] - age[s]) * dt[s] * x[s] * b[s]
//
// Given: THREADS, the pitches of the inputs, and the X_LANES and STATE_LANES that are read at once.

constexpr int TOKENS = 64, BLOCK_DIM = 64, WARPS = THREADS / 32;
constexpr int PADDED_STATE = round_up(STATE, 16), DIM_BLOCKS = ceil_div(DIM, BLOCK_DIM);
static_assert(TOKENS == 16 * WARPS && BLOCK_DIM == 16 * WARPS);

using P = Pair<T>;

// A row for each token. The padding puts consecutive rows into different banks.
template <int WIDTH>
struct Panel {
    alignas(16) T rows[TOKENS][WIDTH + 8];

    // What lies past `count` rows or `width` columns becomes zeros.
    template <int LANES>
    DEVICE void start_filling(const T* first_row, int pitch, int count, int width) {
        constexpr int STEP = LANES == 1 ? 1 : PER_CHUNK<T>;
        UNROLL_BY(8) for (int at = threadIdx.x * STEP; at < TOKENS * WIDTH; at += THREADS * STEP) {
            const int row = at / WIDTH, column = at % WIDTH;
            const bool present = row < count && column < width;
            const T* const from = first_row + (present ? row * pitch + column : 0);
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
    Panel<BLOCK_DIM> x;
    Panel<PADDED_STATE> b, c;
};

struct Shared {
    Stage stages[2];
    Panel<TOKENS> mixing;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Where element `index` of a lane's sums lies, in the warp's 16 rows.
DEVICE int row_of(int index) {
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + index / 2 * 8;
}
DEVICE int column_of(int fragment, int index) {
    return 8 * fragment + threadIdx.x % 4 * 2 + index % 2;
}

// Each warp has a copy of its own.
struct Clock {
    float steps[TOKENS], ages[TOKENS];

    // A lane brings the steps of two tokens, 32 apart.
    DEVICE void set(const float (&own)[2], float rate) {
        const int lane = threadIdx.x % 32;
        float before = 0;
        UNROLL for (int half = 0; half < 2; half++) {
            float sum = own[half];
            UNROLL for (int distance = 1; distance < 32; distance *= 2) {
                const float lower = __shfl_up_sync(ALL_LANES, sum, distance);
                if (lane >= distance) sum += lower;
            }
            steps[32 * half + lane] = own[half];
            ages[32 * half + lane] = rate * (before + sum);
            before = __shfl_sync(ALL_LANES, sum, 31);
        }
        __syncwarp();
    }

    // What is left at token `t` of the input at `s`.
    DEVICE float weight(int t, int s) const { return __expf(ages[t] - ages[s]) * steps[s]; }
};

// A warp writes 16 rows, as far as the diagonal. That takes `d` too.
DEVICE void write_mixing(Panel<TOKENS>& mixing, const Stage& stage, const Clock& clock,
                         float skip) {
    const int own = threadIdx.x / 32 * 16;
    float dots[TOKENS / 8][4] = {};
    UNROLL for (int depth = 0; depth < PADDED_STATE; depth += 16) {
        P c[4];
        load_fragments<false>(c, stage.c.by_rows(own, depth));
        UNROLL for (int s = 0; s < TOKENS; s += 16) {
            if (s <= own) stage.b.multiply_by_rows(&dots[s / 8], c, s, depth);
        }
    }
    UNROLL for (int fragment = 0; fragment < TOKENS / 8; fragment++) {
        if (fragment / 2 * 16 > own) continue;
        UNROLL for (int index = 0; index < 4; index++) {
            const int t = row_of(index), s = column_of(fragment, index);
            float& dot = dots[fragment][index];
            dot = s > t ? 0.0f : dot * clock.weight(t, s) + (s == t ? skip : 0.0f);
            if (index % 2 == 1) {
                *reinterpret_cast<P*>(&mixing.rows[t][s - 1]) =
                    P::of(dots[fragment][index - 1], dot);
            }
        }
    }
}

// One warp's channels.
struct State {
    float h[PADDED_STATE / 8][4];
    // The chunk's `x`, transposed.
    P x[TOKENS / 16][4];

    template <class Visit>
    DEVICE void each(float* first_channel, int channels, Visit visit) {
        UNROLL for (int at = 0; at < PADDED_STATE / 2; at++) {
            const int channel = row_of(at % 4), element = column_of(at / 4, at % 4);
            visit(h[at / 4][at % 4], first_channel + channel * STATE + element,
                  channel < channels && element < STATE);
        }
    }

    DEVICE void read(float (&results)[TOKENS / 8][4], const Stage& stage,
                     const Panel<TOKENS>& mixing, const Clock& clock) {
        UNROLL for (int depth = 0; depth < PADDED_STATE; depth += 16) {
            P rounded[4];
            UNROLL for (int pair = 0; pair < 4; pair++) {
                const float* sums = &h[depth / 8 + pair / 2][pair % 2 * 2];
                rounded[pair] = P::of(sums[0], sums[1]);
            }
            UNROLL for (int t = 0; t < TOKENS; t += 16) {
                stage.c.multiply_by_rows(&results[t / 8], rounded, t, depth);
            }
        }
        UNROLL for (int at = 0; at < TOKENS / 2; at++) {
            results[at / 4][at % 4] *= __expf(clock.ages[column_of(at / 4, at % 4)]);
        }
        UNROLL for (int s = 0; s < TOKENS; s += 16) {
            load_fragments<true>(x[s / 16], stage.x.by_columns(s, threadIdx.x / 32 * 16));
            UNROLL for (int t = s; t < TOKENS; t += 16) {
                mixing.multiply_by_rows(&results[t / 8], x[s / 16], t, s);
            }
        }
    }

    DEVICE void advance(const Stage& stage, const Clock& clock) {
        const float decay = __expf(clock.ages[TOKENS - 1]);
        UNROLL for (int at = 0; at < PADDED_STATE / 2; at++) h[at / 4][at % 4] *= decay;
        UNROLL for (int s = 0; s < TOKENS; s += 16) {
            P weighed[4];
            UNROLL for (int pair = 0; pair < 4; pair++) {
                const int first = s + column_of(pair / 2, 0);
                weighed[pair] = x[s / 16][pair].times(clock.weight(TOKENS - 1, first),
                                                      clock.weight(TOKENS - 1, first + 1));
            }
            UNROLL for (int element = 0; element < PADDED_STATE; element += 16) {
                stage.b.multiply_by_columns(&h[element / 8], weighed, s, element);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    chunked(const T* x, const Step* dt, const T* b, const T* c, const Rate* a_log, const Skip* d,
            float* states, T* out, const Span* spans) {
    let_next_kernel_start();
    const Span span = spans[blockIdx.y];
    if (span.rows == 0) return leave_early();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    __shared__ Clock clocks[WARPS];
    Clock& clock = clocks[threadIdx.x / 32];
    const int head = blockIdx.x / DIM_BLOCKS, skipped = blockIdx.x % DIM_BLOCKS * BLOCK_DIM;
    const int channel = head * DIM + skipped, channels = min(BLOCK_DIM, DIM - skipped);
    const int group = head / GROUP_HEADS;

    float steps[2];
    const auto start_loading = [&](Stage& stage, int done) {
        const i64 row = span.first_row + done;
        const int count = span.rows - done;
        stage.x.start_filling<X_LANES>(x + row * X_PITCH + channel, X_PITCH, count, channels);
        stage.b.start_filling<STATE_LANES>(b + row * B_PITCH + group * STATE, B_PITCH, count,
                                           STATE);
        stage.c.start_filling<STATE_LANES>(c + row * C_PITCH + group * STATE, C_PITCH, count,
                                           STATE);
        end_copy_group();
        UNROLL for (int half = 0; half < 2; half++) {
            const int t = 32 * half + threadIdx.x % 32;
            steps[half] = t < count ? widen(dt[(row + t) * DT_PITCH + head]) : 0.0f;
        }
    };

    State state;
    float* const stored = state_of(states, span, channel);
    state.each(stored, channels, [&](float& h, const float* place, bool exists) {
        h = exists && span.first_position > 0 ? *place : 0.0f;
    });
    wait_for_earlier_kernels();
    const float rate = rate_of(a_log, head, 0), skip = widen(d[head]);
    start_loading(shared.stages[0], 0);

    for (int done = 0, turn = 0; done < span.rows; done += TOKENS, turn ^= 1) {
        const Stage& stage = shared.stages[turn];
        wait_for_copies<0>();
        __syncthreads();
        clock.set(steps, rate);
        if (done + TOKENS < span.rows) start_loading(shared.stages[turn ^ 1], done + TOKENS);
        write_mixing(shared.mixing, stage, clock, skip);
        __syncthreads();

        float results[TOKENS / 8][4] = {};
        state.read(results, stage, shared.mixing, clock);
        T* const first = out + i64(span.first_row + done) * CHANNELS + channel;
        UNROLL for (int at = 0; at < TOKENS / 2; at++) {
            const int t = column_of(at / 4, at % 4), own = row_of(at % 4);
            if (t < span.rows - done && own < channels) {
                first[t * CHANNELS + own] = narrow<T>(results[at / 4][at % 4]);
            }
        }
        state.advance(stage, clock);
    }
    state.each(stored, channels, [](float h, float* place, bool exists) {
        if (exists) *place = h;
    });
}

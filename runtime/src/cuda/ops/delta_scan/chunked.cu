// Carries a head's state through a prompt, a chunk at a time; see `delta_scan.cuh`.
//
// A warp keeps 16 rows of the state in tensor-core fragments. Every product has those rows as its
// own, so warps need nothing of each other, and each result is the next product's left side as it
// lies.
//
// Given: THREADS, and the STAGES of chunks that shared memory holds.

constexpr int ROWS = THREADS / 32 * 16, HEAD_BLOCKS = ceil_div(VALUE_WIDTH, ROWS);
constexpr int VECTOR = PER_CHUNK<T>, FACTORS = sizeof(Factors) / sizeof(T);

// The padding puts consecutive lines into different banks.
struct alignas(16) Line {
    Factors factors;
    T v[ROWS], padding[8];
};

struct Stage {
    Line lines[CHUNK];
    float decays[PADDED_DECAYS];

    // Tokens from `rows` on become zeros.
    DEVICE void start_loading(const Prepared* first, const T* v, int values, int rows) {
        constexpr int LINE_VECTORS = (FACTORS + ROWS) / VECTOR;
        UNROLL for (int done = 0; done < CHUNK * LINE_VECTORS; done += THREADS) {
            const int token = (done + threadIdx.x) / LINE_VECTORS,
                      column = (done + threadIdx.x) % LINE_VECTORS * VECTOR;
            if (CHUNK * LINE_VECTORS % THREADS != 0 && token >= CHUNK) break;
            const bool present = token < rows && column < FACTORS + values;
            const T* const from = column < FACTORS
                                      ? reinterpret_cast<const T*>(first + token * HEADS) + column
                                      : v + i64(token) * V_PITCH + (column - FACTORS);
            start_copy(reinterpret_cast<T*>(&lines[token]) + column, present ? from : v, present);
        }
        if (4 * threadIdx.x < PADDED_DECAYS)
            start_copy(decays + 4 * threadIdx.x, first->decays + 4 * threadIdx.x, true);
    }
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES);

// Two fragments of sums, as a left side.
struct Left {
    Pair<T> pairs[4];

    DEVICE Left(const float (&near)[4], const float (&far)[4])
        : pairs{Pair<T>::of(near[0], near[1]), Pair<T>::of(near[2], near[3]),
                Pair<T>::of(far[0], far[1]), Pair<T>::of(far[2], far[3])} {}

    // Adds its product with 16 columns of each token's line, from `column` on, for the tokens from
    // `first` on.
    DEVICE void times_lines(float (&sums)[CHUNK / 8][4], const Stage& stage, int column,
                            int first = 0) const {
        const int lane = threadIdx.x % 32;
        UNROLL for (int token = first; token < CHUNK; token += 16) {
            Pair<T> right[4];
            load_fragments<false>(
                right, reinterpret_cast<const T*>(&stage.lines[token + lane / 16 * 8 + lane % 8]) +
                           column + lane / 8 % 2 * 8);
            mma(sums[token / 8], pairs, right[0], right[1]);
            mma(sums[token / 8 + 1], pairs, right[2], right[3]);
        }
    }
};

// Where the Factors start in a line.
constexpr int Q = 0, K = WIDTH, SOLUTION = 3 * WIDTH, SCORES = SOLUTION + CHUNK;

// The place of element `at` of a lane's fragments.
DEVICE int row_of(int at) { return threadIdx.x / 32 * 16 + at % 4 / 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int column_of(int at) { return at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2; }

DEVICE void advance(float (&state)[WIDTH / 8][4], float (&results)[CHUNK / 8][4],
                    const Stage& stage) {
    const int lane = threadIdx.x % 32;
    float errors[CHUNK / 8][4] = {}, deltas[CHUNK / 8][4] = {};
    UNROLL for (int depth = 0; depth < WIDTH; depth += 16) {
        const Left left(state[depth / 8], state[depth / 8 + 1]);
        left.times_lines(errors, stage, K + depth);
        left.times_lines(results, stage, Q + depth);
    }
    UNROLL for (int at = 0; at < CHUNK / 2; at++) {
        errors[at / 4][at % 4] =
            widen(stage.lines[column_of(at)].v[row_of(at)]) - errors[at / 4][at % 4];
    }
    UNROLL for (int token = 0; token < CHUNK; token += 16) {
        Left(errors[token / 8], errors[token / 8 + 1])
            .times_lines(deltas, stage, SOLUTION + token, token);
    }
    UNROLL for (int at = 0; at < WIDTH / 2; at++) state[at / 4][at % 4] *=
        stage.decays[DECAYS > 1 ? column_of(at) : 0];
    UNROLL for (int token = 0; token < CHUNK; token += 16) {
        const Left left(deltas[token / 8], deltas[token / 8 + 1]);
        left.times_lines(results, stage, SCORES + token, token);
        UNROLL for (int key = 0; key < WIDTH; key += 16) {
            Pair<T> right[4];
            load_fragments<true>(
                right, stage.lines[token + lane % 16].factors.k_to_end + key + lane / 16 * 8);
            mma(state[key / 8], left.pairs, right[0], right[1]);
            mma(state[key / 8 + 1], left.pairs, right[2], right[3]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_chunked(PARAMS) {
    let_next_kernel_start();
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared);
    const int head = blockIdx.x / HEAD_BLOCKS, first_value = blockIdx.x % HEAD_BLOCKS * ROWS;
    const int values = VALUE_WIDTH - first_value;
    wait_for_earlier_kernels();
    for (int index = blockIdx.y; index < work->prompt_tiles; index += gridDim.y) {
        const i64 first = tiles[work->decoding + index].first_row;
        const SequenceRows sequence = sequences[token_sequences[first]];
        if (first != sequence.first_row) continue;

        const auto start_loading = [&](int chunk) {
            const i64 row = first + chunk * CHUNK;
            if (chunk * CHUNK < sequence.rows) {
                stages[chunk % STAGES].start_loading(
                    prepared + row * HEADS + head,
                    v + row * V_PITCH + head * VALUE_WIDTH + first_value, values,
                    sequence.rows - chunk * CHUNK);
            }
            end_copy_group();
        };
        UNROLL_BY(1) for (int chunk = 0; chunk < STAGES - 1; chunk++) start_loading(chunk);

        float state[WIDTH / 8][4] = {};
        const auto each_stored = [&](auto visit) {
            UNROLL for (int at = 0; at < WIDTH / 2; at += 2) {
                if (row_of(at) >= values || column_of(at) >= KEY_WIDTH) continue;
                float* const stored =
                    state_of(states, sequence, head, first_value + row_of(at)) + column_of(at);
                visit(*reinterpret_cast<float2*>(stored), state[at / 4][at % 4],
                      state[at / 4][at % 4 + 1]);
            }
        };
        if (sequence.first_position > 0)
            each_stored([](float2& stored, float& x, float& y) { x = stored.x, y = stored.y; });

        UNROLL_BY(1) for (int chunk = 0; chunk * CHUNK < sequence.rows; chunk++) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            start_loading(chunk + STAGES - 1);
            float results[CHUNK / 8][4] = {};
            advance(state, results, stages[chunk % STAGES]);
            T* const own =
                out + ((first + chunk * CHUNK) * HEADS + head) * VALUE_WIDTH + first_value;
            UNROLL for (int at = 0; at < CHUNK / 2; at++) {
                if (chunk * CHUNK + column_of(at) >= sequence.rows || row_of(at) >= values)
                    continue;
                own[column_of(at) * HEADS * VALUE_WIDTH + row_of(at)] =
                    narrow<T>(results[at / 4][at % 4]);
            }
        }
        each_stored([](float2& stored, float& x, float& y) { stored = {x, y}; });
        __syncthreads();
    }
}

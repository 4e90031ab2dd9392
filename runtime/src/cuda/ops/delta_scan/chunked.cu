// Carries a head's state through a prompt, a chunk at a time; see `delta_scan.cuh`.
//
// A warp keeps 16 rows of the state in tensor-core fragments. Every product has those rows as its
// own, so warps need nothing of each other, and each result is the next product's left side as it
// lies.
//
// That chain is all that the kernel waits for, so further warps do the copying.
//
// Given: THREADS, the ROWS of the state in a block, and the STAGES of chunks that shared memory
// holds.

constexpr int HEAD_BLOCKS = ceil_div(VALUE_WIDTH, ROWS), MULTIPLIERS = ROWS / 16 * 32,
              COPIERS = THREADS - MULTIPLIERS;
constexpr int VECTOR = PER_CHUNK<T>, FACTORS = sizeof(Factors) / sizeof(T);

// The two kinds of warp reach it from different places.
DEVICE void meet() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Visits the token and the column of each vector that a copier has of so many columns.
template <int COLUMNS, class Visit>
DEVICE void each_vector(Visit visit) {
    UNROLL for (int done = 0; done < CHUNK * COLUMNS; done += COPIERS * VECTOR) {
        const u32 at = done + (threadIdx.x - MULTIPLIERS) * VECTOR;
        if (CHUNK * COLUMNS % (COPIERS * VECTOR) == 0 || at < CHUNK * COLUMNS)
            visit(at / COLUMNS, at % COLUMNS);
    }
}

// The padding puts consecutive lines into different banks.
struct alignas(16) Line {
    Factors factors;
    // The results take their place.
    T v[ROWS], padding[8];
};

struct Stage {
    Line lines[CHUNK];
    float decays[PADDED_DECAYS];

    // Tokens from `rows` on become zeros.
    DEVICE void start_loading(const Prepared* first, const T* v, int values, int rows) {
        each_vector<FACTORS>([&](int token, int column) {
            const T* const from =
                reinterpret_cast<const T*>(first + (token < rows ? token : 0) * HEADS);
            start_copy(reinterpret_cast<T*>(&lines[token]) + column, from + column, token < rows);
        });
        each_vector<ROWS>([&](int token, int column) {
            const bool present = token < rows && column < values;
            start_copy(lines[token].v + column, v + (present ? i64(token) * V_PITCH + column : 0),
                       present);
        });
        const int at = 4 * (threadIdx.x - MULTIPLIERS);
        if (at < PADDED_DECAYS) start_copy(decays + at, first->decays + at, true);
    }

    // A copier writes the vectors that it loads, so it needs no barrier between the two.
    DEVICE void write(T* out, int values, int rows) const {
        each_vector<ROWS>([&](int token, int column) {
            if (token < rows && column < values)
                copy<VECTOR>(out + token * HEADS * VALUE_WIDTH + column, lines[token].v + column);
        });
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

DEVICE void advance(float (&state)[WIDTH / 8][4], Stage& stage) {
    const int lane = threadIdx.x % 32;
    float errors[CHUNK / 8][4] = {}, deltas[CHUNK / 8][4] = {}, results[CHUNK / 8][4] = {};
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
    UNROLL for (int at = 0; at < CHUNK / 2; at++) stage.lines[column_of(at)].v[row_of(at)] =
        narrow<T>(results[at / 4][at % 4]);
}

// It meets the copiers before each chunk, and after the last.
DEVICE void multiply(Stage* stages, float* stored, int values, const SequenceRows& sequence) {
    float state[WIDTH / 8][4] = {};
    const auto each_pair = [&](auto visit) {
        UNROLL for (int at = 0; at < WIDTH / 2; at += 2) {
            if (row_of(at) >= values || column_of(at) >= KEY_WIDTH) continue;
            visit(*reinterpret_cast<float2*>(stored + row_of(at) * KEY_WIDTH + column_of(at)),
                  state[at / 4][at % 4], state[at / 4][at % 4 + 1]);
        }
    };
    if (sequence.first_position > 0)
        each_pair([](float2& pair, float& x, float& y) { x = pair.x, y = pair.y; });
    UNROLL_BY(1) for (int chunk = 0; chunk * CHUNK < sequence.rows; chunk++) {
        meet();
        advance(state, stages[chunk % STAGES]);
    }
    meet();
    each_pair([](float2& pair, float& x, float& y) { pair = {x, y}; });
}

// The pointers are those of the sequence's first token.
DEVICE void feed(Stage* stages, const Prepared* prepared, const T* v, T* out, int values,
                 int rows) {
    UNROLL_BY(1) for (int chunk = 1 - STAGES; (chunk - 1) * CHUNK < rows; chunk++) {
        const i64 done = (chunk - 1) * CHUNK, next = done + STAGES * CHUNK;
        Stage& stage = stages[(chunk + STAGES - 1) % STAGES];
        if (chunk >= 0) wait_for_copies<STAGES - 2>(), meet();
        if (chunk > 0) stage.write(out + done * HEADS * VALUE_WIDTH, values, rows - done);
        if (next < rows)
            stage.start_loading(prepared + next * HEADS, v + next * V_PITCH, values, rows - next);
        end_copy_group();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) delta_chunked(PARAMS) {
    let_next_kernel_start();
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared);
    const int head = blockIdx.x / HEAD_BLOCKS, first_value = blockIdx.x % HEAD_BLOCKS * ROWS;
    const int values = VALUE_WIDTH - first_value, column = head * VALUE_WIDTH + first_value;
    wait_for_earlier_kernels();
    for (int index = blockIdx.y; index < work->prompt_tiles; index += gridDim.y) {
        const i64 first = tiles[work->decoding + index].first_row;
        const SequenceRows sequence = sequences[token_sequences[first]];
        if (first != sequence.first_row) continue;
        if (threadIdx.x < MULTIPLIERS) {
            multiply(stages, state_of(states, sequence, head, first_value), values, sequence);
        } else {
            feed(stages, prepared + first * HEADS + head, v + first * V_PITCH + column,
                 out + first * HEADS * VALUE_WIDTH + column, values, sequence.rows);
        }
    }
}

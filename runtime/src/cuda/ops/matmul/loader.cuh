// Brings the tiles of a large matmul into the stages. What is packed is expanded in place, by the
// thread that copied it, unless the stage multiplies quantised values.
//
// Given: a Stage, THREADS, the DEPTH of `x`, X_ROW_BYTES, and X_IS_QUANTIZED if it has
// the weights' format.

constexpr int TILE_COLUMNS = TILE_WIDTH / PARTS;
constexpr int STEP_DEPTH = 8 * (Stage::READS_QUANTIZED ? CHUNK_DEPTH : PER_CHUNK<T>);
constexpr int STEPS = ceil_div(DEPTH, STEP_DEPTH);
constexpr bool EXPANDS = ELEMENT != PLAIN && !Stage::READS_QUANTIZED;
// Of the weights, in a step.
constexpr int STEP_CHUNKS = STEP_DEPTH / CHUNK_DEPTH;
constexpr int X_CHUNKS = X_IS_QUANTIZED ? ROW_CHUNKS : DEPTH / PER_CHUNK<T>;
constexpr int ROWS_AT_ONCE = THREADS / 8;

DEVICE float row_scale_of(const PackedRows& x, int row) {
    return X_IS_QUANTIZED && HAS_ROW_SCALES ? x.row_scales[row] : 1.0f;
}

// One packed row, for the thread that has it to itself.
struct OwnRow {
    const Chunk* quantized;
    const u8* scales;
    i64 scale_stride;  // from one word of scales to the next
    int index;         // in the tile
    bool exists;

    DEVICE const u8* scales_at(int step) const {
        return scales + step * STEP_DEPTH / 128 * scale_stride;
    }

    DEVICE Chunk& at(Chunk (*lines)[8], int chunk) const {
        return lines[index][Stage::swizzled(index, chunk)];
    }

    DEVICE void start(Chunk (*lines)[8], int step) const {
        if (!exists) return;
        UNROLL for (int chunk = 0; chunk < STEP_CHUNKS; chunk++) {
            const int from = step * STEP_CHUNKS + chunk;
            start_copy(&at(lines, chunk), quantized + min(from, ROW_CHUNKS - 1), from < ROW_CHUNKS);
        }
        if constexpr (HAS_BLOCK_SCALES) start_small_copy<4>(&at(lines, 7), scales_at(step), true);
    }

    DEVICE void expand(Chunk (*lines)[8], int step) const {
        if (!exists) return;
        Chunk packed[STEP_CHUNKS];
        UNROLL for (int chunk = 0; chunk < STEP_CHUNKS; chunk++) packed[chunk] =
            load_chunk(&at(lines, chunk));
        const u32 word = HAS_BLOCK_SCALES ? at(lines, 7).words[0] : 0;
        UNROLL for (int chunk = 0; chunk < 8; chunk++) {
            const int from = chunk / EXPANSION, part = chunk % EXPANSION;
            if constexpr (HAS_BLOCK_SCALES) {
                float values[PER_CHUNK<T>];
                UNROLL for (int lane = 0; lane < PER_CHUNK<T>; lane++) {
                    const int element = part * PER_CHUNK<T> + lane;
                    values[lane] =
                        widen(fp8{u8(packed[from].words[element / 4] >> element % 4 * 8)}) *
                        __uint_as_float(word);
                }
                store(reinterpret_cast<T*>(&at(lines, chunk)), values);
            } else {
                store_chunk(&at(lines, chunk), expand_fp8<T>(packed[from].words, part));
            }
        }
    }
};

// A thread's part of each stage. A row that no slot has keeps what it held, and its sums are
// dropped.
struct Loader {
    Matrix matrix;
    int rows, first_column;
    const Chunk* x[TILE_ROWS / ROWS_AT_ONCE];
    OwnRow own_weights, own_x;

    // `row_of` gives the row of `x` for each of the tile's.
    template <class RowOf>
    DEVICE Loader(const PackedRows& tokens, Matrix matrix, int rows, int first_column, RowOf row_of)
        : matrix(matrix), rows(rows), first_column(first_column) {
        const auto x_row = [&](int row) -> i64 { return row_of(min(row, rows - 1)); };
        const auto quantized_of = [&](i64 row) {
            return reinterpret_cast<const Chunk*>(tokens.values + row * X_ROW_BYTES);
        };
        UNROLL for (int turn = 0; turn < TILE_ROWS / ROWS_AT_ONCE; turn++) {
            x[turn] = quantized_of(x_row(turn * ROWS_AT_ONCE + threadIdx.x / 8));
        }
        const int column = threadIdx.x % TILE_WIDTH, row = threadIdx.x % TILE_ROWS;
        own_weights = {matrix.row(weight_row(column)), matrix.block_scales(weight_row(column)), 4,
                       column, threadIdx.x < TILE_WIDTH};
        own_x = {quantized_of(x_row(row)), tokens.block_scales + x_row(row) * sizeof(float),
                 4 * tokens.rows, row, threadIdx.x >= THREADS - TILE_ROWS && row < rows};
    }

    DEVICE int weight_row(int row) const {
        return row / TILE_COLUMNS * COLUMNS + min(first_column + row % TILE_COLUMNS, COLUMNS - 1);
    }

    // The line of this number, in each row of the weights.
    DEVICE void prefetch_weights(int line) const {
        if (8 * line < ROW_CHUNKS && own_weights.exists) prefetch(own_weights.quantized + 8 * line);
    }

    template <class AnyStage>
    DEVICE void start(AnyStage& stage, int step) const {
        const int chunk = threadIdx.x % 8, at = 8 * step + chunk;
        if constexpr (EXPANDS) {
            own_weights.start(stage.weights, step);
        } else {
            const bool present = ROW_CHUNKS % 8 == 0 || at < ROW_CHUNKS;
            UNROLL for (int turn = 0; turn < TILE_WIDTH / ROWS_AT_ONCE; turn++) {
                const int row = turn * ROWS_AT_ONCE + threadIdx.x / 8;
                start_copy(&stage.weights[row][Stage::swizzled(row, chunk)],
                           matrix.row(weight_row(row)) + (present ? at : 0), present);
            }
        }
        if constexpr (EXPANDS && X_IS_QUANTIZED) {
            own_x.start(stage.x, step);
        } else {
            const bool present = X_CHUNKS % 8 == 0 || at < X_CHUNKS;
            UNROLL for (int turn = 0; turn < TILE_ROWS / ROWS_AT_ONCE; turn++) {
                const int row = turn * ROWS_AT_ONCE + threadIdx.x / 8;
                if (row >= rows) continue;
                start_copy(&stage.x[row][Stage::swizzled(row, chunk)], x[turn] + (present ? at : 0),
                           present);
            }
        }
        if constexpr (AnyStage::READS_QUANTIZED && HAS_BLOCK_SCALES) {
            if (own_weights.exists)
                start_small_copy<4>(&stage.weight_scales[own_weights.index],
                                    own_weights.scales_at(step), true);
            if (own_x.exists)
                start_small_copy<4>(&stage.x_scales[own_x.index], own_x.scales_at(step), true);
        }
    }

    // Called once this thread's copies have arrived.
    DEVICE void finish(Stage& stage, int step) const {
        if constexpr (EXPANDS) own_weights.expand(stage.weights, step);
        if constexpr (EXPANDS && X_IS_QUANTIZED) own_x.expand(stage.x, step);
    }
};

// How `gemv.cu` streams weights that lie in rows. A tile is 16 rows, with some of each part, and in
// a step each warp takes one cache line of them.

constexpr int WARPS = THREADS / 32, CHUNK = PER_CHUNK<T>, LINE_CHUNKS = 8;
constexpr int TILE_ROWS = 16, TILE_COLUMNS = TILE_ROWS / PARTS;
// What a block's columns are a multiple of.
constexpr int GRAIN = 1;
constexpr int STEPS = ceil_div(DEPTH, WARPS * LINE_CHUNKS * CHUNK_DEPTH);
constexpr int STAGED_DEPTH = STEPS * WARPS * LINE_CHUNKS * CHUNK_DEPTH;

// Two terms, so that their MMAs do not wait for each other.
using Sums = float[2][4];

// A line of each row, and then a chunk for the block scales of each, if there are any.
using Stage = Chunk[TILE_ROWS + (HAS_BLOCK_SCALES ? TILE_ROWS / LINE_CHUNKS : 0)][LINE_CHUNKS];

DEVICE Chunk* scales_in(Stage& stage, int row) {
    return &stage[0][0] + TILE_ROWS * LINE_CHUNKS + row;
}

// Odd rows swap the halves of their line, so that two rows are read without a bank conflict.
DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 2 * 4); }

// How far a row of a tile lies from its first, in the matrix.
DEVICE constexpr int distance_of(int row) {
    return row / TILE_COLUMNS * COLUMNS + row % TILE_COLUMNS;
}

// The warp's way through its share of the weights. Lanes keep their pointers from step to step,
// since packed weights leave few instructions to spare.
struct Stream {
    static constexpr int ROWS_AT_ONCE = 32 / LINE_CHUNKS;
    static constexpr int LINE_SCALE_BYTES = sizeof(float);

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int own_row = lane / LINE_CHUNKS, chunk = lane % LINE_CHUNKS;
    const int end;
    Matrix matrix;
    int tile, step;
    const Chunk* quantized;
    const u8* scales;

    DEVICE Stream(Matrix matrix, int first, int end) : end(end), matrix(matrix) { enter(first); }

    DEVICE void enter(int column) {
        tile = column;
        step = 0;
        quantized = matrix.row(tile + distance_of(own_row)) + warp * LINE_CHUNKS + chunk;
        scales = matrix.block_scales(tile + distance_of(lane)) + warp * LINE_SCALE_BYTES;
    }

    DEVICE bool is_present(int chunk) const {
        return ROW_CHUNKS % (WARPS * LINE_CHUNKS) == 0 ||
               (step * WARPS + warp) * LINE_CHUNKS + chunk < ROW_CHUNKS;
    }

    // What lies past the end of a row becomes zeros. Rows past the block's columns are never used.
    DEVICE void copy_next(Stage& stage) {
        // A small matrix is all in the ring from the start, and then each instruction counts.
        if (tile >= end) return end_copy_group();
        UNROLL for (int first = 0; first < TILE_ROWS; first += ROWS_AT_ONCE) {
            if (own_row % TILE_COLUMNS + first % TILE_COLUMNS >= end - tile) continue;
            const Chunk* const from = quantized + i64(distance_of(first)) * ROW_CHUNKS;
            start_streaming_copy(&stage[first + own_row][swizzled(own_row, chunk)],
                                 is_present(chunk) ? from : matrix.row(0), is_present(chunk));
        }
        if (HAS_BLOCK_SCALES && lane < TILE_ROWS && lane % TILE_COLUMNS < end - tile) {
            start_small_copy<4>(scales_in(stage, lane), is_present(0) ? scales : matrix.first,
                                is_present(0));
        }
        end_copy_group();
        advance();
    }

    // A lane takes half a line.
    DEVICE void prefetch_next() {
        const int row = lane % TILE_ROWS, half = lane / TILE_ROWS * LINE_CHUNKS / 2;
        if (row % TILE_COLUMNS < end - tile && is_present(half)) {
            prefetch(matrix.row(tile + distance_of(row)) + (step * WARPS + warp) * LINE_CHUNKS +
                     half);
        }
        advance();
    }

    DEVICE void advance() {
        quantized += WARPS * LINE_CHUNKS;
        scales += WARPS * LINE_SCALE_BYTES;
        if (++step == STEPS) enter(tile + TILE_COLUMNS);
    }
};

// A lane's part of a stage: in each half of the line, a chunk of its quad's two rows.
struct Fragments {
    Chunk weights[2][2];
    float scales[2][2];

    static DEVICE int chunk_in(int half) { return 4 * half + threadIdx.x % 4; }

    DEVICE Fragments(Stage& stage) {
        UNROLL for (int at = 0; at < 4; at++) {
            const int half = at / 2, row = at % 2 * 8 + threadIdx.x % 32 / 4;
            weights[half][at % 2] = load_chunk(&stage[row][swizzled(row, chunk_in(half))]);
            scales[half][at % 2] = scale_of_chunk(scales_in(stage, row), chunk_in(half));
        }
    }

    // A quad without a token repeats the last, which spares it a branch.
    DEVICE void multiply(Sums& sums, const T (&tokens)[TOKENS][STAGED_PITCH], int step) const {
        const T* const x = &tokens[min(int(threadIdx.x % 32 / 4), TOKENS - 1)]
                                  [(step * WARPS + threadIdx.x / 32) * LINE_CHUNKS * CHUNK_DEPTH];
        UNROLL for (int half = 0; half < 2; half++) {
            multiply_chunks(sums[half], weights[half], scales[half], [&](int index) {
                return load_chunk(x + chunk_in(half) * CHUNK_DEPTH + index * CHUNK);
            });
        }
    }
};

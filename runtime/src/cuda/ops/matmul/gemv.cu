// `out = x * weight^T + bias` for a few tokens, where the time goes into reading the weights.
//
// A block takes tiles of 16 weight rows, and its warps split the depth. Each warp keeps a ring of
// copies under way, and fills it before the earlier kernels have ended: so memory stays busy while
// they finish, and while the prologue runs.
//
// The warps meet only after a round of tiles, to add up their sums.
//
// Given: T, BLOCKS, THREADS, STAGES of the ring, STEPS_IN_L2 after those, ROUND_TILES, TOKENS,
// DEPTH, X_PITCH, X_LANES, STAGED_PITCH, and a Prologue whose output FEED is `x`. With experts,
// there are SLOTS of one token each, SLOTS_PER_ROW of `x`, and PICKS_ARE_READY if they can be read
// early.

constexpr int WARPS = THREADS / 32;
constexpr int CHUNK = PER_CHUNK<T>;
constexpr int TILE_ROWS = 16;
constexpr int TILE_COLUMNS = TILE_ROWS / PARTS;
// In a step, a warp takes one cache line of each row.
constexpr int LINE_CHUNKS = 8;
constexpr int STEP_DEPTH = WARPS * LINE_CHUNKS * CHUNK_DEPTH;
constexpr int STEPS = ceil_div(DEPTH, STEP_DEPTH);

// A line of each row, and then a chunk for the block scales of each, if there are any.
using Stage = Chunk[TILE_ROWS + (HAS_BLOCK_SCALES ? TILE_ROWS / LINE_CHUNKS : 0)][LINE_CHUNKS];

DEVICE Chunk* scales_in(Stage& stage, int row) {
    return &stage[0][0] + TILE_ROWS * LINE_CHUNKS + row;
}

struct Shared {
    Stage rings[WARPS][STAGES];
    alignas(16) T x[TOKENS][STAGED_PITCH];
    float sums[ROUND_TILES][WARPS][TOKENS][TILE_ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES && STAGED_PITCH >= STEPS * STEP_DEPTH);

// Odd rows swap the halves of their line, so that two rows are read without a bank conflict.
DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 2 * 4); }

// The run of columns that a block takes. Runs are equal, so that no SM finishes late.
struct Share {
    int first = 0, end = 0, slot = 0, expert = 0;

    // The slots that fell to this rank's experts divide the blocks among them.
    DEVICE Share(const int* picks) {
        int block = blockIdx.x, blocks = BLOCKS;
        if constexpr (SLOTS > 0) {
            const int lane = threadIdx.x % 32,
                      own = lane < SLOTS ? __ldcg(picks + lane) : ELSEWHERE;
            const u32 here = __ballot_sync(ALL_LANES, own != ELSEWHERE);
            if (here == 0) return;
            const int count = __popc(here), nth = block * count / BLOCKS;
            slot = __ffs(__ballot_sync(ALL_LANES, __popc(here << 31 - lane) > nth)) - 1;
            expert = __shfl_sync(ALL_LANES, own, slot);
            block -= ceil_div(nth * BLOCKS, count);
            blocks = ceil_div((nth + 1) * BLOCKS, count) - ceil_div(nth * BLOCKS, count);
        }
        first = block * (COLUMNS / blocks) + min(block, COLUMNS % blocks);
        end = first + COLUMNS / blocks + (block < COLUMNS % blocks);
    }
};
static_assert(SLOTS <= 32 && SLOTS <= BLOCKS);

// How far a row of a tile lies from its first, in the matrix.
DEVICE constexpr int distance_of(int row) {
    return row / TILE_COLUMNS * COLUMNS + row % TILE_COLUMNS;
}

// The warp's way through its share of the weights. Lanes keep their pointers from step to step,
// since packed weights leave few instructions to spare.
struct Stream {
    static constexpr int ROWS_AT_ONCE = 32 / LINE_CHUNKS;
    static constexpr int LINE_SCALE_BYTES = BLOCK_SCALE == E4M3_SCALE ? 16 : 4;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int own_row = lane / LINE_CHUNKS, chunk = lane % LINE_CHUNKS;
    const int end;
    Matrix matrix;
    int tile, step;
    const Chunk* quantized;
    const u8* scales;

    DEVICE Stream(const u8* weight, const Share& share)
        : end(share.end), matrix(weight, share.expert) {
        enter(share.first);
    }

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
        UNROLL for (int first = 0; first < TILE_ROWS; first += ROWS_AT_ONCE) {
            if (own_row % TILE_COLUMNS + first % TILE_COLUMNS >= end - tile) continue;
            const Chunk* const from = quantized + i64(distance_of(first)) * ROW_CHUNKS;
            start_streaming_copy(&stage[first + own_row][swizzled(own_row, chunk)],
                                 is_present(chunk) ? from : matrix.row(0), is_present(chunk));
        }
        if (HAS_BLOCK_SCALES && lane < TILE_ROWS && lane % TILE_COLUMNS < end - tile) {
            const u8* const from = is_present(0) ? scales : matrix.first;
            if constexpr (BLOCK_SCALE == E4M3_SCALE) {
                start_copy(scales_in(stage, lane), from, is_present(0));
            } else {
                start_small_copy<4>(scales_in(stage, lane), from, is_present(0));
            }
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
    u32 scales[2][2];

    static DEVICE int chunk_in(int half) { return 4 * half + threadIdx.x % 4; }

    DEVICE Fragments(Stage& stage) {
        UNROLL for (int at = 0; at < 4; at++) {
            const int half = at / 2, row = at % 2 * 8 + threadIdx.x % 32 / 4;
            weights[half][at % 2] = load_chunk(&stage[row][swizzled(row, chunk_in(half))]);
            scales[half][at % 2] = scales_of_chunk(scales_in(stage, row), chunk_in(half));
        }
    }

    // `x` is at the start of the line.
    DEVICE void multiply(float (&sums)[4], const T* x) const {
        UNROLL for (int half = 0; half < 2; half++) {
            multiply_chunks(sums, weights[half], scales[half], [&](int index) {
                return load_chunk(x + chunk_in(half) * CHUNK_DEPTH + index * CHUNK);
            });
        }
    }
};

// Waits for the earlier kernels, and puts `x` into shared memory. With a prologue, every block
// computes all of `x`, and the first also writes the region's outputs.
template <class Region>
DEVICE void stage_x(Shared& shared, const T* x, const Operands<Region>& operands) {
    UNROLL for (int token = 0; token < TOKENS; token++) {
        for (int depth = DEPTH + threadIdx.x; depth < STEPS * STEP_DEPTH; depth += THREADS) {
            shared.x[token][depth] = T{};
        }
    }
    if constexpr (SAME<Region, NoRegion>) {
        wait_for_earlier_kernels();
        UNROLL_BY(8) for (int first = 0; first < TOKENS * DEPTH; first += THREADS * X_LANES) {
            const int element = first + threadIdx.x * X_LANES;
            const int token = element / DEPTH, depth = element % DEPTH;
            if (token < TOKENS) copy<X_LANES>(&shared.x[token][depth], x + token * X_PITCH + depth);
        }
    } else {
        const auto write = [&](int output, i64 token, int depth,
                               const float (&values)[Region::LANES]) {
            if (output == FEED) store(&shared.x[token][depth], values);
            if (blockIdx.x == 0) ToMemory<Region>{operands}(output, token, depth, values);
        };
        UNROLL for (int token = 0; token < TOKENS; token++) {
            Row<Region, THREADS, decltype(write)> row(operands, token, threadIdx.x, write);
            row.fetch(WEIGHT);
            if (token == 0) wait_for_earlier_kernels();
            row.fetch(ACTIVATION);
            Region::body(row);
        }
    }
    __syncthreads();
}

// A thread's element of a round's results. It fetches its scales while the round is multiplied.
struct Result {
    int within = threadIdx.x % TILE_COLUMNS, token = threadIdx.x / TILE_COLUMNS % TOKENS;
    int tile = threadIdx.x / TILE_COLUMNS / TOKENS, column;
    bool exists;
    float scales[PARTS];

    DEVICE Result(const Stream& stream, int first)
        : column(first + tile * TILE_COLUMNS + within),
          exists(tile < ROUND_TILES && column < stream.end) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            scales[part] = stream.matrix.row_scale(exists ? part * COLUMNS + column : 0);
        }
    }

    // Adds up the warps' sums, and writes the result or the epilogue's.
    DEVICE void write(const Shared& shared, const T* bias, int first_row, Out* out,
                      const Operands<Epilogue>& operands) const {
        if (!exists) return;
        float parts[PARTS][1];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float sum = 0.0f;
            UNROLL for (const auto& of_warp : shared.sums[tile]) {
                sum += of_warp[token][part * TILE_COLUMNS + within];
            }
            parts[part][0] =
                sum * scales[part] + (bias ? widen(bias[part * COLUMNS + column]) : 0.0f);
        }
        finish(parts, first_row + token, column, out, operands);
    }
};

// These bounds allow 96 registers, which leaves attention the 160 that it needs to start beside it.
extern "C" __global__ void __launch_bounds__(THREADS * 5 / 4, 2) gemv(PARAMS) {
    if constexpr (SLOTS > 0 && !PICKS_ARE_READY) wait_for_earlier_kernels();
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    auto& ring = shared.rings[warp];

    const Share share(picks);
    if (bias) bias += share.expert * PARTS * COLUMNS;
    Stream stream(weight, share);
    UNROLL for (int stage = 0; stage < STAGES; stage++) stream.copy_next(ring[stage]);
    Stream ahead = stream;
    UNROLL for (int step = 0; step < STEPS_IN_L2; step++) ahead.prefetch_next();
    int column = share.first, stage = 0;
    Result result(stream, column);
    stage_x(shared, x + share.slot / SLOTS_PER_ROW * X_PITCH, prologue);

    // A quad without a token repeats the last, which spares it a branch.
    const T* const own_x = &shared.x[min(quad, TOKENS - 1)][warp * LINE_CHUNKS * CHUNK_DEPTH];
    while (true) {
        UNROLL_BY(1)
        for (int tile = 0; tile < ROUND_TILES && column < stream.end;
             tile++, column += TILE_COLUMNS) {
            float sums[4] = {};
            UNROLL_BY(1) for (int step = 0; step < STEPS; step++) {
                wait_for_copies<STAGES - 1>();
                __syncwarp();
                const Fragments fragments(ring[stage]);
                __syncwarp();
                stream.copy_next(ring[stage]);
                fragments.multiply(sums, own_x + step * STEP_DEPTH);
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            UNROLL for (int index = 0; index < 4; index++) {
                const int token = 2 * member + index % 2, row = quad + index / 2 * 8;
                if (token < TOKENS) shared.sums[tile][warp][token][row] = sums[index];
            }
        }
        __syncthreads();
        result.write(shared, bias, share.slot, out, epilogue);
        if (column >= stream.end) return;
        result = Result(stream, column);
        __syncthreads();
    }
}

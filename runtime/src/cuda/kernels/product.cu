// `out = x * weight^T + bias` for a few tokens, where the time goes into reading the weights.
//
// A block takes tiles of 16 weight rows, and its warps split the depth. Each warp keeps a ring of
// copies under way, and fills it before the earlier kernels have ended: so memory stays busy while
// they finish, and while the prologue runs.
//
// Given: T, BLOCKS, THREADS, STAGES of the ring, TOKENS, DEPTH, X_PITCH, X_LANES,
// STAGED_PITCH, and a Prologue whose output FEED is `x`.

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
    // Two sets, so that a tile needs only one barrier.
    float sums[2][WARPS][TOKENS][TILE_ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES && STAGED_PITCH >= STEPS * STEP_DEPTH);

// Odd rows swap the halves of their line, so that two rows are read without a bank conflict.
DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 2 * 4); }

// Each block has an equal run of the columns, so that no multiprocessor finishes late.
DEVICE int first_column(int block) { return i64(block) * COLUMNS / BLOCKS; }

// The warp's way through its share of the weights.
struct Stream {
    Matrix matrix;
    int tile = first_column(blockIdx.x), end = first_column(blockIdx.x + 1);
    int step = 0;

    // What lies past the end of a row becomes zeros. Rows past the block's columns are never used.
    DEVICE void copy_next(Stage& stage) {
        const int lane = threadIdx.x % 32, chunk = lane % LINE_CHUNKS;
        const int line = step * WARPS + threadIdx.x / 32;
        const auto is_present = [](int at) {
            return ROW_CHUNKS % (WARPS * LINE_CHUNKS) == 0 || at < ROW_CHUNKS;
        };
        if (tile < end) {
            UNROLL for (int first = 0; first < TILE_ROWS; first += 32 / LINE_CHUNKS) {
                const int row = first + lane / LINE_CHUNKS, column = tile + row % TILE_COLUMNS;
                if (column >= end) continue;
                const int at = line * LINE_CHUNKS + chunk;
                start_streaming_copy(
                    &stage[row][swizzled(row, chunk)],
                    matrix.row(row / TILE_COLUMNS * COLUMNS + column) + (is_present(at) ? at : 0),
                    is_present(at));
            }
            const int column = tile + lane % TILE_COLUMNS;
            if (HAS_BLOCK_SCALES && lane < TILE_ROWS && column < end) {
                const bool present = is_present(line * LINE_CHUNKS);
                const u8* const scales =
                    matrix.block_scales(lane / TILE_COLUMNS * COLUMNS + column);
                if constexpr (FORMAT == NVFP4) {
                    start_copy(scales_in(stage, lane), scales + (present ? 16 * line : 0), present);
                } else {
                    start_small_copy<4>(scales_in(stage, lane), scales + (present ? 4 * line : 0),
                                        present);
                }
            }
        }
        end_copy_group();
        if (++step == STEPS) {
            step = 0;
            tile += TILE_COLUMNS;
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

// A thread's element of a tile's results. It fetches its scales while the tile is multiplied.
struct Result {
    int token = threadIdx.x / TILE_COLUMNS, within = threadIdx.x % TILE_COLUMNS, column;
    bool exists;
    float scales[PARTS];

    DEVICE Result(const Stream& stream, int tile)
        : column(tile + within), exists(token < TOKENS && column < stream.end) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            scales[part] = stream.matrix.row_scale(exists ? part * COLUMNS + column : 0);
        }
    }

    // Adds up the warps' sums, and writes the result or the epilogue's.
    DEVICE void write(const float (&sums)[WARPS][TOKENS][TILE_ROWS], const T* bias, Out* out,
                      const Operands<Epilogue>& operands) const {
        if (!exists) return;
        float parts[PARTS][1];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float sum = 0.0f;
            UNROLL for (const auto& of_warp : sums) sum +=
                of_warp[token][part * TILE_COLUMNS + within];
            parts[part][0] =
                sum * scales[part] + (bias ? widen(bias[part * COLUMNS + column]) : 0.0f);
        }
        finish(parts, token, column, out, operands);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    product(const T* x, const u8* weight, const T* bias, Out* out,
            const __grid_constant__ Operands<Prologue> prologue,
            const __grid_constant__ Operands<Epilogue> epilogue) {
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    auto& ring = shared.rings[warp];

    Stream stream{weight};
    UNROLL for (int stage = 0; stage < STAGES; stage++) stream.copy_next(ring[stage]);
    stage_x(shared, x, prologue);

    int stage = 0;
    for (int tile = first_column(blockIdx.x), set = 0; tile < stream.end;
         tile += TILE_COLUMNS, set ^= 1) {
        const Result result(stream, tile);
        float sums[4] = {};
        for (int step = 0; step < STEPS; step++) {
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            UNROLL for (int half = 0; half < 2; half++) {
                const int chunk = 4 * half + member, place = swizzled(quad, chunk);
                const int depth = step * STEP_DEPTH + (warp * LINE_CHUNKS + chunk) * CHUNK_DEPTH;
                const Chunk weights[] = {load_chunk(&ring[stage][quad][place]),
                                         load_chunk(&ring[stage][quad + 8][place])};
                const u32 scales[] = {scales_of_chunk(scales_in(ring[stage], quad), chunk),
                                      scales_of_chunk(scales_in(ring[stage], quad + 8), chunk)};
                // A quad without a token repeats the last, which spares it a branch.
                const T* const tokens = &shared.x[min(quad, TOKENS - 1)][depth];
                multiply_chunks(sums, weights, scales,
                                [&](int index) { return load_chunk(tokens + index * CHUNK); });
            }
            __syncwarp();
            stream.copy_next(ring[stage]);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        UNROLL for (int index = 0; index < 4; index++) {
            const int token = 2 * member + index % 2;
            if (token < TOKENS) shared.sums[set][warp][token][quad + index / 2 * 8] = sums[index];
        }
        __syncthreads();
        result.write(shared.sums[set], bias, out, epilogue);
    }
}

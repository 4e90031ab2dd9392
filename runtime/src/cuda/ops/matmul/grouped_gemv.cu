// Matmuls of a few rows with the experts that tokens chose, a matrix for each head, or a packed
// one. The time goes into reading the weights.
//
// A block takes 16 weight rows for up to 8 rows of `x`, and its warps split the depth. Weights go
// straight into fragments, so the kernel leaves shared memory to the matmuls on either side.
//
// Given: T, THREADS, the DEPTH of `x`, X_PITCH, and either BATCHES or, where
// that is 0, the SLOTS_PER_ROW of `x`. TILES_ARE_READY if they can be read before earlier kernels
// end.

constexpr int WARPS = THREADS / 32;
constexpr int CHUNK = PER_CHUNK<T>;
constexpr int TILE_ROWS = 8, WEIGHT_ROWS = 16;
constexpr int TILE_COLUMNS = WEIGHT_ROWS / PARTS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
// A lane takes two chunks of each cache line, and has up to eight of each row under way.
constexpr int ROUND_LINES = ELEMENT == PLAIN ? 4 : 2;
constexpr int LINES = ceil_div(ROW_CHUNKS, 8);
constexpr int ROUND_CHUNKS =
    2 * (LINES < ROUND_LINES * WARPS ? ceil_div(LINES, WARPS) : ROUND_LINES);
constexpr int ROUNDS = ceil_div(2 * LINES, WARPS* ROUND_CHUNKS);

DEVICE int chunk_of(int round, int index) {
    const int line = (round * ROUND_CHUNKS + index) / 2 * WARPS + threadIdx.x / 32;
    return 8 * line + index % 2 * 4 + threadIdx.x % 4;
}

// For data that is read once, and so should not push anything else out of the caches.
DEVICE Chunk load_streaming(const Chunk* from) {
    const u64 policy = cache_policy<true>();
    Chunk chunk;
    asm volatile(
        "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
        : "l"(from), "l"(policy));
    return chunk;
}

// A lane's part of the two weight rows of its quad.
struct Weights {
    Matrix matrix;
    int rows[2];
    Chunk chunks[ROUND_CHUNKS][2];
    float scales[ROUND_CHUNKS][2];

    DEVICE Weights(Matrix matrix, int first_column) : matrix(matrix) {
        UNROLL for (int side = 0; side < 2; side++) {
            const int row = 8 * side + threadIdx.x % 32 / 4;
            rows[side] =
                row / TILE_COLUMNS * COLUMNS + min(first_column + row % TILE_COLUMNS, COLUMNS - 1);
        }
    }

    DEVICE void load(int round) {
        UNROLL for (int index = 0; index < ROUND_CHUNKS; index++) {
            const int chunk = chunk_of(round, index);
            UNROLL for (int side = 0; side < 2; side++) {
                chunks[index][side] =
                    chunk < ROW_CHUNKS ? load_streaming(matrix.row(rows[side]) + chunk) : Chunk{};
                // Lanes multiply by the scale of their whole line, even if their own chunk is past
                // the end.
                scales[index][side] = chunk / 8 < LINES
                                          ? scale_of_chunk(matrix.block_scales(rows[side]), chunk)
                                          : 0.0f;
            }
        }
    }
};

// `count` is that of the tiles, or with batches that of the rows.
extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_gemv(PARAMS) {
    if constexpr (!TILES_ARE_READY) wait_for_earlier_kernels();
    let_next_kernel_start();
    // The tiles of a lone matrix take turns, so that its weights come from memory only once.
    const int turns = BATCHES == 1 ? ceil_div(count, TILE_ROWS) : 1;
    const int number = BATCHES == 1 ? blockIdx.x % turns : blockIdx.x / COLUMN_TILES;
    const int first_column = blockIdx.x / turns % COLUMN_TILES * TILE_COLUMNS;
    ExpertTile tile;
    if constexpr (BATCHES > 0) {
        const int first = number / BATCHES * TILE_ROWS;
        tile = {number % BATCHES, first, min(TILE_ROWS, count - first)};
    } else {
        tile = load_tile(tiles + number);
    }
    if (tile.rows == 0) return leave_early();
    const auto row_of = [&](int within) -> i64 {
        const int at = tile.first + within;
        return BATCHES > 0 ? at : __ldcg(reinterpret_cast<const int*>(tiles + count) + at);
    };

    Weights weights(Matrix(weight, tile.expert), first_column);
    weights.load(0);
    const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const i64 own_row = row_of(min(quad, tile.rows - 1));
    x += own_row / SLOTS_PER_ROW * X_PITCH + (BATCHES > 0 ? tile.expert * DEPTH : 0);
    __shared__ int out_rows[TILE_ROWS];
    if (warp == 0 && member == 0) {
        out_rows[quad] = BATCHES > 0 ? own_row * BATCHES + tile.expert : own_row;
    }
    if constexpr (TILES_ARE_READY) wait_for_earlier_kernels();

    float sums[4] = {};
    UNROLL_BY(1) for (int round = 0; round < ROUNDS; round++) {
        if (round > 0) weights.load(round);
        Chunk rows[ROUND_CHUNKS][EXPANSION];
        UNROLL for (int at = 0; at < ROUND_CHUNKS * EXPANSION; at++) {
            const int depth =
                chunk_of(round, at / EXPANSION) * CHUNK_DEPTH + at % EXPANSION * CHUNK;
            rows[at / EXPANSION][at % EXPANSION] =
                quad < tile.rows && depth < DEPTH ? load_chunk(x + depth) : Chunk{};
        }
        UNROLL for (int index = 0; index < ROUND_CHUNKS; index++) {
            multiply_chunks(sums, weights.chunks[index], weights.scales[index],
                            [&](int at) { return rows[index][at]; });
        }
    }

    __shared__ float of_warp[WARPS][TILE_ROWS][WEIGHT_ROWS];
    UNROLL for (int index = 0; index < 4; index++) {
        of_warp[warp][2 * member + index % 2][quad + index / 2 * 8] = sums[index];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < tile.rows * TILE_COLUMNS; at += THREADS) {
        const int row = at / TILE_COLUMNS, within = at % TILE_COLUMNS;
        const int column = first_column + within;
        if (column >= COLUMNS) continue;
        float parts[PARTS][1];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float sum = 0.0f;
            UNROLL for (const auto& sums : of_warp) sum += sums[row][part * TILE_COLUMNS + within];
            parts[part][0] =
                sum * weights.matrix.row_scale(part * COLUMNS + column) +
                (bias ? widen(bias[(tile.expert * PARTS + part) * COLUMNS + column]) : 0);
        }
        finish(parts, out_rows[row], column, out, epilogue);
    }
}

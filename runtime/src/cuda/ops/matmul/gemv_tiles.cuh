// How `gemv.cu` streams 4-bit weights. Its tile is a strip of each part. In a step each warp takes
// two of their tiles: one of each part, or else two of the only one.

static_assert(PARTS <= 2);
constexpr int WARPS = THREADS / 32;
constexpr int TILE_ROWS = PARTS * STRIP_ROWS, TILE_COLUMNS = STRIP_ROWS;
// What a block's columns are a multiple of.
constexpr int GRAIN = STRIP_ROWS;
constexpr int STEP_TILES = WARPS * 2 / PARTS, STEPS = ceil_div(STRIP_TILES, STEP_TILES);
constexpr int STAGED_DEPTH = STRIP_TILES * TILE_DEPTH;

using Sums = float[2][4];
using Stage = Tile[2];

// Which of a strip's tiles the warp has.
DEVICE int tile_of(int step, int which) {
    return step * STEP_TILES + which / PARTS * WARPS + threadIdx.x / 32;
}

DEVICE bool is_present(int tile) { return STRIP_TILES % STEP_TILES == 0 || tile < STRIP_TILES; }

struct Stream {
    const int end;
    Matrix matrix;
    int column, step = 0;

    DEVICE Stream(Matrix matrix, int first, int end) : end(end), matrix(matrix), column(first) {}

    template <class Visit>
    DEVICE void take_step(Visit visit) {
        UNROLL for (int which = 0; which < 2; which++) {
            const int tile = tile_of(step, which);
            if (column >= end || !is_present(tile)) continue;
            visit(which, matrix.strip(u32(column) / STRIP_ROWS +
                                      which % PARTS * (COLUMNS / STRIP_ROWS))[tile]);
        }
        if (++step == STEPS) step = 0, column += TILE_COLUMNS;
    }

    DEVICE void copy_next(Stage& stage) {
        take_step([&](int which, const Tile& tile) { start_tile<true>(stage[which], tile); });
        end_copy_group();
    }

    // A lane takes half a line.
    DEVICE void prefetch_next() {
        take_step([](int, const Tile& tile) {
            if (threadIdx.x % 32 * 4 < TILE_CHUNKS) prefetch(&tile[threadIdx.x % 32 * 4]);
        });
    }
};

struct Fragments {
    TileFragments tiles[2];

    DEVICE Fragments(const Stage& stage) {
        UNROLL for (int which = 0; which < 2; which++) tiles[which].load(stage[which]);
    }

    // A lane without a token points at the last.
    DEVICE void multiply(Sums& sums, const T (&tokens)[TOKENS][STAGED_PITCH], int step) const {
        const int lane = threadIdx.x % 32;
        const T* const x = &tokens[min(lane % 8, TOKENS - 1)][lane / 8 * 8];
        UNROLL for (int first = 0; first < 2; first += PARTS) {
            const int tile = tile_of(step, first);
            if (!is_present(tile)) return;
            UNROLL for (int depth = 0; depth < TILE_STEPS; depth += 2) {
                Pair<T> inputs[4];
                load_fragments<false>(inputs, x + tile * TILE_DEPTH + depth * 16);
                UNROLL for (int at = 0; at < 2 * PARTS; at++) {
                    const int deeper = at / PARTS, part = at % PARTS;
                    Pair<T> weights[4];
                    tiles[first + part].expand(depth + deeper, weights);
                    mma(sums[PARTS == 1 ? deeper : part], weights, inputs[2 * deeper],
                        inputs[2 * deeper + 1]);
                }
            }
        }
    }
};

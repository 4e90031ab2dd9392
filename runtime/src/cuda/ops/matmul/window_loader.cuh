// What `loader.cuh` offers, for a convolution as an implicit GEMM. A row of the stage is one
// pixel's window, tap by tap, and is never stored whole. Upsampling only changes what a tap reads.
//
// Given: a Stage, THREADS, the window's SIZE, CHANNELS, X_PITCH, IS_ALIGNED if no chunk spans two
// taps, and the HEIGHT_FACTOR and WIDTH_FACTOR by which `x` is upsampled.

constexpr int TILE_COLUMNS = TILE_WIDTH, STEP_CHUNKS = 8, STEPS = ceil_div(ROW_CHUNKS, STEP_CHUNKS);
constexpr int ROWS_AT_ONCE = THREADS / 8, TURNS = TILE_ROWS / ROWS_AT_ONCE;
static_assert(PARTS == 1 && TILE_WIDTH % ROWS_AT_ONCE == 0);

DEVICE float row_scale_of(const Pixels&, int) { return 1.0f; }

struct Loader {
    Matrix matrix;
    Pixels x;
    int first_column;
    // In the grid, for each of the thread's rows of the tile.
    int pixel_rows[TURNS], pixel_columns[TURNS];

    // Rows past the tile's end repeat its last, and their sums are dropped.
    template <class RowOf>
    DEVICE Loader(const Pixels& x, Matrix matrix, int rows, int first_column, RowOf row_of)
        : matrix(matrix), x(x), first_column(first_column) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int pixel = row_of(min(turn * ROWS_AT_ONCE + int(threadIdx.x) / 8, rows - 1));
            pixel_rows[turn] = pixel / x.columns, pixel_columns[turn] = pixel % x.columns;
        }
    }

    // Every block reads the same weights, so they are in L2 already.
    DEVICE void prefetch_weights(int) const {}

    // An element of a pixel's window. Padding has none.
    DEVICE const T* source(int turn, int element) const {
        const int tap = element / CHANNELS;
        const u32 row = pixel_rows[turn] + tap / SIZE - SIZE / 2,
                  column = pixel_columns[turn] + tap % SIZE - SIZE / 2;
        if (tap >= SIZE * SIZE || row >= u32(x.rows) || column >= u32(x.columns)) return nullptr;
        const i64 pixel = row / HEIGHT_FACTOR * (x.columns / WIDTH_FACTOR) + column / WIDTH_FACTOR;
        return x.values + pixel * X_PITCH + element % CHANNELS;
    }

    DEVICE void start(Stage& stage, int step) const {
        const int chunk = threadIdx.x % 8, at = STEP_CHUNKS * step + chunk;
        const bool present = ROW_CHUNKS % STEP_CHUNKS == 0 || at < ROW_CHUNKS;
        UNROLL for (int first = 0; first < TILE_WIDTH; first += ROWS_AT_ONCE) {
            const int row = first + threadIdx.x / 8;
            start_copy(&stage.weights[row][Stage::swizzled(row, chunk)],
                       matrix.row(min(first_column + row, COLUMNS - 1)) + (present ? at : 0),
                       present);
        }
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int row = turn * ROWS_AT_ONCE + threadIdx.x / 8;
            Chunk* const to = &stage.x[row][Stage::swizzled(row, chunk)];
            if constexpr (IS_ALIGNED) {
                const T* const from = source(turn, at * PER_CHUNK<T>);
                start_copy(to, from ? from : x.values, from != nullptr);
            } else {
                float values[PER_CHUNK<T>];
                UNROLL for (int lane = 0; lane < PER_CHUNK<T>; lane++) {
                    const T* const from = source(turn, at * PER_CHUNK<T> + lane);
                    values[lane] = from ? widen(*from) : 0.0f;
                }
                store(reinterpret_cast<T*>(to), values);
            }
        }
    }

    DEVICE void finish(Stage&, int) const {}
};

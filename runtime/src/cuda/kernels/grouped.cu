// The experts' products for many tokens. A block multiplies a tile of one expert's slots by
// TILE_WIDTH of its weight rows, a cache line of the depth at a time, and gathers `x` as it goes.
//
// Given: a Stage, THREADS, STAGES, DEPTH, which is also the weight's pitch, X_PITCH, the
// SLOTS_PER_ROW of `x`, and the LANES of a row that a thread finishes at once.

constexpr int CHUNK = PER_CHUNK<T>;
constexpr int TILE_COLUMNS = TILE_WIDTH / PARTS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
constexpr int STEPS = ceil_div(DEPTH, 8 * CHUNK);
// Stages that are being filled while one is multiplied.
constexpr int AHEAD = STAGES - 1 - Stage::LINGERS;
// Weights come from memory, which takes longer than the stages can cover. L2 makes up the rest.
constexpr int PREFETCH_STEPS = 4;
constexpr int ROWS_AT_ONCE = THREADS / 8;

union Shared {
    Stage stages[STAGES];
    // The padding puts consecutive rows into different banks.
    float sums[TILE_ROWS][TILE_WIDTH + 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TILE_ROWS == THREADS / 2 && AHEAD > 0);

// A thread's chunks of each stage.
struct Loader {
    const T* x[TILE_ROWS / ROWS_AT_ONCE];
    const T* matrix;
    int rows, first_column;

    DEVICE const T* weight_row(int row) const {
        const int column = min(first_column + row % TILE_COLUMNS, COLUMNS - 1);
        return matrix + i64(row / TILE_COLUMNS * COLUMNS + column) * DEPTH;
    }

    DEVICE void prefetch_weights(int step) const {
        if (step < STEPS && threadIdx.x < TILE_WIDTH) {
            prefetch(weight_row(threadIdx.x) + step * 8 * CHUNK);
        }
    }

    DEVICE void start(Stage& stage, int step) const {
        const int chunk = threadIdx.x % 8, depth = (8 * step + chunk) * CHUNK;
        const bool present = DEPTH % (8 * CHUNK) == 0 || depth < DEPTH;
        if (step < STEPS) {
            UNROLL for (int turn = 0; turn < TILE_WIDTH / ROWS_AT_ONCE; turn++) {
                const int row = turn * ROWS_AT_ONCE + threadIdx.x / 8;
                start_copy(&stage.weights[row][Stage::swizzled(row, chunk)],
                           weight_row(row) + (present ? depth : 0), present);
            }
            // A row that no slot has keeps what it held, and its sums are dropped.
            UNROLL for (int turn = 0; turn < TILE_ROWS / ROWS_AT_ONCE; turn++) {
                const int row = turn * ROWS_AT_ONCE + threadIdx.x / 8;
                if (row >= rows) continue;
                start_copy(&stage.x[row][Stage::swizzled(row, chunk)],
                           x[turn] + (present ? depth : 0), present);
            }
        }
        end_copy_group();
        prefetch_weights(step + PREFETCH_STEPS);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped(const T* x, const T* weight, const T* bias, Out* out, const ExpertTile* tiles,
            int tile_count, const __grid_constant__ Operands<Epilogue> epilogue) {
    extern __shared__ Shared aligned_shared[];
    Shared& shared = aligned_shared[0];
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const ExpertTile tile = load_tile(tiles + blockIdx.x / COLUMN_TILES);
    if (tile.rows == 0) return;
    const int* const slots = reinterpret_cast<const int*>(tiles + tile_count) + tile.first;

    Loader loader;
    loader.matrix = weight + i64(tile.expert) * PARTS * COLUMNS * DEPTH;
    loader.rows = tile.rows;
    loader.first_column = blockIdx.x % COLUMN_TILES * TILE_COLUMNS;
    UNROLL for (int step = 0; step < PREFETCH_STEPS; step++) loader.prefetch_weights(step);
    UNROLL for (int turn = 0; turn < TILE_ROWS / ROWS_AT_ONCE; turn++) {
        const int row = min(turn * ROWS_AT_ONCE + int(threadIdx.x) / 8, tile.rows - 1);
        loader.x[turn] = x + i64(slots[row] / SLOTS_PER_ROW) * X_PITCH;
    }
    UNROLL for (int step = 0; step < AHEAD; step++) loader.start(shared.stages[step], step);

    float sums[TILE_WIDTH / 8][4] = {};
    UNROLL_BY(1) for (int step = 0; step < STEPS; step++) {
        wait_for_copies<AHEAD - 1>();
        Stage::publish();
        __syncthreads();
        shared.stages[step % STAGES].multiply(sums, tile.rows, [&] {
            loader.start(shared.stages[(step + AHEAD) % STAGES], step + AHEAD);
        });
    }
    Stage::settle(sums);
    __syncthreads();

    const int upper = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    UNROLL for (int fragment = 0; fragment < TILE_WIDTH / 8; fragment++) {
        UNROLL for (int side = 0; side < 2; side++) {
            float* const to = &shared.sums[upper + 8 * side][8 * fragment + threadIdx.x % 4 * 2];
            *reinterpret_cast<float2*>(to) = {sums[fragment][2 * side],
                                              sums[fragment][2 * side + 1]};
        }
    }
    __syncthreads();
    UNROLL_BY(4)
    for (int at = threadIdx.x * LANES; at < tile.rows * TILE_COLUMNS; at += THREADS * LANES) {
        const int row = at / TILE_COLUMNS, within = at % TILE_COLUMNS;
        const int column = loader.first_column + within;
        if (column >= COLUMNS) continue;
        float parts[PARTS][LANES];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float biases[LANES] = {};
            if (bias) load(bias + (tile.expert * PARTS + part) * COLUMNS + column, biases);
            load(&shared.sums[row][part * TILE_COLUMNS + within], parts[part]);
            UNROLL for (int lane = 0; lane < LANES; lane++) parts[part][lane] += biases[lane];
        }
        finish(parts, slots[row], column, out, epilogue);
    }
}

// Matmuls of many tokens with experts or with packed weights, and convolutions. A block multiplies
// a tile of one expert's slots by TILE_WIDTH of its weight rows, a cache line of the depth at a
// time, and gathers `x` as it goes.
//
// Given: a Loader, STAGES, either BATCHES of 1 or, where that is 0, the SLOTS_PER_ROW of `x`, and
// the LANES of a row that a thread finishes at once.

constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);

// Stages that are being filled while one is multiplied.
constexpr int AHEAD = STAGES - 1 - Stage::LINGERS;
// Weights come from memory, which takes longer than the stages can cover. L2 makes up the rest.
constexpr int PREFETCH_LINES = 4;

union Shared {
    Stage stages[STAGES];
    // The padding puts consecutive rows into different banks.
    float sums[TILE_ROWS][TILE_WIDTH + 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TILE_ROWS == THREADS / 2 && AHEAD > 0);

// `count` is that of the tiles, or without experts that of the rows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) grouped_gemm(PARAMS) {
    extern __shared__ Shared aligned_shared[];
    Shared& shared = aligned_shared[0];
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const int number = blockIdx.x / COLUMN_TILES, first = number * TILE_ROWS;
    const ExpertTile tile = BATCHES > 0 ? ExpertTile{0, first, min(TILE_ROWS, count - first)}
                                        : load_tile(tiles + number);
    if (tile.rows == 0) return;
    const auto slot_of = [&](int row) {
        return BATCHES > 0 ? tile.first + row
                           : reinterpret_cast<const int*>(tiles + count)[tile.first + row];
    };

    const Loader loader(x, Matrix(weight, tile.expert), tile.rows,
                        blockIdx.x % COLUMN_TILES * TILE_COLUMNS,
                        [&](int row) { return slot_of(row) / SLOTS_PER_ROW; });
    const auto start = [&](int step) {
        if (step < STEPS) loader.start(shared.stages[step % STAGES], step);
        end_copy_group();
        if (step * STEP_CHUNKS % 8 == 0)
            loader.prefetch_weights(step * STEP_CHUNKS / 8 + PREFETCH_LINES);
    };
    UNROLL for (int line = 0; line < PREFETCH_LINES; line++) loader.prefetch_weights(line);
    UNROLL for (int step = 0; step < AHEAD; step++) start(step);

    float sums[TILE_WIDTH / 8][4] = {};
    UNROLL_BY(1) for (int step = 0; step < STEPS; step++) {
        wait_for_copies<AHEAD - 1>();
        loader.finish(shared.stages[step % STAGES], step);
        Stage::publish();
        __syncthreads();
        shared.stages[step % STAGES].multiply(sums, tile.rows, [&] { start(step + AHEAD); });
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
        const int slot = slot_of(row);
        const float x_scale = row_scale_of(x, slot / SLOTS_PER_ROW);
        float parts[PARTS][LANES];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float biases[LANES] = {};
            if (bias) load(bias + (tile.expert * PARTS + part) * COLUMNS + column, biases);
            load(&shared.sums[row][part * TILE_COLUMNS + within], parts[part]);
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const float scale =
                    x_scale * loader.matrix.row_scale(part * COLUMNS + column + lane);
                parts[part][lane] = parts[part][lane] * scale + biases[lane];
            }
        }
        finish(parts, slot, column, out, epilogue);
    }
}

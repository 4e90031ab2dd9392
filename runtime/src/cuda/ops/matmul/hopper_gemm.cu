// `out = x * weight^T + bias` and its epilogue, on Hopper, for a batch or for a prompt. A batch may
// have a matrix for each head, or the experts that its tokens chose.
//
// One thread feeds a ring of stages by TMA, and each warpgroup multiplies 64 rows of `x` by
// the tile's weights. A block goes on from tile to tile, so the ring fills during an epilogue. Its
// first weights are fetched before the earlier kernels have ended.
//
// Given: a 16-bit T, the format of both sides, their DEPTH in pairs of bytes, HAS_BIAS, WARPGROUPS,
// the TILE_ROWS of `x` and the TILE_WIDTH of weight rows in a tile, STAGES of LINES each, and
// whether it READS_ONCE each weight. The blocks of a cluster either MULTICAST the same weights,
// each fetching a part for all, or are SPLITS of the depth of one tile. With several matrices, the
// feeding warp gathers tokens that lie X_PITCH apart, early if the TILES_ARE_READY.

constexpr bool IS_FP8 = ELEMENT == E4M3;
constexpr int LINE = 8 * PER_CHUNK<T>;
constexpr int CLUSTER = MULTICAST * SPLITS;
constexpr int STEPS = ceil_div(DEPTH, SPLITS * LINES * LINE);
constexpr int TILE_COLUMNS = TILE_WIDTH / PARTS, COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
// The weights' map shuffles each run of rows, so that a thread's sums are 8 neighbouring columns.
constexpr int RUN = 32, LANES = 8;
// Scales may lie between two matrices, so then a box is one run, and the map counts in lines of
// memory.
constexpr bool GATHERS = BATCHES != 1;
constexpr int BOXES = GATHERS ? TILE_WIDTH / RUN : PARTS > MULTICAST ? PARTS : MULTICAST;
constexpr int BOX_ROWS = TILE_WIDTH / BOXES;
// With one warpgroup the time goes into reading the weights, so no stage is held longer than it
// must be.
constexpr bool STREAMS = WARPGROUPS == 1;
constexpr int LINGERS = STREAMS ? 0 : 1;

using Sums = float[TILE_WIDTH / 8][4];

// With fewer than 64 rows of `x`, a warpgroup also multiplies what lies behind them, and drops the
// sums.
struct Strip {
    alignas(1024) Line x[TILE_ROWS];
    Line weights[TILE_WIDTH];
};

union Shared {
    Strip stages[STAGES][LINES];
    float4 sums[TILE_WIDTH / 8][SPLITS > 1 ? WARPGROUPS * WARPGROUP_THREADS : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES &&
              TILE_ROWS + TILE_WIDTH >= WARPGROUP_ROWS * WARPGROUPS);

DEVICE void start_box_of_weights(Line* to, const TensorMap& map, int depth, int run,
                                 Barrier& barrier) {
    const u64 policy = cache_policy<READS_ONCE>();
    const u32 place = shared_address(to), signal = shared_address(&barrier);
    const u16 sharers = (1 << MULTICAST) - 1;
#define COPY(multicast, mask)                                                                   \
    asm volatile(                                                                               \
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
        ".L2::cache_hint [%0], [%1, {%2, 0, 0, 0, %3}], [%4], " mask "%6;" ::"r"(place),        \
        "l"(&map), "r"(depth), "r"(run), "r"(signal), "h"(sharers), "l"(policy)                 \
        : "memory")
    if constexpr (MULTICAST > 1) {
        COPY(".multicast::cluster", "%5, ");
    } else {
        COPY("", "");
    }
#undef COPY
}

DEVICE int line_of(int step, int line) {
    return (blockIdx.x % SPLITS * STEPS + step) * LINES + line;
}

DEVICE void start_weights(Strip (&stage)[LINES], const TensorMap& map, int matrix, int column_tile,
                          int step, Barrier& barrier) {
    UNROLL for (int index = 0; index < BOXES / MULTICAST * LINES; index++) {
        const int first = (index / LINES * MULTICAST + blockIdx.x % MULTICAST) * BOX_ROWS;
        const int above = first / TILE_COLUMNS * COLUMNS,
                  column = column_tile * TILE_COLUMNS + first % TILE_COLUMNS;
        const int run =
            GATHERS
                ? (matrix * MATRIX_BYTES + i64(above + min(column, COLUMNS - RUN)) * ROW_BYTES) /
                      sizeof(Line)
                : (above + column) / RUN;
        start_box_of_weights(stage[index % LINES].weights + first, map,
                             line_of(step, index % LINES) * LINE, run, barrier);
    }
}

// Only a warp that gathers has more lanes here than the one that `is_elected`.
DEVICE void feed(Shared& shared, Ring<STAGES>& ring, const Work& work, const TensorMap& x,
                 const void* tokens, const TensorMap& weight, bool is_elected) {
    Cursor<STAGES> at;
    int early_steps = min(STAGES, STEPS);
    work.each<TILE_ROWS, COLUMN_TILES, CLUSTER, MULTICAST>([&](const ExpertTile& tile,
                                                               int column_tile) {
        const Gather<TILE_ROWS, 32, DEPTH / 8, X_PITCH / 8> gather(tokens, work, tile);
        const auto start_x = [&](int stage, int step) {
            UNROLL for (int line = 0; line < LINES; line++) {
                Line* const to = shared.stages[stage][line].x;
                GATHERS
                ? gather.start(to, line_of(step, line))
                : start_box(to, x, line_of(step, line) * LINE, tile.first, ring.filled[stage]);
            }
            if constexpr (GATHERS) ring.filled[stage].arrive_after_copies();
        };
        UNROLL_BY(1) for (int step = 0; step < STEPS; step++, at.advance()) {
            ring.wait_until_free(at);
            if (is_elected) {
                ring.filled[at.stage].expect(LINES *
                                             (GATHERS ? sizeof(Strip::weights) : sizeof(Strip)));
                start_weights(shared.stages[at.stage], weight, tile.expert, column_tile, step,
                              ring.filled[at.stage]);
            }
            if (early_steps == 0) {
                start_x(at.stage, step);
            } else if (step + 1 == early_steps) {
                wait_for_earlier_kernels();
                for (int early = 0; early < early_steps; early++) start_x(early, early);
                early_steps = 0;
            }
        }
    });
    if constexpr (GATHERS) end_copy_group(), wait_for_copies<0>();
}

// Those of a thread's two rows, and of the tile's weights.
struct Scales {
    const float* of_x;
    Matrix weights;
    int rows, own_rows[2], first_column;

    DEVICE float x(int side, int block = 0) const {
        return of_x[i64(block) * rows + own_rows[side]];
    }

    DEVICE float of_run(int run, int block) const {
        const int column = min(first_column + run * RUN % TILE_COLUMNS, COLUMNS - 1);
        return reinterpret_cast<const float*>(
            weights.block_scales(run * RUN / TILE_COLUMNS * COLUMNS + column))[block];
    }
};

// FP8 tensor cores keep only 14 bits of a sum. So each stage, or each block that has scales, is
// multiplied by itself and then added in f32.
DEVICE void multiply_in_terms(Sums& sums, Shared& shared, Ring<STAGES>& ring, Cursor<STAGES>& at,
                              int warpgroup, const Scales& scales) {
    constexpr int TERM_WIDTH = INSTRUCTION_WIDTH, TERM_LINES = HAS_BLOCK_SCALES ? 1 : LINES,
                  RUNS = TILE_WIDTH / RUN;
    float terms[TERM_WIDTH / 8][4] = {};
    const auto block_of = [](int step, int line) {
        return min(line_of(step, line), ceil_div(DEPTH, LINE) - 1);
    };
    // Each step's lie in other cache lines, so they are fetched a step ahead.
    float coming[LINES][2];
    UNROLL for (int index = 0; index < 2 * LINES * HAS_BLOCK_SCALES; index++)
        coming[index / 2][index % 2] = scales.x(index % 2, block_of(0, index / 2));
    UNROLL_BY(1) for (int step = 0; step < STEPS; step++, at.advance()) {
        float x_scales[LINES][2], weight_scales[LINES][RUNS];
        UNROLL for (int line = 0; line < LINES * HAS_BLOCK_SCALES; line++) {
            UNROLL for (int side = 0; side < 2; side++) {
                x_scales[line][side] = coming[line][side];
                coming[line][side] = scales.x(side, block_of(step + 1, line));
            }
            UNROLL for (int run = 0; run < RUNS; run++) weight_scales[line][run] =
                scales.of_run(run, block_of(step, line));
        }
        ring.wait(at);
        if constexpr (GATHERS) publish_to_tensor_cores();
        UNROLL for (int first = 0; first < TILE_WIDTH; first += TERM_WIDTH) {
            UNROLL for (int line = 0; line < LINES; line += TERM_LINES) {
                pin(terms);
                begin_products();
                UNROLL for (int chunk = 0; chunk < 8 * TERM_LINES; chunk += 2) {
                    const Strip& strip = shared.stages[at.stage][line + chunk / 8];
                    start_wgmma(
                        terms, describe_lines(&strip.x[0] + warpgroup * WARPGROUP_ROWS) + chunk % 8,
                        describe_lines(strip.weights + first) + chunk % 8, chunk > 0);
                }
                end_product_group();
                wait_for_products<0>();
                pin(terms);
                if (first + TERM_WIDTH == TILE_WIDTH && line + TERM_LINES == LINES)
                    ring.emptied[at.stage].arrive<MULTICAST>();
                UNROLL for (int index = 0; index < TERM_WIDTH / 2; index++) {
                    const int fragment = first / 8 + index / 4;
                    const float scale = HAS_BLOCK_SCALES
                                            ? x_scales[line][index % 4 / 2] *
                                                  weight_scales[line][fragment * 8 / RUN]
                                            : 1.0f;
                    sums[fragment][index % 4] += terms[index / 4][index % 4] * scale;
                }
            }
        }
    }
}

template <class Sums>
DEVICE void multiply_whole(Sums& sums, Shared& shared, Ring<STAGES>& ring, Cursor<STAGES>& at,
                           int warpgroup) {
    int last = 0;
    UNROLL_BY(1) for (int step = 0; step < STEPS; step++, at.advance()) {
        ring.wait(at);
        if constexpr (GATHERS) publish_to_tensor_cores();
        pin(sums);
        begin_products();
        UNROLL for (int line = 0; line < LINES; line++) {
            const Strip& strip = shared.stages[at.stage][line];
            const u64 x = describe_lines(&strip.x[0] + warpgroup * WARPGROUP_ROWS);
            const u64 weights = describe_lines(strip.weights);
            // A descriptor counts in chunks, and two make the depth of an instruction.
            UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
                start_wgmma(sums, x + chunk, weights + chunk, step + line + chunk > 0);
            }
        }
        end_product_group();
        wait_for_products<LINGERS>();
        if (LINGERS == 0) last = at.stage;
        if (step >= LINGERS) ring.emptied[last].arrive<MULTICAST>();
        last = at.stage;
    }
    wait_for_products<0>();
    pin(sums);
    if (LINGERS) ring.emptied[last].arrive<MULTICAST>();
}

template <class Sums>
DEVICE void multiply(Sums& sums, Shared& shared, Ring<STAGES>& ring, Cursor<STAGES>& at,
                     int warpgroup, const Scales& scales) {
    if constexpr (IS_FP8) {
        multiply_in_terms(sums, shared, ring, at, warpgroup, scales);
    } else {
        multiply_whole(sums, shared, ring, at, warpgroup);
    }
}

DEVICE void share_sums(const Sums& sums, Shared& shared, bool has_rows) {
    meet_at<WARPGROUPS * WARPGROUP_THREADS>(1);
    UNROLL for (int fragment = 0; fragment < TILE_WIDTH / 8; fragment++) {
        const auto& own = sums[fragment];
        if (has_rows) shared.sums[fragment][threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    meet_cluster<true>();
}

DEVICE float4 whole_sums(const Sums& sums, const Shared& shared, int fragment) {
    if constexpr (SPLITS == 1) {
        return {sums[fragment][0], sums[fragment][1], sums[fragment][2], sums[fragment][3]};
    }
    float4 whole = {};
    UNROLL for (int split = 0; split < SPLITS; split++) {
        const float4 term = *place_in(split, &shared.sums[fragment][threadIdx.x]);
        whole = {whole.x + term.x, whole.y + term.y, whole.z + term.z, whole.w + term.w};
    }
    return whole;
}

// The thread's columns of one run, in its two rows.
struct Results {
    float parts[2][PARTS][LANES];

    DEVICE Results(const Sums& sums, const Shared& shared, int run, int column, const T* bias,
                   const Matrix& weights, const float (&x_scales)[2]) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            float biases[LANES], scales[LANES];
            if (HAS_BIAS) load(bias + part * COLUMNS + column, biases);
            if (HAS_ROW_SCALES) load(weights.row_scales() + part * COLUMNS + column, scales);
            UNROLL for (int lane = 0; lane < LANES; lane += 2) {
                const float4 four =
                    whole_sums(sums, shared, (part * TILE_COLUMNS + run * RUN) / 8 + lane / 2);
                parts[0][part][lane] = four.x, parts[0][part][lane + 1] = four.y;
                parts[1][part][lane] = four.z, parts[1][part][lane + 1] = four.w;
            }
            UNROLL for (int index = 0; index < 2 * LANES; index++) {
                if (HAS_ROW_SCALES)
                    parts[index / LANES][part][index % LANES] *=
                        x_scales[index / LANES] * scales[index % LANES];
                if (HAS_BIAS) parts[index / LANES][part][index % LANES] += biases[index % LANES];
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_gemm(PARAMS) {
    // The next matmul may read the same tiles as soon as it starts.
    if constexpr (!TILES_ARE_READY) wait_for_earlier_kernels();
    let_next_kernel_start();
    extern __shared__ Shared aligned_shared[];
    Shared& shared = aligned_shared[0];
    __shared__ Ring<STAGES> ring;
    if (threadIdx.x == WARPGROUPS * WARPGROUP_THREADS) weight.prefetch(), x.prefetch();
    ring.set_up(4 * WARPGROUPS * MULTICAST, GATHERS ? 1 + 32 : 1);
    MULTICAST > 1 ? meet_cluster<false>() : __syncthreads();
    const Work work = {tiles, count};

    const int warpgroup = own_warpgroup();
    if (warpgroup == WARPGROUPS) {
        if constexpr (!STREAMS) give_up_registers();
        if constexpr (GATHERS) {
            feed(shared, ring, work, x, tokens, weight, is_feeder<WARPGROUPS>());
        } else if (is_feeder<WARPGROUPS>()) {
            feed(shared, ring, work, x, tokens, weight, true);
        }
    } else {
        if constexpr (!STREAMS) take_registers();
        wait_for_earlier_kernels();
        Cursor<STAGES> at;
        work.each<TILE_ROWS, COLUMN_TILES, CLUSTER, MULTICAST>([&](const ExpertTile& tile,
                                                                   int column_tile) {
            Sums sums = {};
            const int upper = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4,
                      first_column = column_tile * TILE_COLUMNS;
            const int own_rows[] = {min(upper, tile.rows - 1), min(upper + 8, tile.rows - 1)};
            const int out_rows[] = {work.out_row(tile, own_rows[0]),
                                    work.out_row(tile, own_rows[1])};
            const Scales scales = {x_scales,
                                   Matrix(packed, tile.expert),
                                   x_rows,
                                   {work.x_row(tile, own_rows[0]), work.x_row(tile, own_rows[1])},
                                   first_column};
            const float of_rows[] = {HAS_ROW_SCALES ? scales.x(0) : 1.0f,
                                     HAS_ROW_SCALES ? scales.x(1) : 1.0f};
            multiply(sums, shared, ring, at, warpgroup, scales);
            if constexpr (SPLITS > 1) share_sums(sums, shared, upper < tile.rows);
            // Splits deal out the runs.
            UNROLL_BY(SPLITS > 1 ? 1 : TILE_COLUMNS)
            for (int run = blockIdx.x % SPLITS; run < TILE_COLUMNS / RUN; run += SPLITS) {
                const int column = first_column + run * RUN + threadIdx.x % 4 * LANES;
                if (upper >= tile.rows || column >= COLUMNS) break;
                const Results results(sums, shared, run, column,
                                      bias + tile.expert * PARTS * COLUMNS, scales.weights,
                                      of_rows);
                finish(results.parts[0], out_rows[0], column, out, epilogue);
                if (upper + 8 < tile.rows)
                    finish(results.parts[1], out_rows[1], column, out, epilogue);
            }
        });
        // Others may still be reading this block's sums, or arriving at its barriers.
        if constexpr (CLUSTER > 1) meet_cluster<false>();
    }
}

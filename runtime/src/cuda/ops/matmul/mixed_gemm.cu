// `out = x * weight^T + bias` and its epilogue for 4-bit weights: a lone matrix, or the experts
// that tokens chose.
//
// The weights are the MMA's first operand. Each warp expands its own strips in registers, as Marlin
// and Machete do, and the tokens come from shared memory. One more warpgroup feeds a ring of
// stages, which fills during an epilogue, and with the first weights before the earlier kernels
// have ended.
//
// Given: T, TOKENS in a tile, STRIPS for each warp, STAGES, X_PITCH, HAS_BIAS, the LANES that a
// thread finishes at once and the tokens of a PIECE of them, the RUN of them that is skipped if a
// tile has none of it, whether it USES_WGMMA and READS_ONCE each weight, and TILES_ARE_READY if
// they can be read early. The depth is dealt out to SLICES of the warps, and to the SPLITS of a
// cluster.

constexpr int FEEDERS = WARPGROUP_THREADS, MULTIPLIERS = THREADS - FEEDERS,
              WARPS = MULTIPLIERS / 32;
constexpr int STRIP_WARPS = WARPS / SLICES, TILE_STRIPS = STRIP_WARPS * STRIPS;
constexpr int TILE_WIDTH = TILE_STRIPS * STRIP_ROWS, TILE_COLUMNS = TILE_WIDTH / PARTS;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS),
              STEPS = ceil_div(STRIP_TILES, SPLITS* SLICES);
constexpr int LINE = 8 * PER_CHUNK<T>, TILE_LINES = TILE_DEPTH / LINE;
constexpr bool NEEDS_REGISTERS = USES_WGMMA && STRIPS * TOKENS > 128;
constexpr int FEEDER_REGISTERS = 56;

using P = Pair<T>;

struct alignas(1024) Stage {
    Line x[SLICES][TILE_LINES][TOKENS];
    Tile weights[SLICES][TILE_STRIPS];
};

// The padding puts neighbouring tokens into different banks.
using Piece = float[SLICES][PIECE][TILE_WIDTH + 4];

// A split has only one tile, so its sums can take the place of the stages.
struct Shared {
    Stage stages[STAGES];

    DEVICE Piece& sums() { return *reinterpret_cast<Piece*>(stages + (SPLITS > 1 ? 0 : STAGES)); }
};
static_assert(sizeof(Piece) + (SPLITS > 1 ? 0 : sizeof(Shared)) <= SHARED_BYTES &&
              sizeof(Shared) <= SHARED_BYTES);
static_assert(SPLITS == 1 || PIECE == TOKENS);

// Where one of a tile's strips lies in the matrix. Those past the end repeat the last.
DEVICE int strip_of(int column_tile, int strip) {
    constexpr int PART_STRIPS = TILE_STRIPS / PARTS, ALL = ceil_div(COLUMNS, STRIP_ROWS);
    return strip / PART_STRIPS * ALL +
           min(column_tile * PART_STRIPS + strip % PART_STRIPS, ALL - 1);
}

// Beside wgmma, TMA brings the weights, and the tokens of a lone matrix, which lie together.
constexpr bool GATHERS = !USES_WGMMA || BATCHES != 1;
constexpr int FEEDING_WARPS = FEEDERS / 32;
constexpr int FILLERS = (USES_WGMMA ? FEEDING_WARPS : 0) + (GATHERS ? FEEDERS : 1);

DEVICE void feed(Shared& shared, Ring<STAGES>& ring, const Work& work, const T* x,
                 const TensorMap& x_map, const u8* weight) {
    const int warp = own_warp() % FEEDING_WARPS, first_tile = blockIdx.x % SPLITS * STEPS * SLICES;
    Cursor<STAGES> at;
    int early_steps = min(STAGES, STEPS);
    work.each<TOKENS, COLUMN_TILES, SPLITS>([&](const ExpertTile& tile, int column_tile) {
        const Matrix matrix(weight, tile.expert);
        const Gather<TOKENS, FEEDERS, DEPTH / PER_CHUNK<T>, X_PITCH / PER_CHUNK<T>> gather(x, work,
                                                                                           tile);
        const auto start_x = [&](int stage, int step) {
            const auto each_line = [&](auto start) {
                UNROLL for (int line = 0; line < SLICES * TILE_LINES; line++) {
                    start(shared.stages[stage].x[line / TILE_LINES][line % TILE_LINES],
                          (first_tile + step * SLICES) * TILE_LINES + line);
                }
            };
            Barrier& filled = ring.filled[stage];
            if constexpr (GATHERS) {
                each_line([&](Line* to, int line) { gather.start(to, line); });
                filled.arrive_after_copies();
            } else if (warp == stage % FEEDING_WARPS && is_elected()) {
                filled.expect(sizeof(Stage::x));
                each_line([&](Line* to, int line) {
                    start_box(to, x_map, line * LINE, tile.first, filled);
                });
            }
        };
        UNROLL_BY(1) for (int step = 0; step < STEPS; step++, at.advance()) {
            ring.wait_until_free(at);
            if (!USES_WGMMA || is_elected()) {
                if constexpr (USES_WGMMA)
                    ring.filled[at.stage].expect(sizeof(Stage::weights) / FEEDING_WARPS);
                UNROLL for (int first = 0; first < SLICES * TILE_STRIPS; first += FEEDING_WARPS) {
                    const int slice = (first + warp) / TILE_STRIPS,
                              strip = (first + warp) % TILE_STRIPS;
                    // A tile past the end meets zeros, so any will do.
                    const int depth = min(first_tile + step * SLICES + slice, STRIP_TILES - 1);
                    Tile& to = shared.stages[at.stage].weights[slice][strip];
                    const Tile& from = matrix.strip(strip_of(column_tile, strip))[depth];
                    if constexpr (USES_WGMMA) {
                        start_run<READS_ONCE>(to, from, sizeof(Tile), ring.filled[at.stage]);
                    } else {
                        // `warp` is uniform, which rules out `start_streaming_copy`.
                        start_tile<false>(to, from);
                    }
                }
            }
            if (early_steps == 0) {
                start_x(at.stage, step);
            } else if (step + 1 == early_steps) {
                wait_for_earlier_kernels();
                UNROLL_BY(1)
                for (int early = 0; early < early_steps; early++) start_x(early, early);
                early_steps = 0;
            }
        }
    });
    end_copy_group();
    wait_for_copies<0>();
}

// A warp's part of a tile.
struct Multiplier {
    const int warp = own_warp(), lane = threadIdx.x % 32;
    const int slice = warp / STRIP_WARPS;
    float sums[STRIPS][TOKENS / 8][4] = {};
    float scales[STRIPS][2], biases[STRIPS][2] = {};

    DEVICE int own_strip(int strip) const { return strip * STRIP_WARPS + warp % STRIP_WARPS; }

    DEVICE Multiplier(const u8* weight, const T* bias, int expert, int column_tile) {
        UNROLL for (int at = 0; at < 2 * STRIPS; at++) {
            const int row =
                min(strip_of(column_tile, own_strip(at / 2)) * STRIP_ROWS + at % 2 * 8 + lane / 4,
                    PARTS * COLUMNS - 1);
            scales[at / 2][at % 2] = Matrix(weight, expert).row_scale(row);
            if (HAS_BIAS && slice == 0 && blockIdx.x % SPLITS == 0)
                biases[at / 2][at % 2] = widen(bias[expert * PARTS * COLUMNS + row]);
        }
    }

    DEVICE void load(const Stage& stage, TileFragments (&tiles)[STRIPS]) const {
        UNROLL for (int strip = 0; strip < STRIPS; strip++) tiles[strip].load(
            stage.weights[slice][own_strip(strip)]);
    }

#if USES_WGMMA
    // Half of a tile is expanded while the tensor cores have the half before it.
    DEVICE void multiply(const Shared& shared, Ring<STAGES>& ring, Cursor<STAGES>& at, int rows) {
        P weights[2][4 * STRIPS][4] = {};
        UNROLL for (int strip = 0; strip < STRIPS; strip++) pin(sums[strip]);
        int last = 0;
        UNROLL_BY(1) for (int step = 0; step < STEPS; step++, at.advance()) {
            ring.wait(at);
            if constexpr (GATHERS) publish_to_tensor_cores();
            const Stage& stage = shared.stages[at.stage];
            TileFragments tiles[STRIPS];
            load(stage, tiles);
            UNROLL for (int half = 0; half < 2; half++) {
                wait_for_products<1>();
                pin(weights[half]);
                if (half == 1 && step > 0) ring.emptied[last].arrive();
                UNROLL for (int index = 0; index < 4 * STRIPS; index++) {
                    tiles[index % STRIPS].expand(4 * half + index / STRIPS, weights[half][index]);
                }
                pin(weights[half]);
                UNROLL for (int first = 0; first < TOKENS; first += RUN) {
                    if (first > 0 && first >= rows) break;
                    begin_products();
                    // A descriptor counts in chunks, and two make the depth of an instruction.
                    const u64 tokens = describe_lines(stage.x[slice][half]) + 8 * first;
                    UNROLL for (int index = 0; index < 4 * STRIPS; index++) {
                        auto& run = reinterpret_cast<float (&)[RUN / 8][4]>(
                            sums[index % STRIPS][first / 8]);
                        start_wgmma<false>(run, weights[half][index], tokens + index / STRIPS * 2,
                                           true);
                    }
                }
                end_product_group();
            }
            last = at.stage;
        }
        wait_for_products<0>();
        UNROLL for (int strip = 0; strip < STRIPS; strip++) pin(sums[strip]);
        ring.emptied[last].arrive();
    }
#else
    DEVICE void multiply(const Shared& shared, Ring<STAGES>& ring, Cursor<STAGES>& at, int rows) {
        UNROLL_BY(1) for (int step = 0; step < STEPS; step++) {
            ring.wait(at);
            const Stage& stage = shared.stages[at.stage];
            TileFragments tiles[STRIPS];
            load(stage, tiles);
            UNROLL for (int depth = 0; depth < TILE_STEPS; depth += 2) {
                P weights[2 * STRIPS][4];
                UNROLL for (int index = 0; index < 2 * STRIPS; index++) tiles[index % STRIPS]
                    .expand(depth + index / STRIPS, weights[index]);
                const int chunk = (16 * depth % LINE + lane / 8 * 8) / PER_CHUNK<T>;
                UNROLL for (int tokens = 0; tokens < TOKENS / 8; tokens++) {
                    if (tokens > 0 && 8 * tokens % RUN == 0 && 8 * tokens >= rows) break;
                    const Line& line = stage.x[slice][16 * depth / LINE][8 * tokens + lane % 8];
                    P inputs[4];
                    load_fragments<false>(inputs,
                                          reinterpret_cast<const T*>(
                                              &line[sizeof(T) == 2 ? chunk ^ lane % 8 : chunk]));
                    UNROLL for (int index = 0; index < 2 * STRIPS; index++) {
                        mma(sums[index % STRIPS][tokens], weights[index],
                            inputs[index / STRIPS * 2], inputs[index / STRIPS * 2 + 1]);
                    }
                }
            }
            __syncwarp();
            ring.release(at);
        }
    }
#endif

    // Turns the sums of the tokens from `first` on around, so that each token's lie in a row.
    DEVICE void share(Piece& piece, int first) const {
        UNROLL for (int tokens = 0; tokens < TOKENS / 8; tokens++) {
            if (8 * tokens / PIECE * PIECE != first) continue;
            UNROLL for (int at = 0; at < 4 * STRIPS; at++) {
                const int strip = at / 4, side = at % 4 / 2,
                          token = 8 * tokens % PIECE + lane % 4 * 2 + at % 2;
                piece[slice][token][own_strip(strip) * STRIP_ROWS + 8 * side + lane / 4] =
                    sums[strip][tokens][at % 4] * scales[strip][side] + biases[strip][side];
            }
        }
    }
};

DEVICE void add_terms(const Piece& piece, int token, int column, float (&sums)[LANES]) {
    fill(0.0f, sums);
    UNROLL for (int term = 0; term < SPLITS * SLICES; term++) {
        const float* from = &piece[term % SLICES][token][column];
        if constexpr (SPLITS > 1) from = place_in(term / SLICES, from);
        float terms[LANES];
        load(from, terms);
        UNROLL for (int lane = 0; lane < LANES; lane++) sums[lane] += terms[lane];
    }
}

// The splits deal out the elements.
DEVICE void finish_piece(const Piece& piece, const Work& work, const ExpertTile& tile, int first,
                         int column_tile, Out* out, const Operands<Epilogue>& epilogue) {
    const int elements = min(PIECE, tile.rows - first) * TILE_COLUMNS;
    UNROLL_BY(2)
    for (int at =
             ((threadIdx.x / 32 * SPLITS + blockIdx.x % SPLITS) * 32 + threadIdx.x % 32) * LANES;
         at < elements; at += SPLITS * MULTIPLIERS * LANES) {
        const int token = u32(at) / TILE_COLUMNS, within = u32(at) % TILE_COLUMNS;
        const int column = column_tile * TILE_COLUMNS + within;
        if (column >= COLUMNS) continue;
        const int row = work.out_row(tile, first + token);
        float parts[PARTS][LANES];
        UNROLL for (int part = 0; part < PARTS; part++)
            add_terms(piece, token, part * TILE_COLUMNS + within, parts[part]);
        finish(parts, row, column, out, epilogue);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mixed_gemm(PARAMS) {
    // The next matmul may read the same tiles as soon as it starts.
    if constexpr (!TILES_ARE_READY) wait_for_earlier_kernels();
    let_next_kernel_start();
    extern __shared__ Shared aligned_shared[];
    Shared& shared = aligned_shared[0];
    __shared__ Ring<STAGES> ring;
    ring.set_up(WARPS, FILLERS);
    if constexpr (!GATHERS) {
        if (threadIdx.x == MULTIPLIERS) x_map.prefetch();
    }
    __syncthreads();
    const Work work = {tiles, count};

    if (own_warpgroup() == MULTIPLIERS / WARPGROUP_THREADS) {
        if constexpr (NEEDS_REGISTERS) give_up_registers<FEEDER_REGISTERS>();
        feed(shared, ring, work, x, x_map, weight);
    } else {
        if constexpr (NEEDS_REGISTERS) take_registers<FEEDER_REGISTERS>();
        Cursor<STAGES> at;
        work.each<TOKENS, COLUMN_TILES, SPLITS>([&](const ExpertTile& tile, int column_tile) {
            Multiplier multiplier(weight, bias, tile.expert, column_tile);
            wait_for_earlier_kernels();
            multiplier.multiply(shared, ring, at, __shfl_sync(ALL_LANES, tile.rows, 0));
            UNROLL_BY(1) for (int first = 0; first < tile.rows; first += PIECE) {
                meet_at<MULTIPLIERS>(3);
                multiplier.share(shared.sums(), first);
                if constexpr (SPLITS > 1) {
                    meet_cluster<true>();
                } else {
                    meet_at<MULTIPLIERS>(3);
                }
                finish_piece(shared.sums(), work, tile, first, column_tile, out, epilogue);
            }
        });
        wait_for_earlier_kernels();
        // Others may still be reading this block's sums.
        if constexpr (SPLITS > 1) meet_cluster<false>();
    }
}

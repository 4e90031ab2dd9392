// `out = x * weight^T + bias` for a few tokens, where the time goes into reading the weights.
//
// A block takes tiles of weight rows, and its warps split the depth. Each warp keeps a ring of
// copies under way, and fills it before the earlier kernels have ended: so memory stays busy while
// they finish, and while the prologue runs.
//
// The warps meet only after a round of tiles, to add up their sums.
//
// Given: a Stream and its Fragments, T, BLOCKS, THREADS, STAGES of the ring, STEPS_IN_L2 after
// those, ROUND_TILES, TOKENS, DEPTH, X_PITCH, X_LANES, STAGED_PITCH, and a Prologue whose output
// FEED is `x`. With experts, there are SLOTS of one token each, SLOTS_PER_ROW of `x`, and
// PICKS_ARE_READY if they can be read early. One that IS_INDEPENDENT of the kernels that may still
// run does not wait for them.

struct Shared {
    Stage rings[WARPS][STAGES];
    alignas(16) T x[TOKENS][STAGED_PITCH];
    float sums[ROUND_TILES][WARPS][TOKENS][TILE_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && STAGED_PITCH >= STAGED_DEPTH);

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
        constexpr int GRAINS = ceil_div(COLUMNS, GRAIN);
        first = (block * (GRAINS / blocks) + min(block, GRAINS % blocks)) * GRAIN;
        end = min(COLUMNS, first + (GRAINS / blocks + (block < GRAINS % blocks)) * GRAIN);
    }
};
static_assert(SLOTS <= 32 && SLOTS <= BLOCKS);

// Waits for the earlier kernels, and puts `x` into shared memory. With a prologue, every block
// computes all of `x`, and the first also writes the region's outputs.
template <class Region>
DEVICE void stage_x(Shared& shared, const T* x, const Operands<Region>& operands) {
    UNROLL for (int token = 0; token < TOKENS; token++) {
        for (int depth = DEPTH + threadIdx.x; depth < STAGED_DEPTH; depth += THREADS) {
            shared.x[token][depth] = T{};
        }
    }
    if constexpr (SAME<Region, NoRegion>) {
        if constexpr (!IS_INDEPENDENT) wait_for_earlier_kernels();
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
            if (token == 0 && !IS_INDEPENDENT) wait_for_earlier_kernels();
            row.fetch(ACTIVATION);
            Region::body(row);
        }
    }
    __syncthreads();
}

// A thread's element of a round's results. It fetches all that it needs while the round is
// multiplied.
struct Result {
    int within = threadIdx.x % TILE_COLUMNS, token = threadIdx.x / TILE_COLUMNS % TOKENS;
    int tile = threadIdx.x / TILE_COLUMNS / TOKENS;
    bool exists;
    float scales[PARTS], biases[PARTS];
    Finisher<Epilogue, 1> finisher;

    DEVICE Result(const Share& share, int first, Matrix matrix, const T* bias,
                  const Operands<Epilogue>& operands) {
        const int column = first + tile * TILE_COLUMNS + within;
        exists = tile < ROUND_TILES && column < share.end;
        finisher.index = share.slot + token, finisher.column = exists ? column : 0;
        UNROLL for (int part = 0; part < PARTS; part++) {
            const int row = part * COLUMNS + finisher.column;
            scales[part] = matrix.row_scale(row);
            biases[part] = HAS_BIAS ? widen(bias[share.expert * PARTS * COLUMNS + row]) : 0.0f;
        }
        finisher.fetch(WEIGHT, operands);
    }

    // Adds up the warps' sums, and writes the result or the epilogue's.
    DEVICE void write(const Shared& shared, Out* out, const Operands<Epilogue>& operands) const {
        if (!exists) return;
        float parts[PARTS][1];
        UNROLL for (int part = 0; part < PARTS; part++) {
            float sum = 0.0f;
            UNROLL for (const auto& of_warp : shared.sums[tile]) {
                sum += of_warp[token][part * TILE_COLUMNS + within];
            }
            parts[part][0] = sum * scales[part] + biases[part];
        }
        finisher.finish(parts, out, operands);
    }
};

// The two sums are those of two strips, or terms of one.
DEVICE void share_sums(const Sums& sums, float (&of_warp)[TOKENS][TILE_ROWS]) {
    UNROLL for (int at = 0; at < TILE_ROWS / 4; at++) {
        const int strip = at / 4, index = at % 4;
        const int token = threadIdx.x % 4 * 2 + index % 2,
                  row = 16 * strip + threadIdx.x % 32 / 4 + index / 2 * 8;
        if (token < TOKENS)
            of_warp[token][row] =
                TILE_ROWS == 16 ? sums[0][index] + sums[1][index] : sums[strip][index];
    }
}

// These bounds allow 80 registers, which leaves attention the 176 that it needs to start beside it.
extern "C" __global__ void __launch_bounds__(THREADS * 3 / 2, 2) gemv(PARAMS) {
    if constexpr (SLOTS > 0 && !PICKS_ARE_READY) wait_for_earlier_kernels();
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const int warp = threadIdx.x / 32;
    auto& ring = shared.rings[warp];

    const Share share(picks);
    const Matrix matrix(weight, share.expert);
    Stream stream(matrix, share.first, share.end);
    UNROLL for (int stage = 0; stage < STAGES; stage++) stream.copy_next(ring[stage]);
    Stream ahead = stream;
    UNROLL for (int step = 0; step < STEPS_IN_L2; step++) ahead.prefetch_next();
    int column = share.first, stage = 0;
    Result result(share, column, matrix, bias, epilogue);
    stage_x(shared, x + share.slot / SLOTS_PER_ROW * X_PITCH, prologue);

    while (true) {
        result.finisher.fetch(ACTIVATION, epilogue);
        UNROLL_BY(1)
        for (int tile = 0; tile < ROUND_TILES && column < share.end;
             tile++, column += TILE_COLUMNS) {
            Sums sums = {};
            UNROLL_BY(1) for (int step = 0; step < STEPS; step++) {
                wait_for_copies<STAGES - 1>();
                __syncwarp();
                const Fragments fragments(ring[stage]);
                __syncwarp();
                stream.copy_next(ring[stage]);
                fragments.multiply(sums, shared.x, step);
                stage = stage + 1 == STAGES ? 0 : stage + 1;
            }
            share_sums(sums, shared.sums[tile][warp]);
        }
        __syncthreads();
        result.write(shared, out, epilogue);
        if (column >= share.end) break;
        result = Result(share, column, matrix, bias, epilogue);
        __syncthreads();
    }
    if constexpr (IS_INDEPENDENT) leave_early();
}

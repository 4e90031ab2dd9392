// Gives each token the experts whose gates are largest in magnitude, a warp a token. The last block
// to finish then sorts the slots by expert and cuts them into tiles. Their order within an expert
// varies from run to run, which no result depends on.
//
// Given: the region that gives the Gates, their type T, THREADS, PICKS, the HELD experts from
// FIRST_HELD on, TILE_ROWS, and whether any matmul NEEDS_TILES.

constexpr int WARPS = THREADS / 32, TURNS = ceil_div(Gates::WIDTH, 32);

DEVICE int expert_of(int turn) { return 32 * turn + threadIdx.x % 32; }

// A lane's gates, rounded as if they had been stored.
struct OwnGates {
    mutable float values[TURNS] = {};

    DEVICE void operator()(int, i64, int column, const float (&value)[1]) const {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            if (column == expert_of(turn)) values[turn] = widen(narrow<T>(value[0]));
        }
    }
};

// A router has usually made all but its picks zero, and then nothing needs ranking.
DEVICE void keep_largest(float (&gates)[TURNS]) {
    int count = 0;
    UNROLL for (const float gate : gates) count += gate != 0;
    if (__reduce_add_sync(ALL_LANES, count) <= PICKS) return;
    u64 keys[TURNS], least = ~0ull;
    UNROLL for (int turn = 0; turn < TURNS; turn++) keys[turn] =
        rank_key(fabsf(gates[turn]), expert_of(turn));
    UNROLL_BY(1)
    for (int pick = 0; pick < PICKS; pick++)
        least = across_lanes(largest_below(least, keys), Largest());
    UNROLL for (int turn = 0; turn < TURNS; turn++) gates[turn] =
        keys[turn] >= least ? gates[turn] : 0.0f;
}

// A token's slots are in the order of their experts.
DEVICE void write_picks(const float (&gates)[TURNS], bool is_live, float* weights, int* experts) {
    const int lane = threadIdx.x % 32;
    int taken = 0;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int held = expert_of(turn) - FIRST_HELD;
        const bool is_here = is_live && held >= 0 && held < HELD && gates[turn] != 0;
        const u32 lanes = __ballot_sync(ALL_LANES, is_here);
        const int pick = taken + __popc(lanes & (1u << lane) - 1);
        if (is_here) weights[pick] = gates[turn], experts[pick] = held;
        taken += __popc(lanes);
    }
    for (int pick = taken + lane; pick < PICKS; pick += 32)
        weights[pick] = 0.0f, experts[pick] = ELSEWHERE;
}

// Adds to `total` the values of all threads, and returns what it would be with the lower ones
// alone.
DEVICE u64 take_run(u64 value, u64& total) {
    __shared__ u64 of_warp[WARPS];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u64 in_warp = through_lane(value);
    __syncthreads();
    if (lane == 31) of_warp[warp] = in_warp;
    __syncthreads();
    u64 first = total + in_warp - value;
    UNROLL for (int other = 0; other < WARPS; other++) {
        first += other < warp ? of_warp[other] : 0;
        total += of_warp[other];
    }
    return first;
}

// Writes the tiles, and turns each expert's count into the place of its first slot.
DEVICE void cut_tiles(int (&counts)[HELD], ExpertTile* tiles, int most_tiles) {
    // Tiles are counted in the upper half, and slots in the lower.
    u64 total = 0;
    for (int expert = threadIdx.x; expert < round_up(HELD, THREADS); expert += THREADS) {
        const int count = expert < HELD ? counts[expert] : 0;
        const u64 firsts = take_run(u64(ceil_div(count, TILE_ROWS)) << 32 | count, total);
        for (int row = 0, tile = firsts >> 32; row < count; row += TILE_ROWS) {
            tiles[tile++] = {expert, int(firsts) + row, min(TILE_ROWS, count - row)};
        }
        if (expert < HELD) counts[expert] = firsts;
    }
    for (int tile = (total >> 32) + threadIdx.x; tile < most_tiles; tile += THREADS)
        tiles[tile] = {};
}

template <class Visit>
DEVICE void each_slot(const int* experts, int slots, Visit visit) {
    constexpr int AT_ONCE = 4;
    for (int first = threadIdx.x; first < slots; first += AT_ONCE * THREADS) {
        int own[AT_ONCE];
        UNROLL for (int at = 0; at < AT_ONCE; at++) own[at] =
            first + at * THREADS < slots ? experts[first + at * THREADS] : ELSEWHERE;
        UNROLL for (int at = 0; at < AT_ONCE; at++) {
            if (own[at] != ELSEWHERE) visit(first + at * THREADS, own[at]);
        }
    }
}

// Each group of ranks has `group_tokens` rows, of which `live` lists how many hold a token.
extern "C" __global__ void __launch_bounds__(THREADS) dispatch(PARAMS) {
    const int token = blockIdx.x * WARPS + own_warp();
    const bool is_live = token < tokens && token % group_tokens < live[token / group_tokens];
    __shared__ int counts[HELD];
    for (int expert = threadIdx.x; expert < HELD; expert += THREADS) counts[expert] = 0;
    Row<Gates, 32, OwnGates> row(gates, min(token, tokens - 1), threadIdx.x % 32, {});
    row.fetch(WEIGHT);
    wait_for_earlier_kernels();
    // Any earlier, and the experts' blocks would only keep the other stream's out.
    let_next_kernel_start();

    if (token < tokens) {
        row.fetch(ACTIVATION);
        Gates::body(row);
        keep_largest(row.write.values);
        write_picks(row.write.values, is_live, weights + token * PICKS, experts + token * PICKS);
    }
    if (!NEEDS_TILES || (gridDim.x > 1 && !arrives_last(counter, gridDim.x))) return;
    __syncthreads();

    each_slot(experts, tokens * PICKS, [&](int, int expert) { atomicAdd(&counts[expert], 1); });
    __syncthreads();
    cut_tiles(counts, tiles, most_tiles);
    __syncthreads();
    int* const sorted = reinterpret_cast<int*>(tiles + most_tiles);
    each_slot(experts, tokens * PICKS,
              [&](int slot, int expert) { sorted[atomicAdd(&counts[expert], 1)] = slot; });
}

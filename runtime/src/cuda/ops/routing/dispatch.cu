// Gives each token the experts whose gates are largest in magnitude, a warp a token. The last block
// to finish then sorts the slots by expert and cuts them into tiles. Their order within an expert
// varies from run to run, which no result depends on.
//
// Given: T, THREADS, GATE_PITCH, EXPERTS, PICKS, the HELD experts from FIRST_HELD on, TILE_ROWS,
// and whether any matmul NEEDS_TILES.

DEVICE void pick(const T* gates, bool is_live, float* weights, int* experts) {
    const int lane = threadIdx.x % 32;
    u64 keys[ceil_div(EXPERTS, 32)], key = ~0ull;
    UNROLL for (int turn = 0; turn < ceil_div(EXPERTS, 32); turn++) {
        const int expert = 32 * turn + lane;
        keys[turn] = expert < EXPERTS ? rank_key(fabsf(widen(gates[expert])), expert) : 0;
    }
    UNROLL_BY(1) for (int pick = 0; pick < PICKS; pick++) {
        key = across_lanes(largest_below(key, keys), Largest());
        if (lane != pick % 32) continue;
        const int held = index_of(key) - FIRST_HELD;
        const float gate = widen(gates[index_of(key)]);
        const bool is_here = is_live && held >= 0 && held < HELD && gate != 0;
        weights[pick] = is_here ? gate : 0.0f;
        experts[pick] = is_here ? held : ELSEWHERE;
    }
}

// Adds to `total` the counts of all lanes, and returns what it would be with the lower ones alone.
DEVICE int take_run(int count, int& total) {
    const int sum = through_lane(count);
    const int first = total + sum - count;
    total += __shfl_sync(ALL_LANES, sum, 31);
    return first;
}

// One warp writes the tiles, and turns each expert's count into the place of its first slot.
DEVICE void cut_tiles(int (&counts)[HELD], ExpertTile* tiles, int most_tiles) {
    int slots = 0, used = 0;
    for (int expert = threadIdx.x; expert < round_up(HELD, 32); expert += 32) {
        const int count = expert < HELD ? counts[expert] : 0, first = take_run(count, slots);
        int tile = take_run(ceil_div(count, TILE_ROWS), used);
        for (int row = 0; row < count; row += TILE_ROWS) {
            tiles[tile++] = {expert, first + row, min(TILE_ROWS, count - row)};
        }
        if (expert < HELD) counts[expert] = first;
    }
    for (int tile = used + threadIdx.x; tile < most_tiles; tile += 32) tiles[tile] = {};
}

// Each group of ranks has `group_tokens` rows, of which `live` lists how many hold a token.
extern "C" __global__ void __launch_bounds__(THREADS) dispatch(PARAMS) {
    const int slots = tokens * PICKS, token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    int* const sorted = reinterpret_cast<int*>(tiles + most_tiles);
    int* const experts = sorted + slots;
    const bool is_live = token < tokens && token % group_tokens < live[token / group_tokens];
    __shared__ int counts[HELD];
    for (int expert = threadIdx.x; expert < HELD; expert += THREADS) counts[expert] = 0;
    wait_for_earlier_kernels();
    // Any earlier, and the experts' blocks would only keep the other stream's out.
    let_next_kernel_start();

    if (token < tokens) {
        pick(gates + i64(token) * GATE_PITCH, is_live, weights + token * PICKS,
             experts + token * PICKS);
    }
    if (!NEEDS_TILES || (gridDim.x > 1 && !arrives_last(counter, gridDim.x))) return;
    __syncthreads();

    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = __ldcg(experts + slot);
        if (expert != ELSEWHERE) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) cut_tiles(counts, tiles, most_tiles);
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = __ldcg(experts + slot);
        if (expert != ELSEWHERE) sorted[atomicAdd(&counts[expert], 1)] = slot;
    }
}

// Flash attention in which each query sees every key, read in place from rows of any pitch.
//
// Given: what `flash.cuh` is, K_PITCH and V_PITCH from one token to the next, and whether a step
// IS_PACKED. Then `packing` gives each tile its first query, and its sequence's start and length.

constexpr int TILE_ROWS = THREADS / 32 * WARP_ROWS;

struct Stage {
    Keys keys;
    Values values;

    DEVICE void start_loading(const T* first_key, const T* first_value, int count) {
        start_filling<KEY_PITCH>(
            keys, count, [&](int key, int column) { return first_key + (key * K_PITCH + column); });
        start_filling<VALUE_PITCH>(values, count, [&](int key, int column) {
            return first_value + (key * V_PITCH + column);
        });
        end_copy_group();
    }
};
static_assert(2 * sizeof(Stage) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) bidirectional(PARAMS) {
    let_next_kernel_start();
    extern __shared__ Stage stages[];
    // Blocks that run together have the same head, so its keys and values stay in L2.
    const int tiles = gridDim.x / (KV_HEADS * GROUP), head = blockIdx.x / tiles,
              tile = blockIdx.x % tiles;
    const int first = IS_PACKED ? int(packing[3 * tile]) : tile * TILE_ROWS;
    const i64 start = IS_PACKED ? int(packing[3 * tile + 1]) : 0;
    const int key_count = IS_PACKED ? int(packing[3 * tile + 2]) : all_keys;
    const int query_count = IS_PACKED ? key_count : all_queries;
    if (key_count == 0) return;
    const int row = first + threadIdx.x / 32 * WARP_ROWS;
    const bool warpgroup_has_rows = row / WARPGROUP_ROWS * WARPGROUP_ROWS < query_count;
    const auto start_loading = [&](Stage& stage, i64 key) {
        stage.start_loading(keys + (start + key) * K_PITCH + head / GROUP * KEY_PITCH,
                            values + (start + key) * V_PITCH + head / GROUP * VALUE_PITCH,
                            key_count - key);
    };

    wait_for_earlier_kernels();
    start_loading(stages[0], 0);
    Queries queries(q + (start + row) * Q_PITCH + head * HEAD_WIDTH, nullptr, query_count - row);
    const Head shaper(shaping, head);
    for (int key = 0, stage = 0; key < key_count; key += KEYS, stage ^= 1) {
        wait_for_copies<0>();
        Keys::publish();
        __syncthreads();
        if (key + KEYS < key_count) start_loading(stages[stage ^ 1], key + KEYS);
        if (!warpgroup_has_rows) continue;

        queries.score(stages[stage].keys, shaper, row, key);
        if (key + KEYS > key_count) {
            queries.each_score([&](float& score, int, int column) {
                if (key + column >= key_count) score = -infinity();
            });
        }
        queries.weigh();
        queries.mix(stages[stage].values);
    }
    queries.write(out + ((start + row) * KV_HEADS * GROUP + head) * VALUE_WIDTH, query_count - row,
                  shaper);
}

// Flash attention in which each query sees every key, read in place from rows of any pitch.
//
// Given: what `flash.cuh` is, and K_PITCH and V_PITCH from one token to the next.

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
    const int tiles = ceil_div(query_count, TILE_ROWS), head = blockIdx.x / tiles;
    const int row = blockIdx.x % tiles * TILE_ROWS + threadIdx.x / 32 * WARP_ROWS;
    const bool warpgroup_has_rows = row / WARPGROUP_ROWS * WARPGROUP_ROWS < query_count;
    const auto start_loading = [&](Stage& stage, i64 key) {
        stage.start_loading(keys + key * K_PITCH + head / GROUP * KEY_PITCH,
                            values + key * V_PITCH + head / GROUP * VALUE_PITCH, key_count - key);
    };

    wait_for_earlier_kernels();
    start_loading(stages[0], 0);
    Queries queries(q + i64(row) * Q_PITCH + head * HEAD_WIDTH, nullptr, query_count - row);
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
    queries.write(out + (i64(row) * KV_HEADS * GROUP + head) * VALUE_WIDTH, query_count - row,
                  shaper);
}

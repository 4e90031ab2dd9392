// Attention in which each query sees every key of its sequence; see `hopper_flash.cuh`.
//
// Given: whether a step IS_PACKED. Then `packing` gives each tile its first query, and its
// sequence's start and length.

struct Jobs {
    static constexpr int BOX_ROWS = KEYS / MULTICAST, HEADS = KV_HEADS * GROUP;

    const float* packing;
    int tiles, query_count, key_count, blocks;

    DEVICE int count() const { return tiles * HEADS; }

    // Jobs that run together share keys and values, so those stay in L2. Packed tiles go one after
    // another, since the last have no rows.
    DEVICE Job at(int number) const {
        if constexpr (IS_PACKED) {
            const float* const tile = packing + number / HEADS * 3;
            const int first = tile[0], start = tile[1], length = tile[2];
            return {number % HEADS, start + first, min(TILE_ROWS, length - first), 0, length,
                    first,          start};
        }
        const int row = number % tiles * TILE_ROWS;
        return {number / tiles, row, min(TILE_ROWS, query_count - row), 0, key_count, row};
    }

    DEVICE int row_of(const Job& job, int key) const { return job.source + key; }
    DEVICE int column_of(const Job& job) const { return job.head / GROUP * HEAD_WIDTH; }
    DEVICE bool hides_some(const Job& job, int key) const { return key + KEYS > job.end; }
    DEVICE bool hides(const Job& job, int, int key) const { return key >= job.end; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_bidirectional(PARAMS) {
    run_jobs(Jobs{packing, tiles, query_count, key_count, int(gridDim.x)}, q, keys, values, out,
             shaping);
}

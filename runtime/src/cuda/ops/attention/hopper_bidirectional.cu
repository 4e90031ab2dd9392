// Attention in which each query sees every key; see `hopper_flash.cuh`.

struct Jobs {
    static constexpr int BOX_ROWS = KEYS;

    int query_count, key_count, blocks;

    DEVICE int tiles() const { return ceil_div(query_count, TILE_ROWS); }
    DEVICE int count() const { return tiles() * KV_HEADS * GROUP; }

    // Jobs that run together have the same head, so its keys and values stay in L2.
    DEVICE Job at(int number) const {
        const int row = number % tiles() * TILE_ROWS;
        return {number / tiles(), row, min(TILE_ROWS, query_count - row), 0, key_count, row};
    }

    DEVICE int row_of(const Job&, int key) const { return key; }
    DEVICE int column_of(const Job& job) const { return job.head / GROUP * HEAD_WIDTH; }
    DEVICE bool hides_some(const Job&, int key) const { return key + KEYS > key_count; }
    DEVICE bool hides(const Job&, int, int key) const { return key >= key_count; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_bidirectional(PARAMS) {
    run_jobs(Jobs{query_count, key_count, int(gridDim.x)}, q, keys, values, out, shaping);
}

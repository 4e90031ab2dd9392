// Causal flash attention over the paged cache, for any mix of sequences.
//
// Latent attention gives it keys and values of a row for each gathered position, in place of a
// cache. The last TAIL_WIDTH columns of its queries and keys lie apart, and all heads share a
// key's.

// Where the keys and values lie.
struct Memory {
    const Cached *keys, *key_tails, *values;
};

struct Stage {
    Keys keys;
    Values values;

    DEVICE void start_loading(const Memory& memory, int page, int head, int position, int count) {
        // With a row for each position, it is the heads that lie next to each other.
        constexpr int APART = GATHERED ? KV_HEADS : 1, OWN_PITCH = KEY_PITCH - TAIL_WIDTH;
        const i64 gathered = i64(page) * PAGE_TOKENS + position % PAGE_TOKENS;
        const i64 row = GATHERED ? gathered * KV_HEADS + head : cache_row(page, head, position);
        const Cached* const first_key = memory.keys + row * OWN_PITCH;
        const Cached* const first_tail = memory.key_tails + gathered * TAIL_WIDTH;
        const Cached* const first_value = memory.values + row * VALUE_PITCH;
        start_filling<KEY_PITCH>(keys, count, [&](int key, int column) {
            return GATHERED && column >= OWN_WIDTH
                       ? first_tail + (key * TAIL_WIDTH + column - OWN_WIDTH)
                       : first_key + (key * APART * OWN_PITCH + column);
        });
        start_filling<VALUE_PITCH>(values, count, [&](int key, int column) {
            return first_value + (key * APART * VALUE_PITCH + column);
        });
        end_copy_group();
    }
};
static_assert(2 * sizeof(Stage) == SHARED_BYTES);

DEVICE void attend(const Tile tile, const T* q, const T* q_tails, const Memory& memory, T* out,
                   const int* page_lists, CacheScales scales, const Shaping& shaping) {
    extern __shared__ Stage stages[];
    const int head = blockIdx.x % (KV_HEADS * GROUP), skipped = threadIdx.x / 32 * WARP_ROWS;
    const int end = tile.first_position + tile.rows;
    const int rows = tile.rows - skipped, position = tile.first_position + skipped;
    const int warpgroup_row = skipped / WARPGROUP_ROWS * WARPGROUP_ROWS;
    const i64 row = tile.first_row + skipped;

    const auto page_of = [&](int key) {
        const int listed = tile.first_page + key / PAGE_TOKENS;
        return GATHERED ? listed : key < end ? page_lists[listed] : 0;
    };
    const auto start_loading = [&](Stage& stage, int page, int key) {
        stage.start_loading(memory, page, head / GROUP, key, end - key);
    };
    int key = first_visible(tile.first_position) / KEYS * KEYS;
    int page = page_of(key);
    wait_for_earlier_kernels();
    start_loading(stages[0], page, key);
    page = page_of(key + KEYS);
    Queries queries(q + row * Q_PITCH + head * OWN_WIDTH,
                    q_tails + row * Q_TAIL_PITCH + head * TAIL_WIDTH, rows);

    const Head shaper(shaping, head);
    for (int stage = 0; key < end; key += KEYS, stage ^= 1) {
        wait_for_copies<0>();
        finish_filling(stages[stage].keys, scales.keys);
        finish_filling(stages[stage].values, scales.values);
        Keys::publish();
        __syncthreads();
        if (key + KEYS < end) start_loading(stages[stage ^ 1], page, key + KEYS);
        page = page_of(key + 2 * KEYS);
        if (warpgroup_row >= tile.rows ||
            key >= tile.first_position + warpgroup_row + WARPGROUP_ROWS)
            continue;

        queries.score(stages[stage].keys, shaper, position, key);
        if (key + KEYS - 1 > position || key < first_visible(position + WARP_ROWS - 1)) {
            queries.each_score([&](float& score, int row, int column) {
                const int seen = key + column, seer = position + row;
                if (seen > seer || seen < first_visible(seer)) score = -infinity();
            });
        }
        queries.weigh();
        queries.mix(stages[stage].values);
    }
    queries.write(out + (row * KV_HEADS * GROUP + head) * VALUE_WIDTH, rows, shaper);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) flash(PARAMS) {
    let_next_kernel_start();
    constexpr int HEADS = KV_HEADS * GROUP;
    const int end = work->decoding + work->prompt_tiles;
    UNROLL_BY(1)
    for (int at = skips_decoding * work->decoding + blockIdx.x / HEADS; at < end;
         at += gridDim.x / HEADS) {
        attend(tiles[at], q, q_tails, {keys, key_tails, values}, out, page_lists, scales, shaping);
        __syncthreads();
    }
    leave_early();
}

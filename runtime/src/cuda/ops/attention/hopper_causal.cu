// Causal attention over the paged cache, for any mix of sequences; see `hopper_flash.cuh`.

struct Jobs {
    static constexpr int BOX_ROWS = KEYS < PAGE_TOKENS ? KEYS : PAGE_TOKENS,
                         HEADS = KV_HEADS * GROUP;

    const Tile* tiles;
    const int* page_lists;
    int tile_count, blocks;

    DEVICE int count() const { return tile_count * HEADS; }

    DEVICE Job at(int number) const {
        const auto [first_row, rows, position, first_page] = tiles[number / HEADS];
        const int first_key = first_visible(position) / PAGE_TOKENS * PAGE_TOKENS;
        return {number % HEADS, first_row, rows, first_key, position + rows, position, first_page};
    }

    DEVICE int row_of(const Job& job, int key) const {
        const int page = page_lists[job.source + min(key, job.end - 1) / PAGE_TOKENS];
        return cache_row(page, job.head / GROUP, key);
    }

    DEVICE int column_of(const Job&) const { return 0; }

    DEVICE bool hides_some(const Job& job, int key) const {
        return key + KEYS - 1 > job.first_position || (WINDOW > 0 && key < first_visible(job.end));
    }

    DEVICE bool hides(const Job& job, int row, int key) const {
        const int seer = job.first_position + row;
        return key > seer || (WINDOW > 0 && key < first_visible(seer));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_causal(PARAMS) {
    let_next_kernel_start();
    const int skipped = skips_decoding * work->decoding;
    const int blocks = is_beside ? blocks_for_prompts(*work) : gridDim.x;
    if (blockIdx.x >= blocks) return;
    const Jobs jobs = {tiles + skipped, page_lists, work->decoding + work->prompt_tiles - skipped,
                       blocks};
    run_jobs(jobs, q, keys, values, out, shaping);
}

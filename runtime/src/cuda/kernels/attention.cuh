// What the attention kernels share: the step's tiles and the cache's layout.
//
// Given: T, HEAD_WIDTH of a key, VALUE_WIDTH, KV_HEADS, PAGE_TOKENS, KEY_PITCH, VALUE_PITCH.

// Consecutive tokens of one sequence.
struct alignas(16) Tile {
    int first_row;
    int rows;  // 0 in the tiles that only fill the bucket
    int first_position;
    int first_page;  // where the sequence's list of pages starts
};

// Keys, and likewise values, lie as [page][head][position in the page][pitch].
DEVICE i64 cache_row(int page, int head, int position) {
    return (i64(page) * KV_HEADS + head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

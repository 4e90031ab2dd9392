// What the attention kernels share: the cache's layout.
//
// Given: T, HEAD_WIDTH of a key, VALUE_WIDTH, KV_HEADS, PAGE_TOKENS, KEY_PITCH, VALUE_PITCH.

// Keys, and likewise values, lie as [page][head][position in the page][pitch].
DEVICE i64 cache_row(int page, int head, int position) {
    return (i64(page) * KV_HEADS + head) * PAGE_TOKENS + position % PAGE_TOKENS;
}

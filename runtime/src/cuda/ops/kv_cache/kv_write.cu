// Rotates a token's queries and keys, and writes its keys and values to the cache. A block a token.
// Either side may have no heads.
//
// Given: THREADS, LANES, Q_HEADS, Q_PITCH, K_PITCH, V_PITCH.

extern "C" __global__ void __launch_bounds__(THREADS) kv_write(PARAMS) {
    let_next_kernel_start();
    __shared__ Turn turn;
    const i64 token = blockIdx.x;
    const int position = positions[token], page = token_pages[token];
    if (page < 0) return leave_early();  // the token only fills the bucket
    turn.set(position);
    wait_for_earlier_kernels();

    float elements[LANES];
    for (int at = threadIdx.x * LANES; at < Q_HEADS * HEAD_WIDTH; at += THREADS * LANES) {
        const int column = at % HEAD_WIDTH;
        turn.load_rotated(q + token * Q_PITCH + at - column, column, elements);
        store(rotated + token * Q_HEADS * HEAD_WIDTH + at, elements);
    }
    for (int at = threadIdx.x * LANES; at < KV_HEADS * HEAD_WIDTH; at += THREADS * LANES) {
        const int column = at % HEAD_WIDTH;
        turn.load_rotated(k + token * K_PITCH + at - column, column, elements);
        store_cached(keys + cache_row(page, at / HEAD_WIDTH, position) * KEY_PITCH + column,
                     elements, scales.keys);
    }
    for (int at = threadIdx.x * LANES; at < KV_HEADS * VALUE_WIDTH; at += THREADS * LANES) {
        const i64 row = cache_row(page, at / VALUE_WIDTH, position);
        load(v + token * V_PITCH + at, elements);
        store_cached(values + row * VALUE_PITCH + at % VALUE_WIDTH, elements, scales.values);
    }
}

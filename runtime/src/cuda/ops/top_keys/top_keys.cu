// The keys that a token's indexer picks, a block a token.
//
// The block scores a RUN of keys on the tensor cores, sorts them, and merges them into the best RUN
// so far. So it needs no memory that grows with the context.
//
// Given: THREADS, the Weight type, HEADS, the READS of four chunks in a head, PICKS, RUN, Q_PITCH,
// WEIGHT_PITCH.

constexpr int CHUNK = PER_CHUNK<T>, PADDED_HEADS = round_up(HEADS, 8);

struct Shared {
    // In descending and in ascending order.
    u64 best[RUN], fresh[RUN];
    Chunk q[PADDED_HEADS][4 * (READS | 1)];
    float weights[PADDED_HEADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// One pass of a bitonic sort, which leaves stretches of `length` in order: the first as `descends`
// says, and then each the other way.
DEVICE void merge(u64 (&ranks)[RUN], int length, bool descends) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < RUN / 2; pair += THREADS) {
            const int low = 2 * pair - (pair & (distance - 1));
            const u64 first = ranks[low], second = ranks[low + distance];
            if ((first < second) == (descends != bool(low & length)))
                ranks[low] = second, ranks[low + distance] = first;
        }
        __syncthreads();
    }
}

// Ranks a warp's 16 keys from `first` on, of which those from `count` on rank last.
DEVICE void score(const Shared& shared, const T* first_key, int first, int count, u64* ranks) {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    Chunk keys[2][READS];
    UNROLL for (int at = 0; at < 2 * READS; at++) {
        const int key = at / READS * 8 + quad, column = (at % READS * 4 + member) * CHUNK;
        const bool present = first + key < count && column < KEY_PITCH;
        keys[at / READS][at % READS] =
            present ? load_chunk(first_key + key * KEY_PITCH + column) : Chunk{};
    }
    float totals[2] = {};
    UNROLL_BY(2) for (int head = 0; head < PADDED_HEADS; head += 8) {
        float dots[4] = {};
        UNROLL for (int read = 0; read < READS; read++) {
            mma_chunks<T>(dots, keys[0][read], keys[1][read],
                          load_chunk(&shared.q[head + quad][4 * read + member]));
        }
        UNROLL for (int at = 0; at < 4; at++) totals[at / 2] +=
            shared.weights[head + 2 * member + at % 2] * fmaxf(dots[at], 0.0f);
    }
    UNROLL for (int side = 0; side < 2; side++) {
        const int key = 8 * side + quad;
        const float total = across_lanes<4>(totals[side], Sum());
        if (member == 0) ranks[key] = first + key < count ? rank_key(total, first + key) : 0;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) top_keys(PARAMS) {
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const i64 token = blockIdx.x;
    const int count = positions[token] + 1, first_page = first_pages[token];
    out += token * PICKS;
    wait_for_earlier_kernels();
    if (first_page < 0 || count <= PICKS) {
        for (int at = threadIdx.x; at < PICKS; at += THREADS) out[at] = at < count ? at : -1;
        return;
    }

    constexpr int WIDTH = 4 * READS * CHUNK;
    for (int at = threadIdx.x; at < PADDED_HEADS * WIDTH; at += THREADS) {
        const int head = at / WIDTH, column = at % WIDTH;
        const bool present = head < HEADS && column < HEAD_WIDTH;
        reinterpret_cast<T*>(shared.q[head])[column] =
            present ? q[token * Q_PITCH + head * HEAD_WIDTH + column] : T{};
        if (column == 0)
            shared.weights[head] = present ? widen(weights[token * WEIGHT_PITCH + head]) : 0.0f;
    }
    for (int at = threadIdx.x; at < RUN; at += THREADS) shared.best[at] = 0;
    __syncthreads();

    for (int start = 0; start < count; start += RUN) {
        for (int at = threadIdx.x / 32 * 16; at < RUN; at += THREADS / 32 * 16) {
            const int key = min(start + at, count - 1);
            const i64 row = cache_row(page_lists[first_page + key / PAGE_TOKENS], 0, key);
            score(shared, keys + row * KEY_PITCH, start + at, count, shared.fresh + at);
        }
        __syncthreads();
        for (int length = 2; length <= RUN; length *= 2) merge(shared.fresh, length, false);
        for (int at = threadIdx.x; at < RUN; at += THREADS)
            shared.best[at] = max(shared.best[at], shared.fresh[at]);
        __syncthreads();
        merge(shared.best, RUN, true);
    }
    for (int at = threadIdx.x; at < PICKS; at += THREADS) out[at] = index_of(shared.best[at]);
}

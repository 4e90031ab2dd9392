// Absorbed latent attention. The heads of a token share every key, so 16 of them make the rows of
// a tensor-core matmul, and a block reads each position once for all 16.
//
// A warp scores 8 of the KEYS positions over the whole depth, and then mixes its own run of the
// latent's columns over all of them.
//
// Given: THREADS, LANES, Q_PITCH, ABSORBED_PITCH, 1 or 2 STAGES, and the DEPTH of a padded latent
// and key.

constexpr int WARPS = THREADS / 32;
constexpr int CHUNK = PER_CHUNK<T>;
constexpr int OWN_COLUMNS = PADDED_VALUE_WIDTH / WARPS;
static_assert(KEYS == 8 * WARPS && OWN_COLUMNS % 16 == 0 && DEPTH % 32 == 0);

using P = Pair<T>;

// The padding puts consecutive rows into different banks.
using Line = T[DEPTH + 8];

struct Shared {
    alignas(16) Line q[BLOCK_HEADS];
    alignas(16) Line stages[STAGES][KEYS];
    float scores[BLOCK_HEADS][KEYS + 8];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Visits the key and the column of each of the thread's chunks of a part of a stage.
template <int WIDTH, class Visit>
DEVICE void each_chunk(Visit visit) {
    UNROLL for (int first = 0; first < KEYS * WIDTH; first += THREADS * CHUNK) {
        const u32 at = first + threadIdx.x * CHUNK;
        if (at >= KEYS * WIDTH) break;
        visit(at / WIDTH, at % WIDTH);
    }
}

// Positions from `count` on become zeros, since the cache may hold anything there. `row` is that of
// the first key, or in sparse attention that of the lane's.
template <int FIRST, int WIDTH, int PITCH>
DEVICE void start_loading(Line (&stage)[KEYS], const Cached* cache, i64 row, int count) {
    each_chunk<WIDTH>([&](int key, int column) {
        const Cached* const first_row =
            cache + (PICKS > 0 ? __shfl_sync(ALL_LANES, row, key) - key : row) * PITCH;
        start_cached_copy(&stage[key][FIRST + column],
                          first_row + (key * PITCH + (column < PITCH ? column : 0)),
                          key < count && column < PITCH);
    });
}

template <int FIRST, int WIDTH>
DEVICE void finish_loading(Line (&stage)[KEYS], float scale) {
    each_chunk<WIDTH>(
        [&](int key, int column) { finish_cached_copy(&stage[key][FIRST + column], scale); });
}

// Puts one part of the block's queries into shared memory, with zeros around them.
template <int FIRST, int PADDED, int WIDTH>
DEVICE void stage_queries(Line (&q)[BLOCK_HEADS], const T* first_head, int heads) {
    UNROLL_BY(8)
    for (int at = threadIdx.x * LANES; at < BLOCK_HEADS * PADDED; at += THREADS * LANES) {
        const int head = at / PADDED, column = at % PADDED;
        const bool present = head < heads && column < WIDTH;
        const T* const from = first_head + (present ? head * WIDTH + column : 0);
        if constexpr (LANES == 1) {
            q[head][FIRST + column] = present ? *from : T{};
        } else {
            UNROLL for (int lane = 0; lane < LANES; lane += CHUNK) {
                start_copy(&q[head][FIRST + column + lane], from + lane, present);
            }
        }
    }
}

DEVICE void score(Shared& shared, const Line (&stage)[KEYS]) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    float dots[2][4] = {};
    UNROLL_BY(6) for (int depth = 0; depth < DEPTH; depth += 32) {
        P k[4];
        load_fragments<false>(k, &stage[8 * warp + lane % 8][depth + lane / 8 * 8]);
        UNROLL for (int half = 0; half < 2; half++) {
            P q[4];
            load_fragments<false>(q, &shared.q[lane % 16][depth + 16 * half + lane / 16 * 8]);
            mma(dots[half], q, k[2 * half], k[2 * half + 1]);
        }
    }
    UNROLL for (int index = 0; index < 4; index++) {
        shared.scores[lane / 4 + index / 2 * 8][8 * warp + lane % 4 * 2 + index % 2] =
            dots[0][index] + dots[1][index];
    }
}

// The running softmax, which every warp keeps alike. A lane holds two heads, 8 apart.
struct Accumulator {
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    float mixed[OWN_COLUMNS / 8][4] = {};

    DEVICE void add(const Shared& shared, const Line (&stage)[KEYS], int count) {
        const int lane = threadIdx.x % 32;
        P weights[KEYS / 16][4];
        UNROLL for (int side = 0; side < 2; side++) {
            float scores[KEYS / 4], raised = largest[side];
            UNROLL for (int index = 0; index < KEYS / 4; index++) {
                const int key = index / 2 * 8 + lane % 4 * 2 + index % 2;
                scores[index] = key < count ? shared.scores[lane / 4 + 8 * side][key] : -infinity();
                raised = fmaxf(raised, scores[index]);
            }
            raised = across_lanes<4>(raised, Largest());
            const float decay = weight_of(largest[side], raised);
            largest[side] = raised;
            total[side] *= decay;
            UNROLL for (int pair = 0; pair < KEYS / 8; pair++) {
                const float first = weight_of(scores[2 * pair], raised);
                const float second = weight_of(scores[2 * pair + 1], raised);
                total[side] += first + second;
                weights[pair / 2][pair % 2 * 2 + side] = P::of(first, second);
            }
            UNROLL for (auto& sums : mixed) sums[2 * side] *= decay, sums[2 * side + 1] *= decay;
        }
        const int first_column = threadIdx.x / 32 * OWN_COLUMNS + lane / 16 * 8;
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            UNROLL for (int column = 0; column < OWN_COLUMNS; column += 16) {
                P v[4];
                load_fragments<true>(v, &stage[key + lane % 16][first_column + column]);
                mma(mixed[column / 8], weights[key / 16], v[0], v[1]);
                mma(mixed[column / 8 + 1], weights[key / 16], v[2], v[3]);
            }
        }
    }

    // To the result if there is one split, and else to the partial.
    DEVICE void write(T* first_head, int heads, Partial& partial) {
        const int first_column = threadIdx.x / 32 * OWN_COLUMNS + threadIdx.x % 4 * 2;
        UNROLL for (int side = 0; side < 2; side++) {
            const int head = threadIdx.x % 32 / 4 + 8 * side;
            const float sum = across_lanes<4>(total[side], Sum()), scale = 1.0f / sum;
            if (head >= heads) continue;
            if (gridDim.y > 1 && first_column == 0) {
                partial.largest[head] = largest[side], partial.total[head] = sum;
            }
            UNROLL for (int fragment = 0; fragment < OWN_COLUMNS / 8; fragment++) {
                const int column = first_column + 8 * fragment;
                const float2 sums = {mixed[fragment][2 * side], mixed[fragment][2 * side + 1]};
                T* const to = first_head + head * VALUE_WIDTH + column;
                if (gridDim.y > 1) {
                    *reinterpret_cast<float2*>(&partial.mixed[head][column]) = sums;
                } else {
                    if (column < VALUE_WIDTH) to[0] = narrow<T>(sums.x * scale);
                    if (column + 1 < VALUE_WIDTH) to[1] = narrow<T>(sums.y * scale);
                }
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) mla(PARAMS) {
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const i64 token = blockIdx.x / HEAD_BLOCKS;
    const int first_head = blockIdx.x % HEAD_BLOCKS * BLOCK_HEADS;
    const int heads = min(BLOCK_HEADS, HEADS - first_head), first_page = first_pages[token];
    const int count = count_of(positions[token]), length = split_length(count, gridDim.y);
    const int start = blockIdx.y * length, end = min(count, start + length);
    if (first_page < 0 || start >= end) return leave_early();

    const auto row_of = [&](int key) -> i64 {
        if (PICKS > 0) key += threadIdx.x % KEYS;
        if (key >= end) return 0;
        if (PICKS > 0) key = max(0, min(int(picks[token * PICKS_PITCH + key]), positions[token]));
        return cache_row(page_lists[first_page + key / PAGE_TOKENS], 0, key);
    };
    const auto start_stage = [&](int stage, i64 row, int key) {
        start_loading<0, PADDED_VALUE_WIDTH, VALUE_PITCH>(shared.stages[stage], latents, row,
                                                          end - key);
        start_loading<PADDED_VALUE_WIDTH, DEPTH - PADDED_VALUE_WIDTH, KEY_PITCH>(
            shared.stages[stage], keys, row, end - key);
        end_copy_group();
    };
    // This step's own positions are not in the cache yet, but the rest can be on their way.
    if (PICKS > 0) wait_for_earlier_kernels();
    i64 row = row_of(start);
    for (int at = threadIdx.x * 8 * CHUNK; PICKS == 0 && at < KEYS * VALUE_PITCH;
         at += THREADS * 8 * CHUNK) {
        prefetch(latents + row * VALUE_PITCH + at);
        if (at < KEYS * KEY_PITCH) prefetch(keys + row * KEY_PITCH + at);
    }
    const i64 second_row = row_of(start + KEYS);
    wait_for_earlier_kernels();

    stage_queries<0, PADDED_VALUE_WIDTH, VALUE_WIDTH>(
        shared.q, absorbed + token * ABSORBED_PITCH + first_head * VALUE_WIDTH, heads);
    stage_queries<PADDED_VALUE_WIDTH, DEPTH - PADDED_VALUE_WIDTH, HEAD_WIDTH>(
        shared.q, q + token * Q_PITCH + first_head * HEAD_WIDTH, heads);
    start_stage(0, row, start);
    row = second_row;

    Accumulator accumulator;
    for (int key = start, stage = 0; key < end; key += KEYS, stage ^= STAGES - 1) {
        wait_for_copies<0>();
        finish_loading<0, PADDED_VALUE_WIDTH>(shared.stages[stage], scales.values);
        finish_loading<PADDED_VALUE_WIDTH, DEPTH - PADDED_VALUE_WIDTH>(shared.stages[stage],
                                                                       scales.keys);
        __syncthreads();
        const auto start_next = [&] {
            if (key + KEYS < end) start_stage(stage ^ (STAGES - 1), row, key + KEYS);
            row = row_of(key + 2 * KEYS);
        };
        if (STAGES == 2) start_next();
        score(shared, shared.stages[stage]);
        __syncthreads();
        accumulator.add(shared, shared.stages[stage], end - key);
        if (STAGES == 1) __syncthreads(), start_next();
    }
    accumulator.write(out + (token * HEADS + first_head) * VALUE_WIDTH, heads,
                      partials[i64(blockIdx.x) * gridDim.y + blockIdx.y]);
}

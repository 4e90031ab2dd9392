// Attention for one new token of each sequence, with its rotation and its cache write.
//
// A block serves a query head of one key head for each of its warps, over one split of the cached
// positions. Each warp reads 16 positions at a time straight into tensor-core fragments, and the
// first of them before the earlier kernels have ended. The new token never goes through the cache:
// it joins as one more term when the warps' results are merged. The last split to finish merges the
// splits.
//
// Given: THREADS, GROUP query heads for each key head, HEADS of them in a block, PADDED_WIDTH, the
// positions in the LEAST_SPLIT, and the regions that give a head of the Queries, the Key and the
// Value.

constexpr int WARPS = THREADS / 32;
constexpr int CHUNK = PER_CHUNK<T>;
constexpr int WIDTH_CHUNKS = PADDED_WIDTH / CHUNK;
constexpr int RUN = 16;
constexpr int BLOCKS_PER_GROUP = ceil_div(GROUP, HEADS);
// The runs that a warp has on their way into registers. One more is on its way into L2.
constexpr int HELD_RUNS = PADDED_WIDTH * sizeof(T) <= 128 ? 2 : 1;

// Attention over some of the positions, before the division by `total`.
struct Partial {
    float largest, total, mixed[PADDED_WIDTH];
};

struct Shared {
    alignas(16) T q[HEADS][PADDED_WIDTH];
    alignas(16) T k[PADDED_WIDTH];
    alignas(16) T v[PADDED_WIDTH];
    Partial of_warp[WARPS][HEADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The keys and values of 16 positions, as one lane holds them.
struct Run {
    CachedChunk keys[2][WIDTH_CHUNKS / 4];
    CachedChunk values[4][WIDTH_CHUNKS / 8];

    // Positions from `count` on read as zeros, since the cache may hold anything there.
    DEVICE void load(const Cached* first_key, const Cached* first_value, int count) {
        const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        const auto chunk_of = [&](const Cached* first, int pitch, int position, int chunk) {
            const bool present = position < count && chunk * CHUNK < pitch;
            return present ? load_cached(first + position * pitch + chunk * CHUNK) : CachedChunk{};
        };
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int index = 0; index < WIDTH_CHUNKS / 4; index++) {
                keys[half][index] =
                    chunk_of(first_key, KEY_PITCH, 8 * half + quad, 4 * index + member);
            }
        }
        UNROLL for (int which = 0; which < 4; which++) {
            UNROLL for (int index = 0; index < WIDTH_CHUNKS / 8; index++) {
                values[which][index] =
                    chunk_of(first_value, VALUE_PITCH, position(which), 8 * index + quad);
            }
        }
    }

    // The positions whose scores and values this lane holds.
    static DEVICE int position(int which) {
        return which / 2 * 8 + threadIdx.x % 4 * 2 + which % 2;
    }
};

// A warp's running softmax. Quad `h` holds head `h`.
struct Accumulator {
    float largest = NO_SCORE, total = 0.0f;
    float mixed[WIDTH_CHUNKS / 8][CHUNK][2] = {};

    // Takes in the positions of a `run` that starts at `first`, from its `from` up to its `to`.
    DEVICE void add(const Shared& shared, const Run& run, CacheScales scales, const Head& head,
                    int query, int first, int from, int to) {
        const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        float dots[2][4] = {};
        UNROLL for (int index = 0; index < WIDTH_CHUNKS / 4; index++) {
            const Chunk q =
                quad < HEADS ? load_chunk(&shared.q[quad][(4 * index + member) * CHUNK]) : Chunk{};
            UNROLL for (int half = 0; half < 2; half++) {
                mma_chunks<T>(dots[half], q, Chunk{}, run.keys[half][index].expanded(scales.keys));
            }
        }

        float scores[4], raised = largest;
        UNROLL for (int which = 0; which < 4; which++) {
            const bool visible = Run::position(which) >= from && Run::position(which) < to;
            scores[which] = visible ? score_of(head, dots[which / 2][which % 2], query,
                                               first + Run::position(which))
                                    : -infinity();
            raised = fmaxf(raised, scores[which]);
        }
        raised = across_lanes<4>(raised, Largest());
        const float decay = weight_of(largest, raised);
        largest = raised;
        total *= decay;
        UNROLL for (int which = 0; which < 4; which++) {
            scores[which] = weight_of(scores[which], largest);
            total += scores[which];
        }

        using P = Pair<T>;
        const P weights[] = {P::of(scores[0], scores[1]), P{}, P::of(scores[2], scores[3]), P{}};
        UNROLL for (int index = 0; index < WIDTH_CHUNKS / 8; index++) {
            Chunk values[4];
            UNROLL for (int which = 0; which < 4; which++) values[which] =
                run.values[which][index].expanded(scales.values);
            UNROLL for (int element = 0; element < CHUNK; element++) {
                float (&kept)[2] = mixed[index][element];
                float sums[4] = {kept[0] * decay, kept[1] * decay};
                mma(sums, weights, P::across(values[0], values[1], element),
                    P::across(values[2], values[3], element));
                kept[0] = sums[0];
                kept[1] = sums[1];
            }
        }
    }

    DEVICE void write(Partial (&heads)[HEADS]) {
        const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
        total = across_lanes<4>(total, Sum());
        if (quad >= HEADS) return;
        Partial& partial = heads[quad];
        if (member == 0) partial.largest = largest, partial.total = total;
        UNROLL for (int index = 0; index < WIDTH_CHUNKS / 8; index++) {
            UNROLL for (int element = 0; element < 2 * CHUNK; element++) {
                partial.mixed[(8 * index + 2 * member) * CHUNK + element] =
                    mixed[index][element % CHUNK][element / CHUNK];
            }
        }
    }
};

// One head's result, as a warp holds it while it merges partials.
struct Merged {
    static constexpr int PER_LANE = PADDED_WIDTH / 32;
    float largest = NO_SCORE, total = 0.0f, mixed[PER_LANE] = {};

    // Lane `i` gives the largest score and the total of term `i`, if there is one.
    template <int AT_ONCE, class Combined>
    static DEVICE Merged of(int terms, float own_largest, float own_total, Combined mixed_of) {
        Merged merged;
        float own_weight;
        UNROLL_BY(1) for (int first = 0; first < terms; first += AT_ONCE) {
            // These are under way while the scores arrive.
            float values[AT_ONCE][PER_LANE];
            UNROLL for (int at = 0; at < AT_ONCE * PER_LANE; at++) {
                const int term = first + at / PER_LANE;
                values[at / PER_LANE][at % PER_LANE] =
                    term < terms ? mixed_of(term, column(at % PER_LANE)) : 0.0f;
            }
            merged.largest = across_lanes(own_largest, Largest());
            own_weight = weight_of(own_largest, merged.largest);
            UNROLL for (int term = 0; term < AT_ONCE; term++) {
                const float weight = __shfl_sync(ALL_LANES, own_weight, first + term);
                UNROLL for (int index = 0; index < PER_LANE; index++) {
                    merged.mixed[index] += weight * values[term][index];
                }
            }
        }
        merged.total = across_lanes(own_total * own_weight, Sum());
        return merged;
    }

    static DEVICE int column(int index) { return 32 * index + threadIdx.x % 32; }

    DEVICE void write(Partial& partial) const {
        if (threadIdx.x % 32 == 0) partial.largest = largest, partial.total = total;
        UNROLL for (int index = 0; index < PER_LANE; index++) partial.mixed[column(index)] =
            mixed[index];
    }

    DEVICE void write(T* out, const Head& head) const {
        const float scale = 1.0f / with_sink(head, total, largest);
        UNROLL for (int index = 0; index < PER_LANE; index++) {
            if (column(index) < VALUE_WIDTH) out[column(index)] = narrow<T>(mixed[index] * scale);
        }
    }
};

// Merges the warps' partials for one head, and the new token if this block `has_new`.
DEVICE Merged merge_warps(const Shared& shared, int head, bool has_new, const Head& shaper,
                          int position) {
    const int lane = threadIdx.x % 32;
    float dot = 0.0f;
    UNROLL for (int index = 0; index < Merged::PER_LANE; index++) {
        dot +=
            widen(shared.q[head][Merged::column(index)]) * widen(shared.k[Merged::column(index)]);
    }
    dot = across_lanes(dot, Sum());

    float largest = NO_SCORE, total = 0.0f;
    if (lane < WARPS)
        largest = shared.of_warp[lane][head].largest, total = shared.of_warp[lane][head].total;
    if (lane == WARPS && has_new) largest = own_score(shaper, dot, position), total = 1.0f;
    return Merged::of<PADDED_WIDTH <= 256 ? WARPS + 1 : 3>(
        WARPS + 1, largest, total, [&](int term, int column) {
            return term < WARPS ? shared.of_warp[term][head].mixed[column]
                                : widen(shared.v[column]);
        });
}

struct ToShared {
    T* head;

    DEVICE void operator()(int, i64, int column, const float (&value)[1]) const {
        head[column] = narrow<T>(value[0]);
    }
};

// A warp's head of the new token, on its way into shared memory.
template <class Region>
struct NewHead {
    static constexpr int TURNS = PADDED_WIDTH / 32;

    Row<Region, 32, ToShared> row;
    bool is_own;

    // A head that is absent stays zeros.
    DEVICE NewHead(const Operands<Region>& operands, i64 index, T* head, bool is_own,
                   bool is_present = true)
        : row(operands, index, threadIdx.x % 32, {head}), is_own(is_own && is_present) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            if (is_own) head[row.column(turn)] = T{};
        }
        if (this->is_own) row.fetch(WEIGHT);
    }

    DEVICE void fetch() {
        if (is_own) row.fetch(ACTIVATION);
    }

    // With a `scale`, it gets the rounding of an FP8 cache.
    template <bool IS_ROTATED>
    DEVICE void stage(const Turn& turn, float scale = 0.0f) {
        if (!is_own) return;
        Region::body(row);
        if (!(IS_ROTATED && ROTATES) && !IS_FP8) return;
        __syncwarp();
        T* const head = row.write.head;
        float elements[TURNS][1];
        UNROLL for (int at = 0; at < TURNS; at++) {
            const int column = min(row.column(at), Region::WIDTH - 1);
            IS_ROTATED ? turn.load_rotated(head, column, elements[at])
                       : load(head + column, elements[at]);
            if (IS_FP8 && scale != 0)
                elements[at][0] = round_to_fp8(widen(narrow<T>(elements[at][0])), scale);
        }
        __syncwarp();
        UNROLL for (int at = 0; at < TURNS; at++) {
            if (row.column(at) < Region::WIDTH) store(head + row.column(at), elements[at]);
        }
    }
};

// Either way, a block leaves the registers that a GEMV needs beside it.
extern "C" __global__ void __maxnreg__(WARPS == 8 ? 176 : 255) decode(PARAMS) {
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    __shared__ Turn turn;
    const int warp = own_warp(), lane = threadIdx.x % 32;
    // A unit is the heads that a block serves, of one sequence.
    const int unit = blockIdx.x % int(units), split = blockIdx.x / int(units);
    const int sequence = unit / (KV_HEADS * BLOCKS_PER_GROUP), sequences = work->decoding;
    const Tile tile = tiles[sequence];
    const int kv_head = unit / BLOCKS_PER_GROUP % KV_HEADS;
    const int in_group = unit % BLOCKS_PER_GROUP * HEADS;
    const int first_head = kv_head * GROUP + in_group, heads = min(HEADS, GROUP - in_group);

    const int position = tile.first_position, visible = first_visible(position);
    const int origin = visible / RUN * RUN;
    const int length = max(LEAST_SPLIT, round_up(ceil_div(position - origin, most_splits), RUN));
    const int splits = max(1, ceil_div(position - origin, length));
    // A block with no work keeps its place. The next matmul would take it, and then put two blocks
    // on some SMs, because attention leaves no registers for one on others.
    if (sequence >= sequences || split >= splits) return wait_for_earlier_kernels();
    const int end = min(position, origin + (split + 1) * length);
    Run runs[HELD_RUNS];
    constexpr int STRIDE = WARPS * RUN;
    int first = origin + split * length + warp * RUN;
    // A lane keeps one of the split's first pages, so that reading a run need not wait for that.
    const int* const pages = page_lists + tile.first_page;
    const int first_page = first / PAGE_TOKENS,
              own_page = pages[min(first_page + lane, position / PAGE_TOKENS)];
    const int new_page = pages[position / PAGE_TOKENS];
    const auto row_of = [&](int at) {
        const int nth = at / PAGE_TOKENS - first_page;
        return cache_row(nth < 32 ? __shfl_sync(ALL_LANES, own_page, nth) : pages[first_page + nth],
                         kv_head, at);
    };
    const auto load_run = [&](Run& run, int start) {
        if (start >= end) return;
        const i64 row = row_of(start);
        run.load(keys + row * KEY_PITCH, values + row * VALUE_PITCH, end - start);
    };
    const auto prefetch_run = [&](int start) {
        if (start >= end) return;
        const i64 row = row_of(start);
        constexpr int HALF_LINE = 4 * PER_CHUNK<Cached>;
        for (int at = lane * HALF_LINE; at < RUN * KEY_PITCH; at += 32 * HALF_LINE) {
            prefetch(keys + row * KEY_PITCH + at);
            if (KEY_PITCH <= VALUE_PITCH || at < RUN * VALUE_PITCH)
                prefetch(values + row * VALUE_PITCH + at);
        }
    };
    UNROLL for (int held = 0; held < HELD_RUNS; held++) load_run(runs[held], first + held * STRIDE);
    prefetch_run(first + HELD_RUNS * STRIDE);
    const i64 new_row = cache_row(new_page, kv_head, position), row = tile.first_row;
    if constexpr (!HEAD_IS_READY) wait_for_earlier_kernels();
    const Head of_quad(shaping, first_head + min(lane / 4, heads - 1)),
        of_warp(shaping, first_head + min(warp, heads - 1));
    NewHead<Queries> new_q(q, row * KV_HEADS * GROUP + first_head + warp,
                           shared.q[min(warp, HEADS - 1)], warp < HEADS, warp < heads);
    NewHead<Key> new_k(k, row * KV_HEADS + kv_head, shared.k, warp == WARPS - 1);
    NewHead<Value> new_v(v, row * KV_HEADS + kv_head, shared.v, warp == WARPS - 2);
    turn.set(position);
    wait_for_earlier_kernels();

    new_q.fetch(), new_k.fetch(), new_v.fetch();
    new_q.stage<true>(turn), new_k.stage<true>(turn, scales.keys),
        new_v.stage<false>(turn, scales.values);
    __syncthreads();
    if (split == 0 && in_group == 0) {
        for (int column = threadIdx.x * 8; column < max(KEY_PITCH, VALUE_PITCH);
             column += THREADS * 8) {
            float elements[8];
            load(shared.k + column, elements);
            if (column < KEY_PITCH)
                store_cached(keys + new_row * KEY_PITCH + column, elements, scales.keys);
            load(shared.v + column, elements);
            if (column < VALUE_PITCH)
                store_cached(values + new_row * VALUE_PITCH + column, elements, scales.values);
        }
    }

    Accumulator accumulator;
    while (first < end) {
        UNROLL for (Run& run : runs) {
            accumulator.add(shared, run, scales, of_quad, position, first, visible - first,
                            end - first);
            first += STRIDE;
            load_run(run, first + (HELD_RUNS - 1) * STRIDE);
            prefetch_run(first + HELD_RUNS * STRIDE);
            if (HELD_RUNS > 1 && first >= end) break;
        }
    }
    accumulator.write(shared.of_warp[warp]);
    __syncthreads();

    // From here on, a warp has one head.
    T* const result = out + (row * KV_HEADS * GROUP + first_head + warp) * VALUE_WIDTH;
    Partial* const of_split = partials + (i64(unit) * HEADS + warp) * most_splits;
    if (warp < heads) {
        const Merged merged = merge_warps(shared, warp, split == 0, of_warp, position);
        splits == 1 ? merged.write(result, of_warp) : merged.write(of_split[split]);
    }
    if (splits == 1 || !arrives_last(&counters[unit], splits) || warp >= heads) return;
    const float largest = lane < splits ? __ldcg(&of_split[lane].largest) : NO_SCORE;
    const float total = lane < splits ? __ldcg(&of_split[lane].total) : 0.0f;
    Merged::of<PADDED_WIDTH <= 64 ? 16 : 8>(splits, largest, total, [&](int term, int column) {
        return __ldcg(&of_split[term].mixed[column]);
    }).write(result, of_warp);
}

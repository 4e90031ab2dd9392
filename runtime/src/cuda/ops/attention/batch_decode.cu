// Attention for one new token of each of many sequences, with its rotation and its cache write.
//
// A unit is up to eight query heads of one key head of one sequence, and a step is KEYS of its
// cached positions. The steps of all units are dealt out to the warps in equal runs, whatever the
// sequences' lengths. Each warp streams its run through a ring of its own, which stays full from
// unit to unit. Where warps share a unit, the last to finish merges their partial results.
//
// Given: THREADS, LANES, GROUP query heads for each key head, HEADS of them in a unit, Q_PITCH,
// K_PITCH, V_PITCH, KEYS, the PANELS in a ring, and the MOST_SEQUENCES.

constexpr int WARPS = THREADS / 32;
constexpr int UNITS_PER_GROUP = ceil_div(GROUP, HEADS), UNITS = KV_HEADS * UNITS_PER_GROUP;
// A shorter run spends more on merging than it saves.
constexpr int LEAST_STEPS = 64 / KEYS;

struct alignas(128) OfWarp {
    Panel ring[PANELS];
    Token token;
    Turn turn;
};
static_assert(WARPS * sizeof(OfWarp) <= SHARED_BYTES && KEY_PITCH == HEAD_WIDTH);

// The `Sums` of a warp, lane by lane.
struct Partial {
    float4 of_lane[DEPTHS + 1][32];
};
static_assert(sizeof(Partial) == PARTIAL_BYTES);

DEVICE int origin_of(int position) { return first_visible(position) / KEYS * KEYS; }
DEVICE int steps_of(int position) { return max(1, ceil_div(position - origin_of(position), KEYS)); }

// A step of a unit.
struct Place {
    const Tile* next;
    Tile tile;
    int unit, step, steps;

    DEVICE void enter_sequence() {
        tile = *next++;
        unit = step = 0;
        steps = steps_of(tile.first_position);
    }

    DEVICE void next_unit() {
        step = 0;
        if (++unit == UNITS) enter_sequence();
    }

    DEVICE int key() const { return origin_of(tile.first_position) + step * KEYS; }
    DEVICE int kv_head() const { return unit / UNITS_PER_GROUP; }
    DEVICE int in_group() const { return unit % UNITS_PER_GROUP * HEADS; }
    DEVICE int first_head() const { return kv_head() * GROUP + in_group(); }
    DEVICE int heads() const { return min(HEADS, GROUP - in_group()); }

    DEVICE i64 offset_of(int position, const int* page_lists) const {
        return cache_row(page_lists[tile.first_page + position / PAGE_TOKENS], kv_head(),
                         position) *
               KEY_PITCH;
    }
};

// Copies a warp's keys and values in turn, and stays ahead of their use.
struct Stream {
    Panel* ring;
    const Cached *keys, *values;
    const int* page_lists;
    Place at;
    int steps_left, slot = 0;
    i64 offset = 0;

    template <bool OF_VALUES>
    DEVICE void start() {
        if (steps_left > 0) {
            if (!OF_VALUES) offset = at.offset_of(at.key(), page_lists);
            ring[slot].start_loading((OF_VALUES ? values : keys) + offset,
                                     at.tile.first_position - at.key());
            if (OF_VALUES && --steps_left > 0 && ++at.step == at.steps) at.next_unit();
        }
        end_copy_group();
        slot = slot + 1 == PANELS ? 0 : slot + 1;
    }

    DEVICE void fill() {
        UNROLL for (int panel = 0; panel < PANELS - 1; panel++) panel % 2 ? start<true>()
                                                                          : start<false>();
    }

    // Refills the panel that was used last, and waits for the next.
    template <bool OF_VALUES>
    DEVICE const Panel& next() {
        __syncwarp();
        start<(OF_VALUES + PANELS - 1) % 2>();
        wait_for_copies<PANELS - 1>();
        __syncwarp();
        return ring[slot];
    }
};

// Sums up the steps of one unit of each sequence, through each.
DEVICE void count_steps(int (&ends)[MOST_SEQUENCES], const Tile* tiles, int sequences) {
    constexpr int EACH = ceil_div(MOST_SEQUENCES, THREADS);
    __shared__ int of_warp[WARPS];
    int steps[EACH], own = 0;
    UNROLL for (int at = 0; at < EACH; at++) {
        const int sequence = threadIdx.x * EACH + at;
        own += steps[at] = sequence < sequences ? steps_of(tiles[sequence].first_position) : 0;
    }
    int end = through_lane(own);
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = end;
    __syncthreads();
    end -= own;
    for (int warp = 0; warp < threadIdx.x / 32; warp++) end += of_warp[warp];
    UNROLL for (int at = 0; at < EACH; at++) {
        if (threadIdx.x * EACH + at < MOST_SEQUENCES)
            ends[threadIdx.x * EACH + at] = end += steps[at];
    }
    __syncthreads();
}

DEVICE Place place_of(int step, const int (&ends)[MOST_SEQUENCES], const Tile* tiles) {
    int sequence = 0;
    UNROLL for (int span = MOST_SEQUENCES / 2; span > 0; span /= 2) {
        if (ends[sequence + span - 1] * UNITS <= step) sequence += span;
    }
    Place place = {tiles + sequence};
    place.enter_sequence();
    const int within = step - (ends[sequence] - place.steps) * UNITS;
    place.unit = within / place.steps, place.step = within % place.steps;
    return place;
}

// Stages the unit's token, rotated, and writes it to the cache if `key_to` is given. Returns the
// power of two by which the queries were divided to fit f16.
DEVICE float stage_token(OfWarp& own, const T* q, int heads, const T* k, const T* v, Cached* key_to,
                         Cached* value_to, CacheScales scales) {
    constexpr int TURNS = ceil_div((HEADS + 2) * HEAD_WIDTH, 32 * LANES);
    const auto place = [](int turn) { return int(32 * turn + threadIdx.x % 32) * LANES; };
    float elements[TURNS][LANES], peak = 0.0f;
    // Every lane loads something, so that the loads of all turns are under way at once.
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int row = place(turn) / HEAD_WIDTH, column = place(turn) % HEAD_WIDTH;
        own.turn.load_rotated(row < heads ? q + row * HEAD_WIDTH : k, column, elements[turn]);
        if (place(turn) - threadIdx.x % 32 * LANES + 32 * LANES > (HEADS + 1) * HEAD_WIDTH) {
            float value[LANES];
            load(v + column, value);
            UNROLL for (int lane = 0; lane < LANES; lane++) if (row > HEADS) elements[turn][lane] =
                value[lane];
        }
        UNROLL for (float& element : elements[turn]) {
            element = widen(narrow<T>(element));
            if (row < heads) peak = fmaxf(peak, fabsf(element));
        }
    }
    const u32 exponent = __reduce_max_sync(ALL_LANES, __float_as_uint(peak) >> 23);
    const float divisor = IS_FP8 ? __uint_as_float(max(exponent, 127 + 14) - 14 << 23) : 1.0f;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int row = place(turn) / HEAD_WIDTH, column = place(turn) % HEAD_WIDTH;
        if (row > HEADS + 1) continue;
        const float scale = row < HEADS ? divisor : row == HEADS ? scales.keys : scales.values;
        if (row >= HEADS && key_to)
            store_cached((row == HEADS ? key_to : value_to) + column, elements[turn], scale);
        if constexpr (IS_FP8) {
            const float inverse = __frcp_rn(scale);
            UNROLL for (float& element : elements[turn]) {
                element = row < HEADS ? element * inverse : round_to_fp8(element * inverse, 1.0f);
            }
        }
        store(reinterpret_cast<Factor*>(&own.token) + place(turn), elements[turn]);
    }
    __syncwarp();
    return divisor;
}

// Leaves `sums` for the other warps of the unit, which has `count` from warp `first` on. The last
// of them gets the whole.
DEVICE bool merge(Sums& sums, Partial* partials, u32* counters, int own, int first, int count) {
    const int lane = threadIdx.x % 32;
    const bool has_heads = Sums::head(0) < HEADS;
    const auto partial_of = [&](int warp) -> Partial& {
        return partials[2 * warp + (warp == first)];
    };
    if (has_heads) {
        auto& kept = partial_of(own).of_lane;
        kept[DEPTHS][lane] = {sums.largest[0], sums.largest[1], sums.total[0], sums.total[1]};
        UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
            const auto& mixed = sums.mixed[depth];
            kept[depth][lane] = {mixed[0], mixed[1], mixed[2], mixed[3]};
        }
    }
    __syncwarp();
    u32 earlier;
    if (lane == 0) earlier = count_arrival(&counters[first], count);
    if (__shfl_sync(ALL_LANES, earlier, 0) != count - 1) return false;
    __syncwarp();

    sums = {{NO_SCORE, NO_SCORE}};
    UNROLL_BY(2) for (int warp = first; warp < first + count && has_heads; warp++) {
        const auto& kept = partial_of(warp).of_lane;
        const float4 head = __ldcg(&kept[DEPTHS][lane]);
        const float largest[] = {head.x, head.y}, total[] = {head.z, head.w};
        float old_weight[2], new_weight[2];
        UNROLL for (int which = 0; which < 2; which++) {
            const float raised = fmaxf(sums.largest[which], largest[which]);
            old_weight[which] = weight_of(sums.largest[which], raised),
            new_weight[which] = weight_of(largest[which], raised);
            sums.largest[which] = raised;
            sums.total[which] =
                sums.total[which] * old_weight[which] + total[which] * new_weight[which];
        }
        UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
            const float4 four = __ldcg(&kept[depth][lane]);
            const float mixed[] = {four.x, four.y, four.z, four.w};
            UNROLL for (int at = 0; at < 4; at++) {
                sums.mixed[depth][at] =
                    sums.mixed[depth][at] * old_weight[at % 2] + mixed[at] * new_weight[at % 2];
            }
        }
    }
    return true;
}

// A lane has single columns, so they pass through shared memory.
DEVICE void write(const Sums& sums, Token& token, T* out, int heads, float scale,
                  const Shaping& shaping, int first_head) {
    T* const staged = reinterpret_cast<T*>(&token);
    UNROLL for (int which = 0; which < 2; which++) {
        if (Sums::head(which) >= heads) continue;
        const float factor = scale / with_sink(Head(shaping, first_head + Sums::head(which)),
                                               sums.total[which], sums.largest[which]);
        UNROLL for (int at = 0; at < 2 * DEPTHS; at++) {
            staged[Sums::head(which) * HEAD_WIDTH + Sums::column(at / 2, at % 2)] =
                narrow<T>(sums.mixed[at / 2][at % 2 * 2 + which] * factor);
        }
    }
    __syncwarp();
    for (int at = threadIdx.x % 32 * 8; at < heads * HEAD_WIDTH; at += 32 * 8)
        copy<8>(out + at, staged + at);
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) batch_decode(PARAMS) {
    let_next_kernel_start();
    const int sequences = work->decoding;
    const int blocks = gridDim.x - (is_beside ? blocks_for_prompts(*work) : 0);
    if (sequences == 0 || blockIdx.x >= blocks) return leave_early();
    __shared__ int ends[MOST_SEQUENCES];
    count_steps(ends, tiles, sequences);

    const int total = ends[MOST_SEQUENCES - 1] * UNITS;
    const int each = max(LEAST_STEPS, ceil_div(total, blocks * WARPS));
    const int warp = own_warp(), number = warp * blocks + blockIdx.x;
    int step = number * each;
    const int end = min(total, step + each);
    if (step >= end) return;

    OfWarp& own = reinterpret_cast<OfWarp*>(dynamic_shared)[warp];
    Place at = place_of(step, ends, tiles);
    Stream stream = {own.ring, keys, values, page_lists, at, end - step};
    stream.fill();
    own.turn.set<true>(at.tile.first_position);
    wait_for_earlier_kernels();

    while (true) {
        const i64 row = at.tile.first_row;
        const int position = at.tile.first_position, unit_start = step - at.step,
                  unit_end = unit_start + at.steps;
        const bool writes = at.step == 0 && at.in_group() == 0;
        const i64 offset = at.offset_of(position, page_lists);
        const float divisor =
            stage_token(own, q + row * Q_PITCH + at.first_head() * HEAD_WIDTH, at.heads(),
                        k + row * K_PITCH + at.kv_head() * HEAD_WIDTH,
                        v + row * V_PITCH + at.kv_head() * HEAD_WIDTH,
                        writes ? keys + offset : nullptr, values + offset, scales);
        Accumulator accumulator(
            own.token, IS_FP8 ? divisor * scales.keys : 1.0f, at.step == 0,
            Head(shaping, at.first_head() + min(int(threadIdx.x % 32 / 4), at.heads() - 1)),
            position);
        UNROLL_BY(1) for (int key = at.key(); step < min(end, unit_end); step++, key += KEYS) {
            accumulator.score(stream.next<false>(), key);
            accumulator.mix(stream.next<true>());
        }

        Sums sums = accumulator.finish();
        const int first = unit_start / each, count = (unit_end - 1) / each - first + 1;
        if (count == 1 || merge(sums, partials, counters, number, first, count)) {
            write(sums, own.token, out + (row * KV_HEADS * GROUP + at.first_head()) * HEAD_WIDTH,
                  at.heads(), scales.values, shaping, at.first_head());
        }
        if (step == end) return;
        at.next_unit();
        if (at.unit == 0) own.turn.set<true>(at.tile.first_position);
    }
}

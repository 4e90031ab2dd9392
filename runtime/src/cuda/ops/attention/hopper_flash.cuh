// Flash attention on Hopper's TMA.
//
// A block goes through its share of the jobs, each a tile of queries of one head. One thread feeds
// it keys and values, and each of two warpgroups has 64 of the queries. The tensor cores are kept
// busy twice over: a warpgroup weighs one step's scores while its last weights mix the values, and
// the warpgroups take turns at starting matmuls.
//
// Most steps do not look for their largest score, but weigh against that of earlier steps. Floats
// are as exact at any size, so only weights that come near overflow need the step to be done again.
//
// A head whose results are too wide for the registers is several jobs, which each score all keys
// and mix SLICE_WIDTH of the values' columns.
//
// Given: a 16-bit T, HEAD_WIDTH, SLICE_WIDTH, KV_HEADS, GROUP, KEYS in a step, STAGES, and whether
// it MULTIPLIES_BIAS, which is linear, as one more depth of the scores. The kernel has the Jobs.
// The blocks of a cluster MULTICAST the same keys and values, each fetching a part for all.

constexpr int WARPGROUPS = 2, TILE_ROWS = WARPGROUPS * WARPGROUP_ROWS;
constexpr int LINE = 8 * PER_CHUNK<T>, STRIPS = HEAD_WIDTH / LINE,
              SLICES = HEAD_WIDTH / SLICE_WIDTH;
// The most that a lane's weights of one step may add up to. It leaves the mixed values room in f32.
constexpr float MOST_WEIGHT = SAME<T, f16> ? 0x1p15f : 0x1p60f;
// The results of wider heads leave no registers for the queries, which then stay in shared memory.
constexpr bool KEEPS_QUERIES = HEAD_WIDTH <= 128;
// A bias such as ALiBi grows towards the query, so going forwards would do many steps twice.
constexpr bool GOES_BACKWARDS = IS_LINEAR_BIAS;

using P = Pair<T>;
using Keys = Line[STRIPS][KEYS];
using Values = Line[STRIPS / SLICES][KEYS];

struct Shared {
    alignas(1024) Line q[STRIPS][TILE_ROWS];
    Keys keys[STAGES];
    Values values[STAGES];
};
static_assert(sizeof(Shared) + MULTIPLIES_BIAS * sizeof(Line[KEYS]) == SHARED_BYTES &&
              THREADS == (WARPGROUPS + 1) * WARPGROUP_THREADS);

// The keys' side of a linear bias follows. Each key has its number in the step three times over.
DEVICE Line* key_numbers(Shared& shared) { return reinterpret_cast<Line*>(&shared + 1); }

DEVICE void write_key_numbers(Shared& shared) {
    for (int key = threadIdx.x; key < KEYS; key += THREADS) {
        store_chunk(&key_numbers(shared)[key][key % 8],
                    Chunk{{narrow_two<T>(key, key), narrow_two<T>(key, 0.0f)}});
        store_chunk(&key_numbers(shared)[key][key % 8 ^ 1], Chunk{});
    }
    publish_to_tensor_cores();
}

struct Rings {
    Ring<1> q;
    Ring<STAGES> keys, values;
};

// Some rows of queries, and the positions that any of them sees.
struct Job {
    int head, first_row, rows;
    int first_key, end;
    // Where the keys lie: a place in the page lists, or a row.
    int first_position, source;
    int first_column;

    DEVICE int steps() const { return ceil_div(end - first_key, KEYS); }

    DEVICE int key_at(int step) const {
        return first_key + (GOES_BACKWARDS ? steps() - 1 - step : step) * KEYS;
    }
};

// Blocks take jobs to and fro, which evens out a list that has the longest first.
template <class Jobs, class Visit>
DEVICE void each_job(const Jobs& jobs, Visit visit) {
    const int count = jobs.count() * SLICES;
    for (int round = 0; round * jobs.blocks < count; round++) {
        const int number =
            round * jobs.blocks + (round % 2 ? jobs.blocks - 1 - blockIdx.x : blockIdx.x);
        if (number >= count) return;
        Job job = jobs.at(number / SLICES);
        job.first_column = number % SLICES * SLICE_WIDTH;
        if (job.rows > 0) visit(job);
    }
}

// Keys go a step ahead of values, as they are used.
template <class Jobs>
DEVICE void feed(Shared& shared, Rings& rings, const Jobs& jobs, const TensorMap& q,
                 const TensorMap& keys, const TensorMap& values) {
    Cursor<1> q_at;
    Cursor<STAGES> keys_at, values_at;
    each_job(jobs, [&](const Job& job) {
        const auto start = [&](const TensorMap& map, auto* panels, int column, Ring<STAGES>& ring,
                               Cursor<STAGES>& at, int step) {
            constexpr int STRIPS = sizeof(*panels) / sizeof(Line[KEYS]);
            constexpr int BOXES = KEYS / MULTICAST / Jobs::BOX_ROWS;
            const int first = blockIdx.x % MULTICAST * (KEYS / MULTICAST);
            int rows[BOXES];
            UNROLL for (int box = 0; box < BOXES; box++) {
                rows[box] = jobs.row_of(job, job.key_at(step) + first + box * Jobs::BOX_ROWS);
            }
            Barrier& barrier = ring.claim(at, sizeof(*panels));
            UNROLL for (int index = 0; index < STRIPS * BOXES; index++) {
                const int strip = index % STRIPS, box = index / STRIPS;
                start_box<MULTICAST>(&panels[at.stage][strip][first + box * Jobs::BOX_ROWS], map,
                                     jobs.column_of(job) + column + strip * LINE, rows[box],
                                     barrier);
            }
            at.advance();
        };
        start(keys, shared.keys, 0, rings.keys, keys_at, 0);
        Barrier& barrier = rings.q.claim(q_at, sizeof(shared.q));
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
            start_box(shared.q[strip], q, job.head * HEAD_WIDTH + strip * LINE, job.first_row,
                      barrier);
        }
        q_at.advance();
        for (int step = 0; step < job.steps(); step++) {
            if (step + 1 < job.steps()) start(keys, shared.keys, 0, rings.keys, keys_at, step + 1);
            start(values, shared.values, job.first_column, rings.values, values_at, step);
        }
    });
}

// Among the four lanes of a quad, word `i` of lane `j` becomes word `j` of lane `i`.
DEVICE void transpose_in_quad(u32 (&words)[4]) {
    UNROLL for (int bit = 1; bit <= 2; bit++) {
        const bool is_upper = threadIdx.x & bit;
        UNROLL for (int low = 0; low < 4; low++) {
            if (low & bit) continue;
            const u32 got =
                __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[low | bit], bit);
            words[low] = is_upper ? got : words[low];
            words[low | bit] = is_upper ? words[low | bit] : got;
        }
    }
}

// Those before it are for taking turns.
DEVICE int own_barrier(int warpgroup) { return 1 + WARPGROUPS + warpgroup; }

// A lane's part of its warpgroup's work: two rows, 8 apart, which are its two `side`s.
struct Queries {
    float scores[KEYS / 8][4] = {}, mixed[SLICE_WIDTH / 8][4] = {};
    P weights[KEYS / 16][4];
    P q[KEEPS_QUERIES ? HEAD_WIDTH / 16 : 1][4], slopes[1][4] = {};
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {}, decay[2];

    static DEVICE int row_of(int side) {
        return threadIdx.x / 32 * 16 + 8 * side + threadIdx.x % 32 / 4;
    }

    DEVICE void load(const Shared& shared) {
        const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
        UNROLL for (int depth = 0; depth < KEEPS_QUERIES * HEAD_WIDTH / 16; depth++) {
            const int chunk = (depth % 4 * 2 + lane / 16) ^ row % 8;
            load_fragments<false>(q[depth],
                                  reinterpret_cast<const T*>(&shared.q[depth / 4][row][chunk]));
        }
    }

    // Each is the sum of three numbers of T, which together are as exact as f32.
    DEVICE void set_slopes(const Head& head, const Job& job) {
        UNROLL for (int side = 0; side < 2; side++) {
            constexpr float FAR = 1 << 16;
            const float query = job.first_position + row_of(side);
            const float slope =
                (linear_bias(head, query, query + FAR) - linear_bias(head, query, query)) / FAR;
            const float rest = slope - widen(narrow<T>(slope)),
                        last = rest - widen(narrow<T>(rest));
            slopes[0][side] = threadIdx.x % 4 == 0   ? P::of(slope, rest)
                              : threadIdx.x % 4 == 1 ? P::of(last, 0.0f)
                                                     : P{};
        }
    }

    DEVICE void start_scoring(Shared& shared, int stage) {
        const Keys& keys = shared.keys[stage];
        pin(scores);
        if constexpr (KEEPS_QUERIES) pin(q);
        if constexpr (MULTIPLIES_BIAS) pin(slopes);
        begin_products();
        // A descriptor counts in chunks.
        UNROLL for (int depth = 0; depth < HEAD_WIDTH / 16; depth++) {
            const u64 lines = describe_lines(keys[0]) + depth / 4 * KEYS * 8 + depth % 4 * 2;
            if constexpr (KEEPS_QUERIES) {
                start_wgmma<false>(scores, q[depth], lines, depth > 0);
            } else {
                const u64 own = describe_lines(shared.q[0] + own_warpgroup() * WARPGROUP_ROWS);
                start_wgmma(scores, own + depth / 4 * TILE_ROWS * 8 + depth % 4 * 2, lines,
                            depth > 0);
            }
        }
        if constexpr (MULTIPLIES_BIAS)
            start_wgmma<false>(scores, slopes[0], describe_lines(key_numbers(shared)), true);
        end_product_group();
    }

    DEVICE void start_mixing(const Values& values, bool adds) {
        pin(mixed);
        pin(weights);
        begin_products();
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            start_wgmma<true>(mixed, weights[key / 16], describe_lines(values[0], KEYS) + key * 8,
                              adds || key > 0);
        }
        end_product_group();
    }

    // For the positions from `key` on. `base` is the rest of a bias that the tensor cores have
    // added.
    DEVICE void shape(const Job& job, const Head& head, int key, float (&base)[2]) {
        pin(scores);
        // Converting each position would keep the unit busy that the exponentials need.
        const float first_query = job.first_position + row_of(0),
                    first_key = key + threadIdx.x % 4 * 2;
        UNROLL for (int side = 0; side < 2; side++) base[side] =
            MULTIPLIES_BIAS ? linear_bias(head, first_query + 8 * side, key) : 0.0f;
        UNROLL for (int index = 0; index < KEYS / 2 && !MULTIPLIES_BIAS; index++) {
            float& score = scores[index / 4][index % 4];
            score = score_of(head, score, first_query + index % 4 / 2 * 8,
                             first_key + (index / 4 * 8 + index % 2));
        }
    }

    // Turns scores into weights, still in f32.
    DEVICE void exponentiate(const float (&base)[2], float (&sums)[2]) {
        UNROLL for (int index = 0; index < KEYS / 2; index++) {
            const int side = index % 4 / 2;
            float& score = scores[index / 4][index % 4];
            const float shift = MULTIPLIES_BIAS ? base[side] - largest[side] : -largest[side];
            score = power_of_two(fmaf(score, TO_EXPONENT, shift * TO_EXPONENT));
            sums[side] += score;
        }
        pin(scores);
    }

    // For a step that hides nothing. If it fails for any of the warpgroup, the scores are lost.
    DEVICE bool try_weighing(const Job& job, const Head& head, int key, int warpgroup) {
        float base[2], sums[2] = {};
        shape(job, head, key, base);
        exponentiate(base, sums);
        if (!holds_for_all<WARPGROUP_THREADS>(own_barrier(warpgroup),
                                              sums[0] + sums[1] <= MOST_WEIGHT)) {
            return false;
        }
        UNROLL for (int side = 0; side < 2; side++) total[side] += sums[side];
        return true;
    }

    // Raises the largest score first, so the mixed values must then be rescaled.
    template <class Jobs>
    DEVICE void weigh(const Jobs& jobs, const Job& job, const Head& head, int key) {
        float base[2];
        shape(job, head, key, base);
        if (jobs.hides_some(job, key)) {
            UNROLL for (int index = 0; index < KEYS / 2; index++) {
                const int seen = key + index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
                if (jobs.hides(job, row_of(index % 4 / 2), seen)) {
                    scores[index / 4][index % 4] = -infinity();
                }
            }
        }
        UNROLL for (int side = 0; side < 2; side++) {
            float raised = NO_SCORE;
            UNROLL for (int index = 0; index < KEYS / 4; index++) {
                raised = fmaxf(raised, scores[index / 2][2 * side + index % 2]);
            }
            raised = across_lanes<4>(fmaxf(raised + base[side], largest[side]), Largest());
            decay[side] = weight_of(largest[side], raised);
            largest[side] = raised;
            total[side] *= decay[side];
        }
        exponentiate(base, total);
    }

    DEVICE void round_weights() {
        UNROLL for (int pair = 0; pair < KEYS / 4; pair++) {
            const float* score = &scores[pair / 2][pair % 2 * 2];
            weights[pair / 4][pair % 4] = P::of(score[0], score[1]);
        }
    }

    DEVICE void rescale() {
        pin(mixed);
        UNROLL for (int index = 0; index < SLICE_WIDTH / 2; index++) {
            mixed[index / 4][index % 4] *= decay[index % 4 / 2];
        }
    }

    DEVICE void write(T* out, const Job& job, const Head& shaper) {
        pin(mixed);
        UNROLL for (int side = 0; side < 2; side++) {
            const float scale =
                1.0f / with_sink(shaper, across_lanes<4>(total[side], Sum()), largest[side]);
            const i64 row = job.first_row + row_of(side);
            T* const head =
                out + (row * KV_HEADS * GROUP + job.head) * HEAD_WIDTH + job.first_column;
            UNROLL for (int first = 0; first < SLICE_WIDTH / 8; first += 4) {
                u32 words[4];
                UNROLL for (int word = 0; word < 4; word++) {
                    const float* sums = &mixed[first + word][2 * side];
                    words[word] = narrow_two<T>(sums[0] * scale, sums[1] * scale);
                }
                transpose_in_quad(words);
                if (row_of(side) >= job.rows) continue;
                __stwb(reinterpret_cast<uint4*>(head) + first + threadIdx.x % 4,
                       uint4{words[0], words[1], words[2], words[3]});
            }
        }
    }
};

DEVICE void wait_for_turn(int warpgroup) { meet_at<WARPGROUPS * WARPGROUP_THREADS>(1 + warpgroup); }

DEVICE void pass_turn(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(WARPGROUPS * WARPGROUP_THREADS)
                 : "memory");
}

// Anything may lie past the last position, and a weight of 0 does not undo a NaN.
DEVICE void clear_from(int count, Values& values, int warpgroup) {
    for (int at = 8 * count + threadIdx.x % WARPGROUP_THREADS; at < 8 * KEYS;
         at += WARPGROUP_THREADS) {
        UNROLL for (auto& strip : values) store_chunk(&strip[at / 8][at % 8], Chunk{});
    }
    publish_to_tensor_cores();
    meet_at<WARPGROUP_THREADS>(own_barrier(warpgroup));
}

template <class Jobs>
DEVICE void attend(Shared& shared, Rings& rings, const Jobs& jobs, int warpgroup, T* out,
                   const Shaping& shaping) {
    Cursor<1> q_at;
    Cursor<STAGES> keys_at, values_at;
    if (warpgroup == 1) pass_turn(warpgroup);
    each_job(jobs, [&](const Job& job) {
        Queries queries;
        const Head head(shaping, job.head);
        if constexpr (MULTIPLIES_BIAS) queries.set_slopes(head, job);
        rings.q.wait(q_at);
        queries.load(shared);
        rings.keys.wait(keys_at);
        wait_for_turn(warpgroup);
        queries.start_scoring(shared, keys_at.stage);
        pass_turn(warpgroup);
        wait_for_products<0>();
        if constexpr (KEEPS_QUERIES) rings.q.release(q_at);
        rings.keys.release<MULTICAST>(keys_at);
        queries.weigh(jobs, job, head, job.key_at(0));
        queries.round_weights();
        const auto clear_end = [&] {
            rings.values.wait(values_at);
            const int count = (job.end - job.first_key) % KEYS;
            if (count > 0) clear_from(count, shared.values[values_at.stage], warpgroup);
        };
        if constexpr (GOES_BACKWARDS) clear_end();

        UNROLL_BY(1) for (int step = 1; step < job.steps(); step++) {
            rings.keys.wait(keys_at);
            wait_for_turn(warpgroup);
            queries.start_scoring(shared, keys_at.stage);
            rings.values.wait(values_at);
            queries.start_mixing(shared.values[values_at.stage], step > 1);
            pass_turn(warpgroup);
            wait_for_products<1>();
            const int key = job.key_at(step);
            bool raises = jobs.hides_some(job, key);
            if (!raises && !queries.try_weighing(job, head, key, warpgroup)) {
                queries.start_scoring(shared, keys_at.stage);
                wait_for_products<0>();
                raises = true;
            }
            rings.keys.release<MULTICAST>(keys_at);
            if (raises) queries.weigh(jobs, job, head, key);
            wait_for_products<0>();
            pin(queries.weights);
            rings.values.release<MULTICAST>(values_at);
            queries.round_weights();
            if (raises) queries.rescale();
        }

        if constexpr (!KEEPS_QUERIES) rings.q.release(q_at);
        GOES_BACKWARDS ? rings.values.wait(values_at) : clear_end();
        queries.start_mixing(shared.values[values_at.stage], job.steps() > 1);
        wait_for_products<0>();
        rings.values.release<MULTICAST>(values_at);
        queries.write(out, job, head);
    });
}

template <class Jobs>
DEVICE void run_jobs(const Jobs& jobs, const TensorMap& q, const TensorMap& keys,
                     const TensorMap& values, T* out, const Shaping& shaping) {
    extern __shared__ Shared aligned_shared[];
    __shared__ Rings rings;
    if (threadIdx.x == WARPGROUPS * WARPGROUP_THREADS)
        q.prefetch(), keys.prefetch(), values.prefetch();
    if constexpr (MULTIPLIES_BIAS) write_key_numbers(aligned_shared[0]);
    rings.q.set_up(4 * WARPGROUPS);
    rings.keys.set_up(4 * WARPGROUPS * MULTICAST);
    rings.values.set_up(4 * WARPGROUPS * MULTICAST);
    __syncthreads();
    if constexpr (MULTICAST > 1) meet_cluster<false>();
    wait_for_earlier_kernels();
    // No sooner, so that the GEMVs of `last_wave.rs` need not wait.
    let_next_kernel_start();

    const int warpgroup = own_warpgroup();
    if (warpgroup == WARPGROUPS) {
        give_up_registers();
        if (is_feeder<WARPGROUPS>()) feed(aligned_shared[0], rings, jobs, q, keys, values);
    } else {
        take_registers();
        attend(aligned_shared[0], rings, jobs, warpgroup, out, shaping);
        // Others may still be arriving at this block's barriers.
        if constexpr (MULTICAST > 1) meet_cluster<false>();
    }
}

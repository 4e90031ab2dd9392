// Absorbed latent attention on Hopper, where a token has enough heads to fill the rows of a wgmma.
//
// A block has 64 heads of one token, over one split of its positions, and one thread feeds it a
// page at a time. Each of two warpgroups scores the whole page and mixes half of the latent's
// columns, so they never wait for each other.
//
// Given: a 16-bit T, STAGES, and DECODES if only a sequence's last page is written in this step.

constexpr int WARPGROUPS = 2, LINE = 8 * PER_CHUNK<T>;
constexpr int VALUE_STRIPS = VALUE_WIDTH / LINE, OWN_COLUMNS = VALUE_WIDTH / WARPGROUPS;
constexpr int HEAD_TILES = ceil_div(HEADS, WARPGROUP_ROWS);
static_assert(KEYS == PAGE_TOKENS && KEYS == WARPGROUP_ROWS && HEAD_WIDTH == LINE &&
              OWN_COLUMNS % LINE == 0);

using P = Pair<T>;
// The latent's columns, and then the rotary key's.
using Panel = Line[VALUE_STRIPS + 1][KEYS];

struct Shared {
    alignas(1024) Panel q;
    Panel pages[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void start_panel(Panel& to, const TensorMap& wide, const TensorMap& rotary, int row,
                        Barrier& barrier) {
    UNROLL for (int strip = 0; strip < VALUE_STRIPS; strip++)
        start_box(to[strip], wide, strip * LINE, row, barrier);
    start_box(to[VALUE_STRIPS], rotary, 0, row, barrier);
}

// A lane's two heads, which are 8 apart.
struct Heads {
    float scores[KEYS / 8][4] = {}, mixed[OWN_COLUMNS / 8][4] = {};
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

    DEVICE void score(const Panel& q, const Panel& page) {
        pin(scores);
        begin_products();
        // A descriptor counts in chunks.
        UNROLL for (int depth = 0; depth < 4 * (VALUE_STRIPS + 1); depth++) {
            const int chunks = depth / 4 * KEYS * 8 + depth % 4 * 2;
            start_wgmma(scores, describe_lines(q) + chunks, describe_lines(page) + chunks,
                        depth > 0);
        }
        end_product_group();
        wait_for_products<0>();
        pin(scores);
    }

    // Only the first `count` positions of the page exist.
    DEVICE void mix(const Line (*values)[KEYS], int count) {
        P weights[KEYS / 16][4];
        UNROLL for (int side = 0; side < 2; side++) {
            float raised = largest[side];
            UNROLL for (int index = 0; index < KEYS / 4; index++) {
                float& score = scores[index / 2][2 * side + index % 2];
                if (index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2 >= count) score = -infinity();
                raised = fmaxf(raised, score);
            }
            raised = across_lanes<4>(raised, Largest());
            const float decay = weight_of(largest[side], raised);
            largest[side] = raised;
            total[side] *= decay;
            UNROLL for (int pair = 0; pair < KEYS / 8; pair++) {
                const float first = weight_of(scores[pair][2 * side], raised),
                            second = weight_of(scores[pair][2 * side + 1], raised);
                total[side] += first + second;
                weights[pair / 2][pair % 2 * 2 + side] = P::of(first, second);
            }
            UNROLL for (int index = 0; index < OWN_COLUMNS / 4; index++)
                mixed[index / 2][2 * side + index % 2] *= decay;
        }
        pin(mixed);
        pin(weights);
        begin_products();
        UNROLL for (int key = 0; key < KEYS; key += 16) start_wgmma<true>(
            mixed, weights[key / 16], describe_lines(values, KEYS) + key * 8, true);
        end_product_group();
        wait_for_products<0>();
        pin(mixed);
        pin(weights);
    }

    // To the result if there is one split, and else to the warp's partial.
    DEVICE void write(T* first_head, int heads, Partial& partial, int first_column) {
        first_column += threadIdx.x % 4 * 2;
        UNROLL for (int side = 0; side < 2; side++) {
            const int head = threadIdx.x % 32 / 4 + 8 * side;
            const float sum = across_lanes<4>(total[side], Sum()), scale = 1.0f / sum;
            if (head >= heads) continue;
            if (gridDim.y > 1 && first_column == 0)
                partial.largest[head] = largest[side], partial.total[head] = sum;
            UNROLL for (int fragment = 0; fragment < OWN_COLUMNS / 8; fragment++) {
                const int column = first_column + 8 * fragment;
                const float2 sums = {mixed[fragment][2 * side], mixed[fragment][2 * side + 1]};
                if (gridDim.y > 1) {
                    *reinterpret_cast<float2*>(&partial.mixed[head][column]) = sums;
                } else {
                    *reinterpret_cast<u32*>(first_head + head * VALUE_WIDTH + column) =
                        narrow_two<T>(sums.x * scale, sums.y * scale);
                }
            }
        }
    }
};

// A cache may hold anything past the last position, and a weight of 0 does not undo a NaN.
DEVICE void clear_from(int count, Line (*values)[KEYS], int warpgroup) {
    for (int at = 8 * count + threadIdx.x % WARPGROUP_THREADS; at < 8 * KEYS;
         at += WARPGROUP_THREADS) {
        UNROLL for (int strip = 0; strip < OWN_COLUMNS / LINE; strip++)
            store_chunk(&values[strip][at / 8][at % 8], Chunk{});
    }
    publish_to_tensor_cores();
    meet_at<WARPGROUP_THREADS>(1 + warpgroup);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_mla(PARAMS) {
    let_next_kernel_start();
    extern __shared__ Shared aligned_shared[];
    Shared& shared = aligned_shared[0];
    __shared__ Ring<STAGES> ring;
    __shared__ Ring<1> queries;
    const int token = blockIdx.x / HEAD_TILES,
              first_head = blockIdx.x % HEAD_TILES * WARPGROUP_ROWS;
    const int first_page = first_pages[token], count = count_of(positions[token]);
    const int length = split_length(count, gridDim.y), start = blockIdx.y * length,
              end = min(count, start + length);
    if (first_page < 0 || start >= end) return leave_early();
    ring.set_up(4 * WARPGROUPS);
    queries.set_up(4 * WARPGROUPS);
    __syncthreads();

    const int warpgroup = own_warpgroup();
    Cursor<STAGES> at;
    if (warpgroup == WARPGROUPS) {
        give_up_registers();
        if (!is_feeder<WARPGROUPS>()) return;
        absorbed.prefetch(), q.prefetch();
        int key = start;
        const auto start_pages = [&](int until) {
            for (; key < until; key += KEYS, at.advance()) {
                const int row = cache_row(page_lists[first_page + key / KEYS], 0, 0);
                start_panel(shared.pages[at.stage], latents, keys, row,
                            ring.claim(at, sizeof(Panel)));
            }
        };
        if (DECODES) start_pages(min(min(end, start + STAGES * KEYS), (count - 1) / KEYS * KEYS));
        wait_for_earlier_kernels();
        start_panel(shared.q, absorbed, q, token * HEADS + first_head,
                    queries.claim({}, sizeof(Panel)));
        start_pages(end);
    } else {
        take_registers();
        wait_for_earlier_kernels();
        Heads heads;
        queries.wait({});
        UNROLL_BY(1) for (int key = start; key < end; key += KEYS) {
            ring.wait(at);
            Line(*const values)[KEYS] = shared.pages[at.stage] + warpgroup * OWN_COLUMNS / LINE;
            if (end - key < KEYS) clear_from(end - key, values, warpgroup);
            heads.score(shared.q, shared.pages[at.stage]);
            heads.mix(values, end - key);
            ring.release(at);
        }
        const int head = first_head + threadIdx.x / 32 % 4 * BLOCK_HEADS;
        Partial& partial =
            partials[(i64(token) * HEAD_BLOCKS + head / BLOCK_HEADS) * gridDim.y + blockIdx.y];
        heads.write(out + (i64(token) * HEADS + head) * VALUE_WIDTH, HEADS - head, partial,
                    warpgroup * OWN_COLUMNS);
    }
}

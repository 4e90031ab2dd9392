// One warp's attention of one token's heads over panels of cached positions; see `batch_decode.cu`.
//
// Scores are `Q K^T`, which leaves head `h` with quad `h`. Results are `V^T P^T`, which takes the
// weights as they lie, and leaves heads `2 m` and `2 m + 1` with member `m` of each quad.

// FP8 becomes f16 in one instruction, so with such a cache the tensor cores multiply f16.
template <bool>
struct FactorOf {
    using Type = T;
};
template <>
struct FactorOf<true> {
    using Type = f16;
};
using Factor = FactorOf<IS_FP8>::Type;
using P = Pair<Factor>;

constexpr int ROW_CHUNKS = HEAD_WIDTH * sizeof(Cached) / 16, PANEL_CHUNKS = KEYS * ROW_CHUNKS;
constexpr int DEPTHS = HEAD_WIDTH / 16;

// The keys or the values of KEYS positions, swizzled for `ldmatrix`.
struct Panel {
    Chunk chunks[PANEL_CHUNKS];

    static DEVICE int swizzled(int chunk) {
        return chunk ^ (chunk / max(ROW_CHUNKS, 8) % min(ROW_CHUNKS, 8));
    }

    // Positions from `count` on become zeros, since the cache may hold anything there.
    DEVICE void start_loading(const Cached* first, int count) {
        // The shuffle hides from the compiler that the address is the same for the whole warp.
        const u32 hidden = __shfl_sync(ALL_LANES, shared_address(chunks), threadIdx.x % 32);
        Chunk* const to = static_cast<Chunk*>(__cvta_shared_to_generic(hidden));
        UNROLL for (int turn = 0; turn < PANEL_CHUNKS / 32; turn++) {
            const int chunk = 32 * turn + threadIdx.x % 32;
            start_streaming_copy(to + swizzled(chunk),
                                 reinterpret_cast<const Chunk*>(first) + chunk,
                                 chunk < count * ROW_CHUNKS);
        }
    }

    // Each lane names a row of one of the four fragments.
    template <bool TRANSPOSED>
    DEVICE void load(P (&fragments)[4], int key, int chunk) const {
        load_fragments<TRANSPOSED>(fragments, reinterpret_cast<const Factor*>(
                                                  &chunks[swizzled(key * ROW_CHUNKS + chunk)]));
    }
};

DEVICE P expanded(u32 two_values) {
    u32 bits = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(u16(two_values)));
#endif
    return {bits};
}

// The new token. An FP8 cache's scales are left out of its key and value.
struct Token {
    alignas(16) Factor q[HEADS][HEAD_WIDTH];
    Factor k[HEAD_WIDTH], v[HEAD_WIDTH];
};

// What a lane knows of its two heads, before the division by `total`.
struct Sums {
    float largest[2], total[2], mixed[DEPTHS][4];

    // The column of `mixed[depth][2 * side + head]`.
    static DEVICE int column(int depth, int side) {
        const int quad = threadIdx.x % 32 / 4;
        return 16 * depth + (IS_FP8 ? 2 * quad + side : 8 * side + quad);
    }

    static DEVICE int head(int which) { return threadIdx.x % 4 * 2 + which; }
};

struct Accumulator {
    P q[DEPTHS][2];
    // From the product of `q` and a cached key to that of the real ones.
    float to_dot;
    // That of the quad, and its position.
    Head head;
    int query;
    float largest = NO_SCORE, total = 0.0f, mixed[DEPTHS][4] = {};
    P weights[KEYS / 8];

    // A lane's pairs of one depth of a head, in the order in which `ldmatrix` gives those of a key.
    static DEVICE P pair_of(const Factor* head, int depth, int half) {
        const int member = threadIdx.x % 4;
        return *reinterpret_cast<const P*>(
            head + 16 * depth + (IS_FP8 ? 4 * member + 2 * half : 8 * half + 2 * member));
    }

    DEVICE void add_dots(float (&dots)[4], int depth, P key, P deeper) const {
        const P rows[] = {q[depth][0], P{}, q[depth][1], P{}};
        mma(dots, rows, key, deeper);
    }

    DEVICE Accumulator(const Token& token, float to_dot, bool sees_itself, const Head& head,
                       int query)
        : to_dot(to_dot), head(head), query(query) {
        const int quad = threadIdx.x % 32 / 4;
        UNROLL for (int at = 0; at < 2 * DEPTHS; at++) {
            q[at / 2][at % 2] = pair_of(token.q[min(quad, HEADS - 1)], at / 2, at % 2);
            if (quad >= HEADS) q[at / 2][at % 2] = P{};
        }
        if (!sees_itself) return;
        float dots[4] = {};
        UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
            add_dots(dots, depth, pair_of(token.k, depth, 0), pair_of(token.k, depth, 1));
            UNROLL for (int at = 0; at < 4; at++) mixed[depth][at] =
                widen(token.v[Sums::column(depth, at / 2)]);
        }
        largest = own_score(head, dots[0] * to_dot, query);
        total = threadIdx.x % 4 == 0;
    }

    static DEVICE float of_head(float of_quad, int which) {
        return __shfl_sync(ALL_LANES, of_quad, 4 * Sums::head(which));
    }

    // Weighs the visible positions of a panel that starts at `first`.
    DEVICE void score(const Panel& keys, int first) {
        const int lane = threadIdx.x % 32, from = first_visible(query) - first, to = query - first;
        // Two sums for each eight keys, so that no product waits for the last.
        float dots[KEYS / 8][2][4] = {};
        UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 4) {
            UNROLL for (int run = 0; run < KEYS / 8; run++) {
                P four[4];
                keys.load<false>(four, 8 * run + lane % 8, chunk + lane / 8);
                UNROLL for (int at = 0; at < (IS_FP8 ? 4 : 2); at++) {
                    if constexpr (IS_FP8) {
                        add_dots(dots[run][at % 2], chunk + at, expanded(four[at].bits),
                                 expanded(four[at].bits >> 16));
                    } else {
                        add_dots(dots[run][at], chunk / 2 + at, four[2 * at], four[2 * at + 1]);
                    }
                }
            }
        }

        float scores[KEYS / 4], raised = largest;
        UNROLL for (int at = 0; at < KEYS / 4; at++) {
            const int key = at / 2 * 8 + lane % 4 * 2 + at % 2;
            const float dot = (dots[at / 2][0][at % 2] + dots[at / 2][1][at % 2]) * to_dot;
            scores[at] = (WINDOW == 0 || key >= from) && key < to
                             ? score_of(head, dot, query, first + key)
                             : -infinity();
            raised = fmaxf(raised, scores[at]);
        }
        if (__any_sync(ALL_LANES, raised > largest)) {
            raised = across_lanes<4>(raised, Largest());
            const float decay = weight_of(largest, raised),
                        decays[] = {of_head(decay, 0), of_head(decay, 1)};
            largest = raised;
            total *= decay;
            UNROLL for (int at = 0; at < 4 * DEPTHS; at++) mixed[at / 4][at % 4] *= decays[at % 2];
        }
        UNROLL for (int run = 0; run < KEYS / 8; run++) {
            const float first = weight_of(scores[2 * run], largest),
                        second = weight_of(scores[2 * run + 1], largest);
            total += first + second;
            weights[run] = P::of(first, second);
        }
    }

    DEVICE void mix(const Panel& values) {
        const int lane = threadIdx.x % 32;
        UNROLL for (int run = 0; run < KEYS / 8; run += 2) {
            UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
                P four[4];
                values.load<true>(four, 8 * (run + lane / 16) + lane % 8, chunk + lane / 8 % 2);
                if constexpr (IS_FP8) {
                    // A word has two columns of two positions, and a pair needs one column of both.
                    UNROLL for (int side = 0; side < 2; side++) {
                        const u32 near = __byte_perm(four[side].bits, 0, 0x3120),
                                  far = __byte_perm(four[2 + side].bits, 0, 0x3120);
                        const P columns[] = {expanded(near), expanded(near >> 16), expanded(far),
                                             expanded(far >> 16)};
                        mma(mixed[chunk + side], columns, weights[run], weights[run + 1]);
                    }
                } else {
                    mma(mixed[chunk / 2], four, weights[run], weights[run + 1]);
                }
            }
        }
    }

    DEVICE Sums finish() const {
        const float whole = across_lanes<4>(total, Sum());
        Sums sums = {{of_head(largest, 0), of_head(largest, 1)},
                     {of_head(whole, 0), of_head(whole, 1)}};
        UNROLL for (int at = 0; at < 4 * DEPTHS; at++) sums.mixed[at / 4][at % 4] =
            mixed[at / 4][at % 4];
        return sums;
    }
};

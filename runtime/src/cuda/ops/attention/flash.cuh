// What the flash kernels share.
//
// A block serves one head of one tile of queries. It copies the next KEYS keys and values into
// shared memory while it works on the current ones. A warp keeps BANDS bands of 16 queries, and
// their running softmax, in registers.
//
// Given: a Panel, THREADS, RESIDENT_BLOCKS, BANDS, KEYS, GROUP query heads for each key head,
// Q_PITCH, TAIL_WIDTH, Q_TAIL_PITCH, PADDED_WIDTH, PADDED_VALUE_WIDTH, and PAIRED if two elements
// of a query can be read at once.

constexpr int CHUNK = PER_CHUNK<T>;
constexpr int WARP_ROWS = 16 * BANDS;
constexpr int DEPTHS = PADDED_WIDTH / 16, VALUE_FRAGMENTS = PADDED_VALUE_WIDTH / 8;
constexpr bool GATHERED = TAIL_WIDTH > 0;
constexpr int OWN_WIDTH = HEAD_WIDTH - TAIL_WIDTH;

using P = Pair<T>;
using Keys = Panel<PADDED_WIDTH>;
using Values = Panel<PADDED_VALUE_WIDTH>;

// Visits the key and the column of each of the thread's chunks of a panel.
template <int WIDTH, class Visit>
DEVICE void each_chunk(Visit visit) {
    UNROLL for (int first = 0; first < KEYS * WIDTH; first += THREADS * CHUNK) {
        const u32 at = first + threadIdx.x * CHUNK;
        if (KEYS * WIDTH % (THREADS * CHUNK) != 0 && at >= KEYS * WIDTH) break;
        visit(at / WIDTH, at % WIDTH);
    }
}

// Positions from `count` on become zeros, since the cache may hold anything there.
template <int STORED, int WIDTH, class Place>
DEVICE void start_filling(Panel<WIDTH>& panel, int count, Place place) {
    each_chunk<WIDTH>([&](int key, int column) {
        start_cached_copy(panel.chunk_at(key, column), place(key, column < STORED ? column : 0),
                          key < count && column < STORED);
    });
}

template <int WIDTH>
DEVICE void finish_filling(Panel<WIDTH>& panel, float scale) {
    each_chunk<WIDTH>(
        [&](int key, int column) { finish_cached_copy(panel.chunk_at(key, column), scale); });
}

DEVICE P load_pair(const T* row, const T* tail, int column) {
    if (column >= HEAD_WIDTH) return P{};
    const T* const at = GATHERED && column >= OWN_WIDTH ? tail + column - OWN_WIDTH : row + column;
    if constexpr (PAIRED) return *reinterpret_cast<const P*>(at);
    return P::of(widen(at[0]), column + 1 < HEAD_WIDTH ? widen(at[1]) : 0.0f);
}

DEVICE void store_pair(T* row, int column, float first, float second) {
    if (column >= VALUE_WIDTH) return;
    if constexpr (PAIRED) {
        *reinterpret_cast<P*>(row + column) = P::of(first, second);
    } else {
        row[column] = narrow<T>(first);
        if (column + 1 < VALUE_WIDTH) row[column + 1] = narrow<T>(second);
    }
}

// One warp's queries. Of each band a lane holds two rows, 8 apart: its two `side`s.
struct Queries {
    P q[BANDS][DEPTHS][4];
    float scores[BANDS][KEYS / 8][4];
    float mixed[BANDS][VALUE_FRAGMENTS][4] = {};
    float largest[BANDS][2], total[BANDS][2] = {};

    static DEVICE int row_of(int band, int side) {
        return 16 * band + 8 * side + threadIdx.x % 32 / 4;
    }
    static DEVICE int column_of(int fragment) { return 8 * fragment + threadIdx.x % 4 * 2; }

    DEVICE Queries(const T* first_row, const T* first_tail, int rows) {
        UNROLL for (int band = 0; band < BANDS; band++) {
            UNROLL for (int side = 0; side < 2; side++) {
                const int row = row_of(band, side);
                largest[band][side] = NO_SCORE;
                UNROLL for (int fragment = 0; fragment < 2 * DEPTHS; fragment++) {
                    q[band][fragment / 2][fragment % 2 * 2 + side] =
                        row < rows
                            ? load_pair(first_row + i64(row) * Q_PITCH,
                                        first_tail + i64(row) * Q_TAIL_PITCH, column_of(fragment))
                            : P{};
                }
            }
        }
    }

    template <class Visit>
    DEVICE void each_score(Visit visit) {
        UNROLL for (int band = 0; band < BANDS; band++) {
            UNROLL for (int fragment = 0; fragment < KEYS / 8; fragment++) {
                UNROLL for (int index = 0; index < 4; index++) {
                    visit(scores[band][fragment][index], row_of(band, index / 2),
                          column_of(fragment) + index % 2);
                }
            }
        }
    }

    // `query` and `key` are the positions of the first row and the first column.
    DEVICE void score(const Keys& keys, const Head& head, int query, int key) {
        each_score([](float& score, int, int) { score = 0.0f; });
        keys.score(scores, q);
        each_score([&](float& score, int row, int column) {
            score = score_of(head, score, query + row, key + column);
        });
    }

    // Turns the scores into weights, and rescales what has been mixed so far to match.
    DEVICE void weigh() {
        UNROLL for (int band = 0; band < BANDS; band++) {
            UNROLL for (int side = 0; side < 2; side++) {
                float raised = largest[band][side];
                UNROLL for (auto& score : scores[band]) {
                    raised = fmaxf(raised, fmaxf(score[2 * side], score[2 * side + 1]));
                }
                raised = across_lanes<4>(raised, Largest());
                const float decay = weight_of(largest[band][side], raised),
                            shift = -raised * TO_EXPONENT;
                largest[band][side] = raised;
                total[band][side] *= decay;
                UNROLL for (int index = 2 * side; index < 2 * side + 2; index++) {
                    UNROLL for (auto& score : scores[band]) {
                        score[index] = power_of_two(fmaf(score[index], TO_EXPONENT, shift));
                        total[band][side] += score[index];
                    }
                    UNROLL for (auto& sums : mixed[band]) sums[index] *= decay;
                }
            }
        }
    }

    DEVICE void mix(const Values& values) {
        P weights[BANDS][KEYS / 16][4];
        UNROLL for (int band = 0; band < BANDS; band++) {
            UNROLL for (int pair = 0; pair < KEYS / 4; pair++) {
                const float* score = &scores[band][pair / 2][pair % 2 * 2];
                weights[band][pair / 4][pair % 4] = P::of(score[0], score[1]);
            }
        }
        values.mix(mixed, weights);
    }

    DEVICE void write(T* first_row, int rows, const Head& head) {
        UNROLL for (int band = 0; band < BANDS; band++) {
            UNROLL for (int side = 0; side < 2; side++) {
                const float scale =
                    1.0f /
                    with_sink(head, across_lanes<4>(total[band][side], Sum()), largest[band][side]);
                const i64 row = row_of(band, side);
                if (row >= rows) continue;
                UNROLL for (int fragment = 0; fragment < VALUE_FRAGMENTS; fragment++) {
                    const float (&sums)[4] = mixed[band][fragment];
                    store_pair(first_row + row * KV_HEADS * GROUP * VALUE_WIDTH,
                               column_of(fragment), sums[2 * side] * scale,
                               sums[2 * side + 1] * scale);
                }
            }
        }
    }
};

// The keys or values that flash attention holds in shared memory, and its two matmuls with them,
// for any GPU and type. Each warp multiplies by itself.
//
// Given: T, BANDS, KEYS.

// The queries whose warps multiply together.
constexpr int WARPGROUP_ROWS = 16 * BANDS;

template <int WIDTH>
struct Panel {
    static constexpr int DEPTHS = WIDTH / 16;

    // The padding puts consecutive rows into different banks.
    alignas(16) T rows[KEYS][WIDTH + 8];

    DEVICE T* chunk_at(int key, int column) { return &rows[key][column]; }

    // Called between this thread's copies and the barrier.
    static DEVICE void publish() {}

    // `scores += q * keys^T`
    DEVICE void score(float (&scores)[BANDS][KEYS / 8][4],
                      const Pair<T> (&q)[BANDS][DEPTHS][4]) const {
        const int lane = threadIdx.x % 32;
        UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                Pair<T> k[4];
                load_fragments<false>(
                    k, &rows[key + lane / 16 * 8 + lane % 8][16 * depth + lane / 8 % 2 * 8]);
                UNROLL for (int band = 0; band < BANDS; band++) {
                    mma(scores[band][key / 8], q[band][depth], k[0], k[1]);
                    mma(scores[band][key / 8 + 1], q[band][depth], k[2], k[3]);
                }
            }
        }
    }

    // `mixed += weights * values`
    DEVICE void mix(float (&mixed)[BANDS][2 * DEPTHS][4],
                    const Pair<T> (&weights)[BANDS][KEYS / 16][4]) const {
        const int lane = threadIdx.x % 32;
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
                Pair<T> v[4];
                load_fragments<true>(v, &rows[key + lane % 16][16 * depth + lane / 16 * 8]);
                UNROLL for (int band = 0; band < BANDS; band++) {
                    mma(mixed[band][2 * depth], weights[band][key / 16], v[0], v[1]);
                    mma(mixed[band][2 * depth + 1], weights[band][key / 16], v[2], v[3]);
                }
            }
        }
    }
};

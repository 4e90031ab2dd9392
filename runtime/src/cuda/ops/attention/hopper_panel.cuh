// What `panel.cuh` offers, on Hopper's wgmma: four warps multiply together, and the tensor cores
// read shared memory themselves. Registers hold the same fragments as for `mma`.
//
// Given: a 16-bit T, one band, and 64 KEYS.

constexpr int WARPGROUP_ROWS = 64;
static_assert(BANDS == 1 && KEYS == 64);

// Runs `start`, and waits for its matmuls.
template <int SUMS, int FACTORS, class Start>
DEVICE void multiply(float (&sums)[SUMS][4], Pair<T> (&factors)[FACTORS][4], Start start) {
    pin(sums);
    pin(factors);
    begin_products();
    start();
    end_product_group();
    wait_for_products<0>();
    pin(sums);
    pin(factors);
}

template <int WIDTH>
struct Panel {
    static constexpr int DEPTHS = WIDTH / 16;
    static_assert(WIDTH % 64 == 0);

    alignas(1024) T strips[WIDTH / 64][KEYS][64];

    DEVICE T* chunk_at(int key, int column) {
        return &strips[column / 64][key][(column % 64) ^ (key % 8 * 8)];
    }

    static DEVICE void publish() { publish_to_tensor_cores(); }

    DEVICE void score(float (&scores)[1][KEYS / 8][4], Pair<T> (&q)[1][DEPTHS][4]) const {
        multiply(scores[0], q[0], [&] {
            UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
                const u64 keys = describe_lines(&strips[depth / 4][0][depth % 4 * 16]);
                start_wgmma<false>(scores[0], q[0][depth], keys, true);
            }
        });
    }

    DEVICE void mix(float (&mixed)[1][2 * DEPTHS][4], Pair<T> (&weights)[1][KEYS / 16][4]) const {
        multiply(mixed[0], weights[0], [&] {
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                const u64 values = describe_lines(strips[0][key], KEYS);
                start_wgmma<true>(mixed[0], weights[0][key / 16], values, true);
            }
        });
    }
};

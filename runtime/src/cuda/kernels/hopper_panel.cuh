// What `panel.cuh` offers, on Hopper's wgmma: four warps multiply together, and the tensor cores
// read shared memory themselves. Registers hold the same fragments as for `mma`.
//
// Given: a 16-bit T, one band, and 64 KEYS.

constexpr int TEAM_ROWS = 64;
static_assert(BANDS == 1 && KEYS == 64);

// Starts `c += a * b` for 64 x 64 x 16. The rows of `b` are its depth if `TRANSPOSED`, or else its
// columns.
template <bool TRANSPOSED>
DEVICE void start_product(float (*c)[4], const Pair<T> (&a)[4], const T* b) {
    const u64 descriptor = describe_lines(b);
#define SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define WGMMA(type)                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                    \
                 " "                                                                            \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"                                     \
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)       \
                 : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits),              \
                   "l"(descriptor), "n"(int(TRANSPOSED)))
    if constexpr (SAME<T, bf16>) {
        WGMMA("bf16");
    } else {
        WGMMA("f16");
    }
#undef WGMMA
#undef SUMS
}

// Runs `start`, and waits for its products.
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
                start_product<false>(scores[0], q[0][depth], &strips[depth / 4][0][depth % 4 * 16]);
            }
        });
    }

    DEVICE void mix(float (&mixed)[1][2 * DEPTHS][4], Pair<T> (&weights)[1][KEYS / 16][4]) const {
        multiply(mixed[0], weights[0], [&] {
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                UNROLL for (int strip = 0; strip < WIDTH / 64; strip++) {
                    start_product<true>(&mixed[0][8 * strip], weights[0][key / 16],
                                        strips[strip][key]);
                }
            }
        });
    }
};

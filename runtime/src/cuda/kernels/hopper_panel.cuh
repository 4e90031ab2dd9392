// What `panel.cuh` offers, on Hopper's wgmma: four warps multiply together, and the tensor cores
// read shared memory themselves. Registers hold the same fragments as for `mma`.
//
// Given: a 16-bit T, one band, 64 KEYS, and a PADDED_WIDTH that is a multiple of 64.

constexpr int DEPTHS = PADDED_WIDTH / 16;
constexpr int TEAM_ROWS = 64;
static_assert(BANDS == 1 && KEYS == 64 && PADDED_WIDTH % 64 == 0);

// Starts `c += a * b` for 64 x 64 x 16. The rows of `b` are its depth if `TRANSPOSED`, or else its
// columns. They are 128 bytes long and swizzled, in groups of eight.
template <bool TRANSPOSED>
DEVICE void start_product(float (*c)[4], const Pair<T> (&a)[4], const T* b) {
    constexpr u64 GROUP_STRIDE = 8 * 128 / 16, SWIZZLE_128 = 1;
    const u64 descriptor = shared_address(b) % (1 << 18) / 16 | GROUP_STRIDE << 16 |
                           GROUP_STRIDE << 32 | SWIZZLE_128 << 62;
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

// Runs `start`, and waits for its products. Their registers are pinned on both sides, since the
// compiler does not know that the products go on after they have been issued.
template <int SUMS, int FACTORS, class Start>
DEVICE void multiply(float (&sums)[SUMS][4], Pair<T> (&factors)[FACTORS][4], Start start) {
    const auto pin = [&] {
        UNROLL for (int index = 0; index < 4; index++) {
            UNROLL for (auto& sum : sums) asm volatile("" : "+f"(sum[index])::"memory");
            UNROLL for (auto& factor : factors) asm volatile("" :
                                                             "+r"(factor[index].bits)::"memory");
        }
    };
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
}

struct Panel {
    alignas(1024) T strips[PADDED_WIDTH / 64][KEYS][64];

    DEVICE T* chunk_at(int key, int column) {
        return &strips[column / 64][key][(column % 64) ^ (key % 8 * 8)];
    }

    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
                UNROLL for (int strip = 0; strip < PADDED_WIDTH / 64; strip++) {
                    start_product<true>(&mixed[0][8 * strip], weights[0][key / 16],
                                        strips[strip][key]);
                }
            }
        });
    }
};

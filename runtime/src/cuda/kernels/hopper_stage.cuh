// What `stage.cuh` offers, on wgmma. Four warps multiply 64 rows by the whole width in one
// instruction, since narrower ones would be bound by shared memory.
//
// Given: a 16-bit T, TILE_ROWS, and a TILE_WIDTH of 256.

static_assert(TILE_WIDTH == 256);

// Starts `c += a * b^T` for 64 x 256 x 16.
DEVICE void start_wide_product(float (&c)[32][4], u64 a, u64 b) {
#define SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define MORE_SUMS(n) SUMS(n), SUMS(n + 1), SUMS(n + 2), SUMS(n + 3)
#define WGMMA(type)                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type               \
                 " "                                                                        \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "                      \
                 "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, "             \
                 "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "             \
                 "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "             \
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "             \
                 "%60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, "             \
                 "%72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, "             \
                 "%84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
                 "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, "     \
                 "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, " \
                 "%120, %121, %122, %123, %124, %125, %126, %127}, "                        \
                 "%128, %129, 1, 1, 1, 0, 0;"                                               \
                 : MORE_SUMS(0), MORE_SUMS(4), MORE_SUMS(8), MORE_SUMS(12), MORE_SUMS(16),  \
                   MORE_SUMS(20), MORE_SUMS(24), MORE_SUMS(28)                              \
                 : "l"(a), "l"(b))
    if constexpr (SAME<T, bf16>) {
        WGMMA("bf16");
    } else {
        WGMMA("f16");
    }
#undef WGMMA
#undef MORE_SUMS
#undef SUMS
}

struct Stage {
    static constexpr int LINGERS = 1;
    static constexpr bool READS_CODES = false;

    alignas(1024) Chunk x[TILE_ROWS][8];
    Chunk weights[TILE_WIDTH][8];

    static DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 8); }

    static DEVICE void publish() { publish_to_tensor_cores(); }

    template <class Meanwhile>
    DEVICE void multiply(float (&sums)[32][4], int, Meanwhile meanwhile) const {
        const u64 rows = describe_lines(x[threadIdx.x / 128 * 64]),
                  columns = describe_lines(weights);
        pin(sums);
        begin_products();
        // A descriptor counts in chunks, and two make the depth of an instruction.
        UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
            start_wide_product(sums, rows + chunk, columns + chunk);
        }
        end_product_group();
        meanwhile();
        wait_for_products<LINGERS>();
        pin(sums);
    }

    static DEVICE void settle(float (&sums)[32][4]) {
        wait_for_products<0>();
        pin(sums);
    }
};

// One cache line of the depth of a tile of a large matmul, for any GPU and type. A warp has the
// sums of 16 rows.
//
// Given: T, TILE_ROWS of `x`, and a TILE_WIDTH of weight rows.

struct Stage {
    // How many stages may still be in use when `multiply` has returned.
    static constexpr int LINGERS = 0;
    // Whether it multiplies FP8 as it is.
    static constexpr bool READS_QUANTIZED = false;

    Chunk x[TILE_ROWS][8], weights[TILE_WIDTH][8];

    // Odd rows swap the halves of their line, so that two rows are read without a bank conflict.
    static DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 2 * 4); }

    // Called between this thread's copies and the barrier.
    static DEVICE void publish() {}

    // `sums += x * weights^T`, for at least the first `rows`. It runs `meanwhile` too.
    template <class Meanwhile>
    DEVICE void multiply(float (&sums)[TILE_WIDTH / 8][4], int rows, Meanwhile meanwhile) const {
        meanwhile();
        const int first = threadIdx.x / 32 * 16, quad = threadIdx.x % 32 / 4;
        if (first >= rows) return;
        UNROLL for (int half = 0; half < 2; half++) {
            const int place = swizzled(quad, 4 * half + threadIdx.x % 4);
            const Chunk upper = load_chunk(&x[first + quad][place]);
            const Chunk lower = load_chunk(&x[first + quad + 8][place]);
            UNROLL for (int fragment = 0; fragment < TILE_WIDTH / 8; fragment++) {
                const Chunk columns = load_chunk(&weights[8 * fragment + quad][place]);
                mma_chunks<T>(sums[fragment], upper, lower, columns);
            }
        }
    }

    // Waits until `sums` can be read.
    static DEVICE void settle(float (&sums)[TILE_WIDTH / 8][4]) {}
};

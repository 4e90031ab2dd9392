// What `stage.cuh` offers, on Hopper's FP8 tensor cores. They keep only 14 bits of a sum, so each
// line, which is one block, is multiplied by itself and then added in f32.
//
// Given: a format of FP8 for both sides, TILE_ROWS, and a TILE_WIDTH of 128.

static_assert(TILE_WIDTH == 128);

struct Stage {
    static constexpr int LINGERS = 0;
    static constexpr bool READS_QUANTIZED = true;

    alignas(1024) Chunk x[TILE_ROWS][8];
    Chunk weights[TILE_WIDTH][8];
    float x_scales[TILE_ROWS], weight_scales[TILE_WIDTH];

    static DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 8); }

    static DEVICE void publish() { publish_to_tensor_cores(); }

    template <class Meanwhile>
    DEVICE void multiply(float (&sums)[16][4], int, Meanwhile meanwhile) const {
        const u64 rows = describe_lines(x[threadIdx.x / 128 * 64]),
                  columns = describe_lines(weights);
        float terms[16][4];
        pin(terms);
        begin_products();
        UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
            start_wgmma(terms, rows + chunk, columns + chunk, chunk);
        }
        end_product_group();
        meanwhile();
        wait_for_products<0>();
        pin(terms);

        const int upper = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        UNROLL for (int at = 0; at < 64; at++) {
            const int row = upper + at % 4 / 2 * 8,
                      column = at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2;
            const float scale = HAS_BLOCK_SCALES ? x_scales[row] * weight_scales[column] : 1.0f;
            sums[at / 4][at % 4] += terms[at / 4][at % 4] * scale;
        }
    }

    static DEVICE void settle(float (&)[16][4]) {}
};

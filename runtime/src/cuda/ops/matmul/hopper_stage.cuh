// What `stage.cuh` offers, on wgmma. Four warps multiply 64 rows by the whole width in one
// instruction, since narrower ones would be bound by shared memory.
//
// Given: a 16-bit T, TILE_ROWS, and a TILE_WIDTH of up to 256.

struct Stage {
    static constexpr int LINGERS = 1;
    static constexpr bool READS_QUANTIZED = false;

    alignas(1024) Chunk x[TILE_ROWS][8];
    Chunk weights[TILE_WIDTH][8];

    static DEVICE int swizzled(int row, int chunk) { return chunk ^ (row % 8); }

    static DEVICE void publish() { publish_to_tensor_cores(); }

    template <class Meanwhile>
    DEVICE void multiply(float (&sums)[TILE_WIDTH / 8][4], int, Meanwhile meanwhile) const {
        const u64 rows = describe_lines(x[threadIdx.x / 128 * 64]),
                  columns = describe_lines(weights);
        pin(sums);
        begin_products();
        // A descriptor counts in chunks, and two make the depth of an instruction.
        UNROLL for (int chunk = 0; chunk < 8; chunk += 2) {
            start_wgmma(sums, rows + chunk, columns + chunk, true);
        }
        end_product_group();
        meanwhile();
        wait_for_products<LINGERS>();
        pin(sums);
    }

    static DEVICE void settle(float (&sums)[TILE_WIDTH / 8][4]) {
        wait_for_products<0>();
        pin(sums);
    }
};

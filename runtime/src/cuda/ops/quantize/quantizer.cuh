// Writes a region's outputs, and quantises one of them from registers; see `core/packed.rs`.
//
// Given: Region, T, the format, which output is QUANTIZED, KEEPS_PLAIN if that is also stored as it
// is, IS_STATIC if its scale is given, and SCALE_COLUMNS. With PLAIN, nothing is quantised. NVFP4
// is only rounded, and stored as T.

DEVICE float fp8_scale_for(float peak) { return fmaxf(peak, 1e-10f) / FP8_LARGEST; }

// ROW_THREADS share a row, with 8 neighbouring elements each in each turn.
template <int ROW_THREADS>
struct Quantizer {
    static constexpr int LANES = Region::LANES, TURNS = ceil_div(Region::WIDTH, LANES* ROW_THREADS);
    static constexpr int BLOCK_THREADS =
        SCALE_COLUMNS / 8 < ROW_THREADS ? SCALE_COLUMNS / 8 : ROW_THREADS;

    const Operands<Region>& operands;
    const PackedRows& out;
    const float* static_scale;
    // Rounded as if it had been stored, so that fusing changes no bit.
    mutable Chunk kept[TURNS] = {};

    static DEVICE int column_of(int turn) {
        return (turn * ROW_THREADS + threadIdx.x % ROW_THREADS) * LANES;
    }

    DEVICE void operator()(int output, i64 row, int column, const float (&values)[LANES]) const {
        if (output != QUANTIZED || KEEPS_PLAIN)
            ToMemory<Region>{operands}(output, row, column, values);
        if constexpr (ELEMENT != PLAIN) {
            UNROLL for (int at = 0; at < 4 * TURNS; at++) {
                if (output != QUANTIZED || column != column_of(at / 4)) continue;
                kept[at / 4].words[at % 4] =
                    narrow_two<T>(values[at % 4 * 2 % LANES], values[(at % 4 * 2 + 1) % LANES]);
            }
        }
    }

    DEVICE void unpack(int turn, float (&values)[8]) const {
        UNROLL for (int lane = 0; lane < 8; lane++) values[lane] =
            widen(T{u16(kept[turn].words[lane / 2] >> lane % 2 * 16)});
    }

    DEVICE float peak_of(int turn) const {
        float values[8], peak = 0.0f;
        unpack(turn, values);
        UNROLL for (const float value : values) peak = fmaxf(peak, fabsf(value));
        return peak;
    }

    template <class Row>
    DEVICE void write_quantized(const Row& row) const {
        float row_scale = 1.0f;
        if constexpr (IS_STATIC) {
            row_scale = *static_scale;
        } else if constexpr (BLOCK_SCALE == NO_SCALE) {
            float peak = 0.0f;
            UNROLL for (int turn = 0; turn < TURNS; turn++) peak = fmaxf(peak, peak_of(turn));
            row_scale = fp8_scale_for(row.reduce(peak, Largest()));
        }
        if (BLOCK_SCALE == NO_SCALE && row.thread == 0) out.row_scales[row.index] = row_scale;

        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int column = column_of(turn);
            const float peak = BLOCK_SCALE == NO_SCALE
                                   ? 0.0f
                                   : across_lanes<BLOCK_THREADS>(peak_of(turn), Largest());
            if (column >= Region::WIDTH) continue;
            float values[8];
            unpack(turn, values);
            u8* const quantized = out.values + row.index * Region::WIDTH;
            if constexpr (BLOCK_SCALE == NO_SCALE) {
                store_fp8(quantized + column, values, row_scale);
            } else if constexpr (BLOCK_SCALE == FLOAT_SCALE) {
                const float scale = fp8_scale_for(peak);
                store_fp8(quantized + column, values, scale);
                if (column % SCALE_COLUMNS == 0)
                    reinterpret_cast<float*>(
                        out.block_scales)[column / SCALE_COLUMNS * out.rows + row.index] = scale;
            } else {
                const fp8 scale{
                    u8(fp8_bits(fmaxf(peak / (FP4_LARGEST * row_scale), 0x1p-9f), 0.0f))};
                UNROLL for (float& value : values) value =
                    round_to_fp4(value, widen(scale) * row_scale);
                store(reinterpret_cast<T*>(out.values) + row.index * Region::WIDTH + column,
                      values);
            }
        }
    }
};

template <int ROW_THREADS, class Row>
DEVICE void finish_row(const Quantizer<ROW_THREADS>& quantizer, const Row& row) {
    if constexpr (ELEMENT != PLAIN) quantizer.write_quantized(row);
}

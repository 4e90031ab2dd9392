// A product's weights, plain or packed; see `quant/packed.rs`.
//
// Given: T, their FORMAT, ROW_BYTES, MATRIX_BYTES from one expert to the next, and for packed ones
// BLOCK_SCALES_AT, ROW_SCALES_AT, the BLOCK_ROWS that share scales, and their SCALE_PITCH.

// The weights in a chunk, and the chunks of T that they become.
constexpr int CHUNK_DEPTH = FORMAT == PLAIN ? PER_CHUNK<T> : FORMAT == NVFP4 ? 32 : 16;
constexpr int EXPANSION = CHUNK_DEPTH / PER_CHUNK<T>;
constexpr int ROW_CHUNKS = ROW_BYTES / 16;
constexpr bool HAS_BLOCK_SCALES = FORMAT == FP8_BLOCKS || FORMAT == NVFP4;
constexpr bool HAS_ROW_SCALES = FORMAT == FP8 || FORMAT == NVFP4;
// What row scales are multiplied by.
constexpr float SHORTFALL = FORMAT == NVFP4 ? FP4_SHORTFALL : 1.0f;

struct Matrix {
    const u8* first;

    DEVICE Matrix(const u8* slab, int expert = 0) : first(slab + expert * MATRIX_BYTES) {}

    DEVICE const Chunk* row(int row) const {
        return reinterpret_cast<const Chunk*>(first + i64(row) * ROW_BYTES);
    }

    DEVICE const u8* block_scales(int row) const {
        return first + BLOCK_SCALES_AT + i64(row / BLOCK_ROWS) * SCALE_PITCH;
    }

    // What the sums of a row are to be multiplied by.
    DEVICE float row_scale(int row) const {
        if constexpr (!HAS_ROW_SCALES) return 1.0f;
        return reinterpret_cast<const float*>(first + ROW_SCALES_AT)[row] * SHORTFALL;
    }
};

// The block scales of one chunk of a row: an f32, or two FP8.
DEVICE u32 scales_of_chunk(const void* of_row, int chunk) {
    if constexpr (FORMAT == FP8_BLOCKS) return static_cast<const u32*>(of_row)[chunk / 8];
    if constexpr (FORMAT == NVFP4) return static_cast<const u16*>(of_row)[chunk];
    return 0;
}

// `sums += weights * x`, for a chunk of each of a quad's two rows. `x_at` gives the chunks of `x`.
template <class XAt>
DEVICE void multiply_chunks(float (&sums)[4], const Chunk (&weights)[2], const u32 (&scales)[2],
                            XAt x_at) {
    if constexpr (FORMAT == PLAIN) {
        mma_chunks<T>(sums, weights[0], weights[1], x_at(0));
    } else {
        float terms[4] = {};
        UNROLL for (int index = 0; index < EXPANSION; index++) {
            const auto expanded = [&](int side) {
                return FORMAT == NVFP4 ? expand_fp4<T>(weights[side], scales[side], index)
                                       : expand_fp8<T>(weights[side].words, index);
            };
            mma_chunks<T>(terms, expanded(0), expanded(1), x_at(index));
        }
        UNROLL for (int index = 0; index < 4; index++) {
            sums[index] +=
                terms[index] * (FORMAT == FP8_BLOCKS ? __uint_as_float(scales[index / 2]) : 1.0f);
        }
    }
}

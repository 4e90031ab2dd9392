// A matmul's weights, in rows that are plain or FP8; see `core/packed.rs`.
//
// Given: T, their format, ROW_BYTES, MATRIX_BYTES from one expert to the next, and for packed ones
// BLOCK_SCALES_AT, ROW_SCALES_AT, the BLOCK_ROWS that share scales, and their SCALE_PITCH.

// The weights in a chunk, and the chunks of T that they become.
constexpr int CHUNK_DEPTH = ELEMENT == PLAIN ? PER_CHUNK<T> : 16;
constexpr int EXPANSION = CHUNK_DEPTH / PER_CHUNK<T>;
constexpr int ROW_CHUNKS = ROW_BYTES / 16;
constexpr bool HAS_BLOCK_SCALES = BLOCK_SCALE != NO_SCALE;

struct Matrix {
    const u8* first;

    DEVICE Matrix(const u8* weights, int expert = 0) : first(weights + expert * MATRIX_BYTES) {}

    DEVICE const Chunk* row(int row) const {
        return reinterpret_cast<const Chunk*>(first + i64(row) * ROW_BYTES);
    }

    DEVICE const u8* block_scales(int row) const {
        return first + BLOCK_SCALES_AT + i64(row / BLOCK_ROWS) * SCALE_PITCH;
    }

    DEVICE const float* row_scales() const {
        return reinterpret_cast<const float*>(first + ROW_SCALES_AT);
    }

    // What the sums of a row are to be multiplied by.
    DEVICE float row_scale(int row) const {
        if constexpr (!HAS_ROW_SCALES) return 1.0f;
        return row_scales()[row];
    }
};

// The block scale of one chunk of a row.
DEVICE float scale_of_chunk(const void* of_row, int chunk) {
    return HAS_BLOCK_SCALES ? static_cast<const float*>(of_row)[chunk / 8] : 1.0f;
}

// `sums += weights * x`, for a chunk of each of a quad's two rows. `x_at` gives the chunks of `x`.
template <class XAt>
DEVICE void multiply_chunks(float (&sums)[4], const Chunk (&weights)[2], const float (&scales)[2],
                            XAt x_at) {
    if constexpr (ELEMENT == PLAIN) {
        mma_chunks<T>(sums, weights[0], weights[1], x_at(0));
    } else {
        float terms[4] = {};
        UNROLL for (int index = 0; index < EXPANSION; index++) {
            mma_chunks<T>(terms, expand_fp8<T>(weights[0].words, index),
                          expand_fp8<T>(weights[1].words, index), x_at(index));
        }
        UNROLL for (int index = 0; index < 4; index++) sums[index] +=
            terms[index] * scales[index / 2];
    }
}

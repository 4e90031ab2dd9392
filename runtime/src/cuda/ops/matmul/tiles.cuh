// A matmul's 4-bit weights, and their expansion into tensor-core fragments; see `core/tiled.rs`.
//
// Given: T, their format, HAS_ZERO_POINTS, the DEPTH of a row, the BLOCK_COLUMNS that share a
// scale, TILE_BYTES, ROW_SCALES_AT, and MATRIX_BYTES from one expert to the next.

constexpr int STRIP_ROWS = 16, TILE_DEPTH = 128, TILE_STEPS = TILE_DEPTH / 16;
constexpr int STRIP_TILES = ceil_div(DEPTH, TILE_DEPTH), TILE_CHUNKS = TILE_BYTES / 16;
constexpr int CODE_CHUNKS = 64, TILE_BLOCKS = TILE_DEPTH / BLOCK_COLUMNS;
// Of a quad's two rows.
constexpr int SCALE_WORDS = TILE_BLOCKS * 2 * (ELEMENT == E2M1 ? 1 : sizeof(T)) / 4;

// Codes are put in place as subnormal numbers, and a block's scale cannot make up for all of that.
constexpr float INT4_GAIN = SAME<T, f16> ? 0x1p15f : 0x1p126f;
constexpr float SHORTFALL = SAME<T, float>    ? 1.0f
                            : ELEMENT == E2M1 ? (SAME<T, f16> ? 0x1p-2f : 1.0f)
                                              : (SAME<T, f16> ? 0x1p9f : 0x1p7f);

using Tile = Chunk[TILE_CHUNKS];

struct Matrix {
    const u8* first;

    DEVICE Matrix(const u8* weights, int expert = 0) : first(weights + expert * MATRIX_BYTES) {}

    DEVICE const Tile* strip(int strip) const {
        return reinterpret_cast<const Tile*>(first) + i64(strip) * STRIP_TILES;
    }

    // What the sums of a row are to be multiplied by.
    DEVICE float row_scale(int row) const {
        return reinterpret_cast<const float*>(first + ROW_SCALES_AT)[row] * SHORTFALL;
    }
};

// By one warp. `READS_ONCE` keeps the tile from pushing anything else out of L2.
template <bool READS_ONCE>
DEVICE void start_tile(Tile& to, const Tile& from) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int first = 0; first < TILE_CHUNKS; first += 32) {
        if (first + 32 > TILE_CHUNKS && first + lane >= TILE_CHUNKS) break;
        (READS_ONCE ? start_streaming_copy : start_copy)(&to[first + lane], &from[first + lane],
                                                         true);
    }
}

// One half of a word in both, which a multiplication does for nothing.
DEVICE u32 spread_half(u32 word, int half) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
    return word;
}

// What a lane has of a tile.
struct TileFragments {
    struct alignas(SCALE_WORDS < 4 ? 4 * SCALE_WORDS : 16) Scales {
        u32 words[SCALE_WORDS];
    };

    Chunk codes[2];
    Scales scales;
    u32 zero_points[TILE_BLOCKS];

    DEVICE void load(const Tile& tile) {
        const int lane = threadIdx.x % 32;
        UNROLL for (int half = 0; half < 2; half++) codes[half] =
            load_chunk(&tile[32 * half + lane]);
        const Scales* const of_quads = reinterpret_cast<const Scales*>(&tile[CODE_CHUNKS]);
        scales = of_quads[lane / 4];
        UNROLL for (int block = 0; block < TILE_BLOCKS; block++) {
            zero_points[block] =
                HAS_ZERO_POINTS
                    ? reinterpret_cast<const u8*>(of_quads + 8)[lane / 4 * TILE_BLOCKS + block]
                    : 0x88;
        }
    }

    // The 16 columns of a `step`, as `mma` takes them.
    DEVICE void expand(int step, Pair<T> (&pairs)[4]) const {
        const u32 word = codes[step / 4].words[step % 4];
        UNROLL for (int pair = 0; pair < 4; pair++) {
            const int block = step * 16 / BLOCK_COLUMNS;
            if constexpr (ELEMENT == E2M1) {
                pairs[pair] = of_fp4<T>(word, pair, block);
            } else {
                pairs[pair] = of_int4<T>(word, pair, block);
            }
        }
    }

  private:
    template <class U>
    DEVICE Pair<U> of_fp4(u32 word, int pair, int block) const {
        constexpr u32 IN_BF16 = 0x81c081c0;
        const u32 placed =
            (pair < 3 ? word << 3 * pair : (word >> 6 & 0x01b001b0) * 0x801 + 0x00200020) & IN_BF16;
        const u32 bytes = __byte_perm(scales.words[block / 2], 0, block % 2 ? 0x4342 : 0x4140);
        if constexpr (SAME<U, f16>) {
            return {
                multiply_pairs<f16>(placed * 9 & 0x8e008e00, spread_half(bytes << 7, pair % 2))};
        } else {
            const u32 both = multiply_pairs<bf16>(
                placed, spread_half(bytes * 16 + (222 << 7) * 0x10001, pair % 2));
            if constexpr (SAME<U, bf16>) {
                return {both};
            } else {
                return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000)};
            }
        }
    }

    // The lower row's codes stay in the upper nibbles, where they count 16 times.
    template <class U>
    DEVICE Pair<U> of_int4(u32 word, int pair, int block) const {
        const int side = pair % 2;
        const u32 nibbles = 0x000f000f << 4 * side, codes = word >> pair / 2 * 8 & nibbles;
        const u32 zeros = zero_points[block] * 0x10001 & nibbles;
        if constexpr (SAME<U, float>) {
            const float scale = __uint_as_float(scales.words[2 * block + side]) / (1 << 4 * side);
            return {int((codes & 0xff) - (zeros & 0xff)) * scale,
                    int((codes >> 16) - (zeros >> 16)) * scale};
        } else {
            const u32 both = scales.words[block];
            const u32 factor = spread_half(
                multiply_pairs<U>(both, narrow_two<U>(INT4_GAIN, INT4_GAIN / 16)), side);
            if constexpr (HAS_ZERO_POINTS) {
                return {multiply_pairs<U>(
                    multiply_pairs<U>(codes, twice<U>(1.0f), zeros | BOTH_SIGNS), factor)};
            } else {
                // Eight times a scale is exact, so this rounds only once too.
                return {multiply_pairs<U>(
                    codes, factor,
                    spread_half(multiply_pairs<U>(both, twice<U>(-8.0f / SHORTFALL)), side))};
            }
        }
    }
};

// The 8-bit and 4-bit number formats. `core/minifloat.rs` gives the same bits.

using u8 = unsigned char;

struct fp8 {
    u8 bits;
};

// A kernel that is given a format has its ELEMENT, its BLOCK_SCALE and HAS_ROW_SCALES; see
// `core/format.rs`.
enum ElementType { PLAIN, E4M3, E2M1, INT4 };
enum ScaleType { NO_SCALE, FLOAT_SCALE, E4M3_SCALE, E8M0_SCALE };

constexpr float FP8_LARGEST = 448.0f, FP4_LARGEST = 6.0f;

// The bits of the nearest E4M3, the even one on a tie. It saturates.
DEVICE u32 nearest_fp8(float value) {
    constexpr u32 LEAST = 128 - 7;
    const float magnitude = fminf(fabsf(value), FP8_LARGEST);
    const u32 exponent = max(__float_as_uint(magnitude) >> 23, LEAST);
    // Adding this pushes out the bits that the format lacks.
    const u32 large = (exponent + 20) << 23;
    const u32 steps = __float_as_uint(magnitude + __uint_as_float(large)) - large;
    return (((exponent - LEAST) << 3) + steps) | __float_as_uint(value) >> 31 << 7;
}

// The nearest value that `scale` times an E2M1 can be.
DEVICE float round_to_fp4(float value, float scale) {
    const float magnitude = fminf(fabsf(value * (1.0f / scale)), FP4_LARGEST);
    const float large = __uint_as_float((max(__float_as_uint(magnitude) >> 23, 127) + 22) << 23);
    return copysignf(__fadd_rn(magnitude, large) - large, value) * scale;
}

DEVICE u32 fp8_bits(float low, float high) {
#if __CUDA_ARCH__ >= 890
    u16 quantized;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(quantized) : "f"(high), "f"(low));
    return quantized;
#else
    return nearest_fp8(low) | nearest_fp8(high) << 8;
#endif
}

// A quantised value becomes a wider number when its bits are put in place, but one that is too
// small by the difference of the biases. That holds for subnormal numbers too.
template <class T>
constexpr float FP8_GAP = SAME<T, f16> ? 0x1p8f : 0x1p120f;

DEVICE float widen(fp8 code) {
    return __uint_as_float(u32(int(static_cast<signed char>(code.bits))) << 20 & 0x87f00000) *
           FP8_GAP<float>;
}

DEVICE float round_to_fp8(float value, float scale) {
    return widen(fp8{u8(fp8_bits(value * (1.0f / scale), 0.0f))}) * scale;
}

template <int LANES>
DEVICE void load(const fp8* from, float (&values)[LANES]) {
    if constexpr (LANES == 1) {
        values[0] = widen(*from);
    } else {
        const u64 quantized = *reinterpret_cast<const u64*>(from);
        UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] =
            widen(fp8{u8(quantized >> 8 * lane)});
    }
}

template <int LANES>
DEVICE void store_fp8(void* to, const float (&values)[LANES], float scale) {
    const float inverse = 1.0f / scale;
    const auto two = [&](int lane) {
        return fp8_bits(values[lane % LANES] * inverse, values[(lane + 1) % LANES] * inverse);
    };
    if constexpr (LANES == 1) {
        *static_cast<u8*>(to) = two(0);
    } else {
        *static_cast<uint2*>(to) = {two(0) | two(2) << 16, two(4) | two(6) << 16};
    }
}

constexpr u32 BOTH_SIGNS = 0x80008000;

// `a * b + c` for pairs of a 16-bit type. Adding negative zeros changes nothing.
template <class T>
DEVICE u32 multiply_pairs(u32 a, u32 b, u32 c = BOTH_SIGNS) {
    u32 product;
    if constexpr (SAME<T, f16>) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(c));
    } else {
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(c));
    }
    return product;
}

// The functions below are exact. For f32 they go through bf16.
template <class T>
DEVICE u32 twice(float value) {
    return SAME<T, f16> ? narrow_two<f16>(value, value) : narrow_two<bf16>(value, value);
}

// One of the two pairs of FP8 values in a word, times a power of two that is at most 128.
template <class T>
DEVICE u32 expand_fp8_pair(u32 word, int pair, float power = 1.0f) {
    u32 extended;  // each code with its sign, in 16 bits
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(pair ? 0xb3a2 : 0x9180));
    const u32 placed = SAME<T, f16> ? extended << 7 & 0xbf80bf80 : extended << 4 & 0x87f087f0;
    return multiply_pairs<T>(placed, twice<T>(power * FP8_GAP<T>));
}

// Chunk number `index` of the values whose pairs `pair_at` gives.
template <class T, class PairAt>
DEVICE Chunk chunk_of_pairs(int index, PairAt pair_at) {
    if constexpr (SAME<T, float>) {
        const u32 first = pair_at(2 * index), second = pair_at(2 * index + 1);
        return {{first << 16, first & 0xffff0000, second << 16, second & 0xffff0000}};
    } else {
        return {{pair_at(4 * index), pair_at(4 * index + 1), pair_at(4 * index + 2),
                 pair_at(4 * index + 3)}};
    }
}

template <class T>
DEVICE Chunk expand_fp8(const u32* words, int index, float power = 1.0f) {
    return chunk_of_pairs<T>(
        index, [&](int pair) { return expand_fp8_pair<T>(words[pair / 2], pair % 2, power); });
}

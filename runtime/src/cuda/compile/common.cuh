// What every kernel uses. No toolkit header is included, so NVRTC alone is enough.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

struct bf16 {
    u16 bits;
};

struct f16 {
    u16 bits;
};

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
DEVICE constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// Rounds two values into one register, the first in its low half.
template <class T>
DEVICE u32 narrow_two(float low, float high) {
    u32 bits;
    if constexpr (SAME<T, bf16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
}

template <class T>
DEVICE T narrow(float value) {
    if constexpr (SAME<T, float>) {
        return value;
    } else {
        return T{u16(narrow_two<T>(value, 0.0f))};
    }
}

// Sixteen bytes, the widest load.
struct alignas(16) Chunk {
    u32 words[4];
};

template <class T>
constexpr int PER_CHUNK = 16 / sizeof(T);

// Reads one element, or whole chunks of them.
template <class T, int LANES>
DEVICE void load(const T* from, float (&values)[LANES]) {
    if constexpr (LANES == 1) {
        values[0] = widen(*from);
    } else {
        UNROLL for (int first = 0; first < LANES; first += PER_CHUNK<T>) {
            const uint4 loaded = *reinterpret_cast<const uint4*>(from + first);
            const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
            UNROLL for (int word = 0; word < 4; word++) {
                if constexpr (SAME<T, float>) {
                    values[first + word] = __uint_as_float(words[word]);
                } else {
                    values[first + 2 * word] = widen(T{u16(words[word])});
                    values[first + 2 * word + 1] = widen(T{u16(words[word] >> 16)});
                }
            }
        }
    }
}

template <class T, int LANES>
DEVICE void store(T* to, const float (&values)[LANES]) {
    if constexpr (LANES == 1) {
        *to = narrow<T>(values[0]);
    } else {
        UNROLL for (int first = 0; first < LANES; first += PER_CHUNK<T>) {
            u32 words[4];
            UNROLL for (int word = 0; word < 4; word++) {
                if constexpr (SAME<T, float>) {
                    words[word] = __float_as_uint(values[first + word]);
                } else {
                    const int low = first + 2 * word;
                    words[word] = narrow_two<T>(values[low], values[low + 1]);
                }
            }
            *reinterpret_cast<uint4*>(to + first) = {words[0], words[1], words[2], words[3]};
        }
    }
}

DEVICE Chunk load_chunk(const void* from) {
    const uint4 loaded = *static_cast<const uint4*>(from);
    return {{loaded.x, loaded.y, loaded.z, loaded.w}};
}

DEVICE void store_chunk(void* to, const Chunk& chunk) {
    *static_cast<uint4*>(to) = {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
}

template <int LANES, class T>
DEVICE void copy(T* to, const T* from) {
    if constexpr (LANES == 1) {
        *to = *from;
    } else {
        UNROLL for (int first = 0; first < LANES; first += PER_CHUNK<T>) {
            *reinterpret_cast<uint4*>(to + first) = *reinterpret_cast<const uint4*>(from + first);
        }
    }
}

// The compiler then knows that it is the same for the whole warp.
DEVICE int own_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Combines a value over each aligned run of `WIDTH` lanes.
template <int WIDTH = 32, class Value, class Combine>
DEVICE Value across_lanes(Value value, Combine combine) {
    UNROLL for (int distance = WIDTH / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The sum of `value` over this lane and those before it.
template <class Value>
DEVICE Value through_lane(Value value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const Value earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
}

template <int THREADS, class Value, class Combine>
DEVICE Value across_block(Value value, Combine combine) {
    __shared__ Value of_warp[THREADS / 32];
    value = across_lanes(value, combine);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    if constexpr (THREADS & (THREADS - 1)) {
        value = of_warp[0];
        UNROLL for (int warp = 1; warp < THREADS / 32; warp++) value =
            combine(value, of_warp[warp]);
    } else {
        value = across_lanes<THREADS / 32>(of_warp[threadIdx.x % (THREADS / 32)], combine);
    }
    __syncthreads();
    return value;
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Largest {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Two instructions, in place of ten shuffles.
template <>
DEVICE u64 across_lanes<32>(u64 key, Largest) {
    const u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
    return u64(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? u32(key) : 0u);
}

// Orders elements by their values, and the earliest first among equals. No key is 0 or all ones.
DEVICE u64 rank_key(float value, int index) {
    const u32 bits = __float_as_uint(value + 0.0f);  // which makes the two zeros equal
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (0x7fffffff - index);
}

DEVICE int index_of(u64 key) { return 0x7fffffff - u32(key); }

template <int COUNT>
DEVICE u64 largest_below(u64 limit, const u64 (&keys)[COUNT]) {
    u64 largest = 0;
    UNROLL for (const u64 key : keys) largest = key < limit && key > largest ? key : largest;
    return largest;
}

// How many of `expected` arrived earlier. The last leaves the counter at zero.
DEVICE u32 count_arrival(u32* counter, u32 expected) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
    return earlier;
}

// Whether this block is the last of `blocks` to get here. That one sees what the others wrote, and
// leaves the counter at zero for the next launch.
DEVICE bool arrives_last(u32* counter, u32 blocks) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, blocks) == blocks - 1);
}

// Programmatic dependent launch. A kernel may start while earlier ones still run. Until
// `wait_for_earlier_kernels` it writes no global memory, and reads only what no kernel of this step
// writes: weights, the step's description, and cached positions of earlier steps.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Called by a block that has no work. One block always waits, so that the end of a kernel means
// the end of all before it.
DEVICE void leave_early() {
    if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_earlier_kernels();
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// What is read once should not push anything else out of L2.
template <bool READS_ONCE>
DEVICE u64 cache_policy() {
    u64 policy;
    if constexpr (READS_ONCE) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    }
    return policy;
}

extern __shared__ __align__(128) Chunk dynamic_shared[];

template <int LANES>
DEVICE void fill(float value, float (&values)[LANES]) {
    UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = value;
}

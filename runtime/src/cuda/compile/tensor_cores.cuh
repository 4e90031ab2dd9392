// The 16 x 8 x 16 tensor-core matmul, and the copies that feed it.
//
// Tensor cores have no true f32, so for f32 the same fragments are multiplied with shuffles. That
// is slow, but it lets the sharp f32 checks run the very kernels that bf16 and f16 run.
//
// A lane is number `lane % 4` of quad `lane / 4`. Of a fragment it holds columns `2 * (lane % 4)`
// and the next, in the quad's row.

// Two neighbouring elements of a fragment.
template <class T>
struct Pair {
    u32 bits;

    static DEVICE Pair of(float first, float second) { return {narrow_two<T>(first, second)}; }
    static DEVICE Pair within(const Chunk& chunk, int index) { return {chunk.words[index]}; }

    DEVICE Pair times(float first, float second) const {
        return of(widen(T{u16(bits)}) * first, widen(T{u16(bits >> 16)}) * second);
    }

    // Element `index` of one chunk, and of another.
    static DEVICE Pair across(const Chunk& first, const Chunk& second, int index) {
        const u32 halves = index % 2 ? 0x7632 : 0x5410;
        return {__byte_perm(first.words[index / 2], second.words[index / 2], halves)};
    }
};

template <>
struct Pair<float> {
    float first, second;

    static DEVICE Pair of(float first, float second) { return {first, second}; }

    static DEVICE Pair within(const Chunk& chunk, int index) {
        return {__uint_as_float(chunk.words[2 * index]),
                __uint_as_float(chunk.words[2 * index + 1])};
    }

    static DEVICE Pair across(const Chunk& first, const Chunk& second, int index) {
        return {__uint_as_float(first.words[index]), __uint_as_float(second.words[index])};
    }

    DEVICE Pair times(float one, float other) const { return {first * one, second * other}; }

    DEVICE Pair from_lane(int lane) const {
        return {__shfl_sync(ALL_LANES, first, lane), __shfl_sync(ALL_LANES, second, lane)};
    }
};

// Half of the depth of the f32 matmul. Inlining it would multiply the code by a hundred.
__device__ __noinline__ float4 shuffled_product(Pair<float> upper, Pair<float> lower,
                                                Pair<float> b) {
    const int lane = threadIdx.x % 32;
    const auto dot = [](Pair<float> x, Pair<float> y) {
        return x.first * y.first + x.second * y.second;
    };
    float4 sums = {};
    UNROLL for (int member = 0; member < 4; member++) {
        const int row = lane / 4 * 4 + member, column = lane % 4 * 8 + member;
        const auto top = upper.from_lane(row), bottom = lower.from_lane(row);
        const auto left = b.from_lane(column), right = b.from_lane(column + 4);
        sums.x += dot(top, left);
        sums.y += dot(top, right);
        sums.z += dot(bottom, left);
        sums.w += dot(bottom, right);
    }
    return sums;
}

// `c += a * b`. The pairs of `a` are: upper rows, lower rows, then both again 8 deeper.
template <class T>
DEVICE void mma(float (&c)[4], const Pair<T> (&a)[4], Pair<T> b, Pair<T> b_deeper) {
#define MMA(type)                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                         \
        ".f32 "                                                                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
        : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b.bits), \
          "r"(b_deeper.bits))
    if constexpr (SAME<T, bf16>) {
        MMA("bf16");
    } else if constexpr (SAME<T, f16>) {
        MMA("f16");
    } else {
        const float4 near = shuffled_product(a[0], a[1], b);
        const float4 far = shuffled_product(a[2], a[3], b_deeper);
        c[0] += near.x + far.x;
        c[1] += near.y + far.y;
        c[2] += near.z + far.z;
        c[3] += near.w + far.w;
    }
#undef MMA
}

// `c += a * b` for fragments that were loaded a chunk a lane. That visits the depth out of order,
// which a sum does not mind so long as both sides agree.
template <class T>
DEVICE void mma_chunks(float (&c)[4], const Chunk& upper, const Chunk& lower, const Chunk& b) {
    using P = Pair<T>;
    UNROLL for (int pair = 0; pair < PER_CHUNK<T> / 2; pair += 2) {
        const P a[] = {P::within(upper, pair), P::within(lower, pair), P::within(upper, pair + 1),
                       P::within(lower, pair + 1)};
        mma(c, a, P::within(b, pair), P::within(b, pair + 1));
    }
}

// Reads four 8 x 8 fragments from shared memory. Lane `8 * f + r` points at row `r` of fragment
// `f`.
template <bool TRANSPOSED, class T>
DEVICE void load_fragments(Pair<T> (&fragments)[4], const T* row) {
#define LOAD(layout)                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(fragments[0].bits), "=r"(fragments[1].bits), "=r"(fragments[2].bits), \
                   "=r"(fragments[3].bits)                                                    \
                 : "r"(shared_address(row)))
    if constexpr (SAME<T, float>) {
        const int quad = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
        UNROLL for (int fragment = 0; fragment < 4; fragment++) {
            const auto at = [&](int r, int column) {
                const u64 pointer = __shfl_sync(ALL_LANES, u64(row), 8 * fragment + r);
                return reinterpret_cast<const float*>(pointer)[column];
            };
            fragments[fragment] = TRANSPOSED ? Pair<T>{at(first, quad), at(first + 1, quad)}
                                             : Pair<T>{at(quad, first), at(quad, first + 1)};
        }
    } else if constexpr (TRANSPOSED) {
        LOAD(".trans");
    } else {
        LOAD("");
    }
#undef LOAD
}

// Starts to copy a chunk into shared memory, or zeros if it is not `present`.
DEVICE void start_copy(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

// The same for data that is read once, and so should not push anything else out of L2.
// NVRTC 13.0 makes an illegal instruction of this if it finds a part of `to` to be the same for the
// whole warp.
DEVICE void start_streaming_copy(void* to, const void* from, bool present) {
    const u64 policy = cache_policy<true>();
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(present ? 16 : 0), "l"(policy)
                 : "memory");
}

// The same for 4 or 8 bytes.
template <int BYTES>
DEVICE void start_small_copy(void* to, const void* from, bool present) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(BYTES), "r"(present ? BYTES : 0)
                 : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `PENDING` of this thread's groups are still under way.
template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

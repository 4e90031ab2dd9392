// What every use of Hopper's wgmma needs. The host writes `start_wgmma`; see `wgmma.rs`.
// Even sums that it overwrites must have values, or early releases of NVRTC 12 serialise it.

// Tells the tensor cores of rows in shared memory that are 128 bytes long and swizzled, in groups
// of eight. A transposed matrix that is wider goes on in strips of `strip_rows`.
DEVICE u64 describe_lines(const void* first, int strip_rows = 8) {
    constexpr u64 GROUP_STRIDE = 8 * 128 / 16, SWIZZLE_128 = 1;
    return shared_address(first) % (1 << 18) / 16 | strip_rows / 8 * GROUP_STRIDE << 16 |
           GROUP_STRIDE << 32 | SWIZZLE_128 << 62;
}

// Called between a thread's writes to shared memory and the barrier after which they are
// multiplied.
DEVICE void publish_to_tensor_cores() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps other uses of the registers on their side of this point. The compiler does not know that
// matmuls go on after they have been issued. Nested range loops here would not unroll, and the
// arrays would go to local memory.
template <int COUNT>
DEVICE void pin(float (&sums)[COUNT][4]) {
    UNROLL for (int index = 0; index < 4 * COUNT; index++) {
        asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
    }
}

template <class T, int COUNT>
DEVICE void pin(Pair<T> (&factors)[COUNT][4]) {
    UNROLL for (int index = 0; index < 4 * COUNT; index++) {
        asm volatile("" : "+r"(factors[index / 4][index % 4].bits)::"memory");
    }
}

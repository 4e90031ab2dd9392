// Hopper's TMA.

// A tensor in memory, and the size of the boxes that are copied from it; see `TensorMap` in Rust.
struct alignas(64) TensorMap {
    u64 opaque[16];

    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

using OptionalMap = TensorMap;

// Starts to copy the box whose corner is at `column` and `row`. What lies outside becomes zeros.
// It arrives at the same place in each of the cluster's first `BLOCKS`.
template <int BLOCKS = 1>
DEVICE void start_box(Line* to, const TensorMap& map, int column, int row, Barrier& barrier) {
#define COPY(multicast, mask)                                                                   \
    asm volatile(                                                                               \
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
        " [%0], [%1, {%2, %3}], [%4]" mask ";" ::"r"(shared_address(to)),                       \
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)),                        \
        "h"(u16((1 << BLOCKS) - 1))                                                             \
        : "memory")
    if constexpr (BLOCKS > 1) {
        COPY(".multicast::cluster", ", %5");
    } else {
        COPY("", "");
    }
#undef COPY
}

// The same for a run of bytes.
template <bool READS_ONCE>
DEVICE void start_run(void* to, const void* from, int bytes, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(cache_policy<READS_ONCE>())
        : "memory");
}

// Whether this is the thread that feeds the first `WARPGROUPS`.
template <int WARPGROUPS>
DEVICE bool is_feeder() {
    return own_warp() == 4 * WARPGROUPS && is_elected();
}

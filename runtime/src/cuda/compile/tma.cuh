// Hopper's TMA.

// A tensor in memory, and the size of the boxes that are copied from it; see `TensorMap` in Rust.
struct alignas(64) TensorMap {
    u64 opaque[16];

    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// Starts to copy the box whose corner is at `column` and `row`. What lies outside becomes zeros.
DEVICE void start_box(Line* to, const TensorMap& map, int column, int row, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
}

// Whether this is the thread that feeds the first `WARPGROUPS`. The compiler knows that
// `elect` picks only one, and so starts copies without a loop over the lanes.
template <int WARPGROUPS>
DEVICE bool is_feeder() {
    if (own_warp() != 4 * WARPGROUPS) return false;
    u32 is_elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(is_elected));
    return is_elected;
}

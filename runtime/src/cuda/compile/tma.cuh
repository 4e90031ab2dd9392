// Hopper's TMA, and the barriers by which one warp feeds the warpgroups that multiply.

constexpr int WARPGROUP_THREADS = 128, WARPGROUP_ROWS = 64;

// A row of a box, as the engine swizzles it and as the tensor cores read it.
using Line = Chunk[8];

// A tensor in memory, and the size of the boxes that are copied from it; see `TensorMap` in Rust.
struct alignas(64) TensorMap {
    u64 opaque[16];

    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

struct Barrier {
    u64 word;

    DEVICE void set_up(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
    }

    // Arrives, and holds the barrier until copies have brought this much.
    DEVICE void expect(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    // Arrives once for the warp, in each of the cluster's first `BLOCKS`.
    template <int BLOCKS = 1>
    DEVICE void arrive() {
        const int lane = threadIdx.x % 32;
        if (lane >= BLOCKS) return;
        if constexpr (BLOCKS == 1) {
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                         : "memory");
        } else {
            asm volatile(
                "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(lane, this))
                : "memory");
        }
    }

    // Waits for the end of an even or odd lap. Lap -1 has ended from the start.
    DEVICE void wait(int lap) {
        asm volatile(
            "{ .reg .pred ended;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
            "@!ended bra again; }" ::"r"(shared_address(this)),
            "r"(lap & 1)
            : "memory");
    }
};

// A place in a ring of stages.
template <int STAGES>
struct Cursor {
    int stage = 0, lap = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, lap++;
    }
};

// The barriers of a ring, which one thread fills and some warps empty.
template <int STAGES>
struct Ring {
    Barrier filled[STAGES], emptied[STAGES];

    DEVICE void set_up(int warps) {
        for (int stage = threadIdx.x; stage < STAGES; stage += blockDim.x) {
            filled[stage].set_up(1);
            emptied[stage].set_up(warps);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    // Waits until the stage is free, and gives the barrier for its copies.
    DEVICE Barrier& claim(Cursor<STAGES> at, int bytes) {
        emptied[at.stage].wait(at.lap - 1);
        filled[at.stage].expect(bytes);
        return filled[at.stage];
    }

    DEVICE void wait(Cursor<STAGES> at) { filled[at.stage].wait(at.lap); }

    DEVICE void release(Cursor<STAGES>& at) {
        emptied[at.stage].arrive();
        at.advance();
    }
};

// Starts to copy the box whose corner is at `column` and `row`. What lies outside becomes zeros.
DEVICE void start_box(Line* to, const TensorMap& map, int column, int row, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
        : "memory");
}

// The warpgroups that multiply take the registers that the one that copies gives up.
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }

// The compiler then knows that it is the same for the whole warp.
DEVICE int own_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0); }

// Whether this is the thread that feeds the first `WARPGROUPS`. The compiler knows that
// `elect` picks only one, and so starts copies without a loop over the lanes.
template <int WARPGROUPS>
DEVICE bool is_feeder() {
    if (__shfl_sync(ALL_LANES, threadIdx.x / 32, 0) != 4 * WARPGROUPS) return false;
    u32 is_elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(is_elected));
    return is_elected;
}

// Barrier 0 is that of `__syncthreads`.
template <int THREADS>
DEVICE void meet_at(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

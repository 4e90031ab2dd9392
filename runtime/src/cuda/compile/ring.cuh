// Warp specialisation: the barriers by which some warps feed those that multiply.

constexpr int WARPGROUP_THREADS = 128, WARPGROUP_ROWS = 64;

// A cache line of a row, swizzled as TMA writes it and as the tensor cores read it.
using Line = Chunk[8];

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

    // Arrives for this thread, once the copies that it has started with `start_copy` have ended.
    DEVICE void arrive_after_copies() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

    // Waits for the end of an even or odd lap. Lap -1 has ended from the start.
    DEVICE void wait(int lap) {
        asm volatile(
            "{ .reg .pred ended;\n"
#if __CUDA_ARCH__ >= 900
            "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#else
            "again: mbarrier.test_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
#endif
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

// The barriers of a ring, which some threads fill and some warps empty.
template <int STAGES>
struct Ring {
    Barrier filled[STAGES], emptied[STAGES];

    DEVICE void set_up(int warps, int fillers = 1) {
        for (int stage = threadIdx.x; stage < STAGES; stage += blockDim.x) {
            filled[stage].set_up(fillers);
            emptied[stage].set_up(warps);
        }
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }

    DEVICE void wait_until_free(Cursor<STAGES> at) { emptied[at.stage].wait(at.lap - 1); }

    // Waits until the stage is free, and gives the barrier for its copies.
    DEVICE Barrier& claim(Cursor<STAGES> at, int bytes) {
        wait_until_free(at);
        filled[at.stage].expect(bytes);
        return filled[at.stage];
    }

    DEVICE void wait(Cursor<STAGES> at) { filled[at.stage].wait(at.lap); }

    template <int BLOCKS = 1>
    DEVICE void release(Cursor<STAGES>& at) {
        emptied[at.stage].template arrive<BLOCKS>();
        at.advance();
    }
};

// The warpgroups that multiply take the registers that the one that copies gives up, down to
// `LEFT`.
template <int LEFT = 40>
DEVICE void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - LEFT) / 2));
}

template <int LEFT = 40>
DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT));
}

DEVICE int own_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0); }

// The same lane of a whole warp each time. The compiler knows that `elect` picks only one, and so
// starts TMA's copies without a loop over the lanes.
DEVICE bool is_elected() {
    u32 is_one;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                 : "=r"(is_one));
    return is_one;
}

// Barrier 0 is that of `__syncthreads`.
template <int THREADS>
DEVICE void meet_at(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// The same, with a vote.
template <int THREADS>
DEVICE bool holds_for_all(int barrier, bool own) {
    int all;
    asm volatile(
        "{ .reg .pred vote;\n"
        "setp.ne.s32 vote, %1, 0;\n"
        "bar.red.and.pred vote, %2, %3, vote;\n"
        "selp.s32 %0, 1, 0, vote; }"
        : "=r"(all)
        : "r"(int(own)), "r"(barrier), "n"(THREADS)
        : "memory");
    // The compiler then knows that it is the same for the whole warp.
    return __all_sync(ALL_LANES, all);
}

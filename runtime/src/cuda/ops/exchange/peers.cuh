// One-shot collectives between GPUs that can read each other's memory.
//
// Each rank's input lies in a slot of its own shared memory. The ranks meet once, and then each
// reads all the inputs itself. Exchanges take turns at two slots: a rank that has come to one
// meeting has finished reading for the one before, so that slot is free again.
//
// Given: RANKS, MOST_BLOCKS, HEAD_BYTES, PATIENCE_SECONDS, SHARES_GPU.

// The start of each rank's shared memory. Block `b` of a rank meets block `b` of the others.
struct Meetings {
    u32 arrived[MOST_BLOCKS][RANKS];
    u32 held[MOST_BLOCKS];
};
static_assert(sizeof(Meetings) <= HEAD_BYTES);

struct PeerTable {
    Meetings* of[RANKS];
    // Host memory. Once the host or a kernel has set it, nobody waits any more.
    volatile u32* given_up;
    i64 rank;
};

// Bytes from this rank's shared memory to each rank's.
__shared__ i64 distances[RANKS];

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

DEVICE void wait_for(const u32* arrived, u32 meeting, volatile u32* given_up) {
    constexpr int LOOKS_PER_CHECK = 1024;
    const u64 started = nanoseconds();
    while (true) {
        for (int look = 0; look < LOOKS_PER_CHECK; look++) {
            u32 latest;
            asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(latest) : "l"(arrived) : "memory");
            if (int(latest - meeting) >= 0) return;
        }
        if (i64(nanoseconds() - started) > PATIENCE_SECONDS * 1000000000ll) *given_up = 1;
        if (*given_up) return;
    }
}

// Returns once every rank's input is complete.
DEVICE void meet(const PeerTable& peers) {
    // Kernels that start early would fill a shared GPU, and keep out the ranks that they wait for.
    if (!SHARES_GPU) let_next_kernel_start();
    wait_for_earlier_kernels();
    Meetings* const own = peers.of[peers.rank];
    const u32 meeting = own->held[blockIdx.x] + 1;
    if (threadIdx.x < RANKS) {
        Meetings* const other = peers.of[threadIdx.x];
        distances[threadIdx.x] = reinterpret_cast<i64>(other) - reinterpret_cast<i64>(own);
        asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&other->arrived[blockIdx.x][peers.rank]),
                     "r"(meeting)
                     : "memory");
        wait_for(&own->arrived[blockIdx.x][threadIdx.x], meeting, peers.given_up);
    }
    __syncthreads();
    if (threadIdx.x == 0) own->held[blockIdx.x] = meeting;
    if (SHARES_GPU) let_next_kernel_start();
}

// The same place in another rank's shared memory.
template <class T>
DEVICE const T* on_rank(int rank, const T* own) {
    return reinterpret_cast<const T*>(reinterpret_cast<i64>(own) + distances[rank]);
}

// Every rank adds in the same order, so all get the same bits.
template <class T, int LANES>
DEVICE void load_sum(const T* own, float (&sums)[LANES]) {
    fill(0.0f, sums);
    UNROLL for (int rank = 0; rank < RANKS; rank++) {
        float terms[LANES];
        load(on_rank(rank, own), terms);
        UNROLL for (int lane = 0; lane < LANES; lane++) sums[lane] += terms[lane];
    }
}

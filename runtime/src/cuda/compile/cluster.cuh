// Hopper's clusters: a few blocks that run at one time, and see each other's shared memory.

// Where the same place lies in another block of the cluster.
DEVICE u32 address_in(int block, const void* own) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(block));
    return address;
}

template <class Value>
DEVICE const Value* place_in(int block, const Value* own) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}

// Threads that have left the kernel are not waited for. Showing what was written takes longer.
template <bool SHOWS_WRITES>
DEVICE void meet_cluster() {
    if constexpr (SHOWS_WRITES) {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    } else {
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
}

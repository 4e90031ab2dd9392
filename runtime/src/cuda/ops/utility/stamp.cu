// Notes when the earlier kernels ended, in nanoseconds, and lets the next start as early as ever.

extern "C" __global__ void stamp(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    *time = now;
}

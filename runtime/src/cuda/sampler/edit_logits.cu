// Applies biases, penalties and masks to rows of logits in place, as `processors.rs` does on the
// host. A block takes a row.

extern "C" __global__ void __launch_bounds__(THREADS) edit_logits(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const RowEdits row = reinterpret_cast<const RowEdits*>(edits)[blockIdx.x];
    float* const logits = rows + i64(blockIdx.x) * VOCABULARY;
    for (int at = threadIdx.x; at < row.count; at += THREADS) {
        Edit& listed = reinterpret_cast<Edit*>(edits + row.list)[at];
        const auto [id, bias, count] = listed;
        if (id - first_id >= VOCABULARY) continue;
        float logit = listed.bias = logits[id - first_id];
        logit += bias;
        if (count > 0)
            logit = logit < 0.0f ? __fmul_rn(logit, row.repetition_penalty)
                                 : logit / row.repetition_penalty;
        if (count > 1) logit -= row.presence_penalty + __fmul_rn(count - 1, row.frequency_penalty);
        logits[id - first_id] = logit;
    }
    if (!row.mask) return;
    __syncthreads();
    for (int at = threadIdx.x; at < VOCABULARY; at += THREADS) {
        const u32 id = first_id + at;
        if (!(edits[row.mask + id / 32] >> id % 32 & 1)) logits[at] = -infinity();
    }
}

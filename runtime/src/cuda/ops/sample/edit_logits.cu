// Applies biases, bans and the repetition penalty to rows of logits in place, as `processors.rs`
// does on the host. A block takes a row.
//
// Given: VOCABULARY, THREADS.

struct alignas(8) Edit {
    u32 id : 31, has_occurred : 1;
    float bias;
};

// The logits are those of the ids from `first_id` on.
extern "C" __global__ void __launch_bounds__(THREADS) edit_logits(PARAMS) {
    let_next_kernel_start();
    const RowEdits row = all[blockIdx.x];
    // The host may have listed the edits before it knew the row's own token.
    const u32 last = ids[logit_rows[blockIdx.x]];
    wait_for_earlier_kernels();
    if (row.penalty == 0.0f) return;

    const auto apply = [&](u32 id, float bias, bool has_occurred) {
        if (id - first_id >= VOCABULARY) return;
        float& logit = rows[i64(blockIdx.x) * VOCABULARY + (id - first_id)];
        const float biased = logit + bias;
        const float penalised = biased < 0.0f ? biased * row.penalty : biased / row.penalty;
        logit = has_occurred ? penalised : biased;
    };
    const Edit* edits =
        reinterpret_cast<const Edit*>(u64(row.address_high) << 32 | row.address_low);
    bool lists_last = false;
    for (int at = threadIdx.x; at < row.count; at += THREADS) {
        const Edit edit = edits[at];
        lists_last |= edit.id == last;
        apply(edit.id, edit.bias, edit.has_occurred || edit.id == last);
    }
    if (!__syncthreads_or(lists_last) && threadIdx.x == 0) apply(last, 0.0f, true);
}

// Samples a token from each row of logits, as `sampling.rs` does on the host: `filter` finds the
// logits that top-k and top-p keep, and `choose` takes the largest of them after adding Gumbel
// noise.
//
// Given: VOCABULARY, THREADS. The logits are those of the ids from `first_id` on.

// What the kernels hand on about a row. `best` and `arrivals` are zero between steps.
struct Tally {
    u64 best;
    u32 arrivals, cutoff;
    float top, to_key;

    // How far a logit lies below the top, in fixed point.
    DEVICE u32 key(float logit) const { return u32(fminf((top - logit) * to_key, 0x1p30f)); }
};

static_assert(sizeof(Tally) == TALLY_BYTES);

// `LogitEdit` in `processors.rs`. Once it has been made, `bias` holds the logit as it was.
struct Edit {
    u32 id;
    float bias;
    u32 count;
};

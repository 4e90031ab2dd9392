// From a query's product with a key to that key's weight.
//
// Given: WINDOW, SCALE and SOFT_CAP, where a window or a cap of 0 means none. A window starts at a
// multiple of WINDOW_CHUNK. A Head, which has a sink if HAS_SINK, and a score function if
// IS_SCORED. IS_LINEAR_BIAS if that only adds something linear in the key's position, and
// HEAD_IS_READY if no kernel computes the operands of either.

// Stands for the largest of no scores. Unlike minus infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;

// A score's weight is 2 to the power of `TO_EXPONENT` times it. Unless a score function needs the
// score itself, that factor has the scale or the cap in it.
constexpr float LAST_FACTOR = SOFT_CAP > 0 ? SOFT_CAP : SCALE;
constexpr float TO_EXPONENT = (IS_SCORED && !IS_LINEAR_BIAS ? 1.0f : LAST_FACTOR) * LOG2_E;
constexpr float TO_CAP = SCALE / (SOFT_CAP > 0 ? SOFT_CAP : 1.0f);

// `tanh.approx` is one instruction, and four times as exact as bf16.
DEVICE float capped(float dot) {
    if constexpr (SOFT_CAP > 0 && SAME<T, bf16>) {
        asm("tanh.approx.f32 %0, %1;" : "=f"(dot) : "f"(dot * TO_CAP));
        return dot;
    }
    return SOFT_CAP > 0 ? tanhf(dot * TO_CAP) : dot;
}

// `query` and `key` are positions.
DEVICE float linear_bias(const Head& head, float query, float key) {
    return head.shaped(0.0f, query, key) * (1.0f / LAST_FACTOR);
}

DEVICE float score_of(const Head& head, float dot, float query, float key) {
    if constexpr (IS_LINEAR_BIAS) return capped(dot) + linear_bias(head, query, key);
    return IS_SCORED ? head.shaped(capped(dot) * LAST_FACTOR, query, key) : capped(dot);
}

// For a token's own key. It starts a running softmax, so it must be finite.
DEVICE float own_score(const Head& head, float dot, int position) {
    const float score = score_of(head, dot, position, position);
    return IS_SCORED ? fmaxf(score, NO_SCORE) : score;
}

DEVICE float weight_of(float score, float largest) {
    return power_of_two((score - largest) * TO_EXPONENT);
}

// What the mixed values are divided by.
DEVICE float with_sink(const Head& head, float total, float largest) {
    return HAS_SINK ? total + power_of_two(head.sink() * LOG2_E - largest * TO_EXPONENT) : total;
}

// The earliest position that a token sees.
DEVICE int first_visible(int position) {
    return WINDOW > 0 ? max(0, position + 1 - WINDOW) / WINDOW_CHUNK * WINDOW_CHUNK : 0;
}

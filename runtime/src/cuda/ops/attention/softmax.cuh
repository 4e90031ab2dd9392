// From a query's product with a key to that key's weight.
//
// Given: WINDOW, SCALE and SOFT_CAP. A window or a cap of 0 means none.

// Stands for the largest of no scores. Unlike minus infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;

// A score is `capped(q . k)`, and its weight is 2 to the power of `TO_EXPONENT` times that.
constexpr float TO_EXPONENT = (SOFT_CAP > 0 ? SOFT_CAP : SCALE) * LOG2_E;
constexpr float TO_CAP = SCALE / (SOFT_CAP > 0 ? SOFT_CAP : 1.0f);

DEVICE float capped(float dot) { return SOFT_CAP > 0 ? tanhf(dot * TO_CAP) : dot; }

DEVICE float weight_of(float score, float largest) {
    return power_of_two((score - largest) * TO_EXPONENT);
}

// The earliest position that a token sees.
DEVICE int first_visible(int position) { return WINDOW > 0 ? max(0, position + 1 - WINDOW) : 0; }

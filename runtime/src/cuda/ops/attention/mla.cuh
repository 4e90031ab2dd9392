// What the kernels of absorbed latent attention share. Each head of a token has a query of
// VALUE_WIDTH that meets the latents, and one of HEAD_WIDTH that meets the rotary keys.
//
// Given: HEADS, KEYS at a time, PADDED_VALUE_WIDTH, PARTIAL_BYTES, and the PICKS of sparse
// attention or 0.

constexpr int BLOCK_HEADS = 16;
constexpr int HEAD_BLOCKS = ceil_div(HEADS, BLOCK_HEADS);

// Attention over one split of the positions, before the division by `total`.
struct Partial {
    float largest[BLOCK_HEADS], total[BLOCK_HEADS], mixed[BLOCK_HEADS][PADDED_VALUE_WIDTH];
};
static_assert(sizeof(Partial) == PARTIAL_BYTES);

// How many keys a token sees.
DEVICE int count_of(int position) { return PICKS > 0 ? min(position + 1, PICKS) : position + 1; }

// The length of each of at most `most` splits of `count` positions.
DEVICE int split_length(int count, int most) { return round_up(ceil_div(count, most), KEYS); }

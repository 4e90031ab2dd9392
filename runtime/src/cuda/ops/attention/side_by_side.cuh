// Decoding is bound by memory and a prompt's attention by arithmetic, so in a mixed step they run
// side by side, each on its share of the SMs. Both kernels start a block for every SM, and work out
// alike which of those stay.

// Round figures for Hopper, in nanoseconds of one SM.
constexpr float PROMPT_TILE_TIME = 3000.0f, PROMPT_POSITION_TIME = 0.12f * HEAD_WIDTH;
constexpr float BYTES_PER_NANOSECOND = 4000.0f;
// This share of the SMs is enough to keep memory busy.
constexpr float READERS = 0.65f;

DEVICE int blocks_for_prompts(const AttentionWork& work) {
    if (work.decoding == 0) return gridDim.x;
    const float prompts =
        KV_HEADS * GROUP *
        (work.prompt_tiles * PROMPT_TILE_TIME + work.prompt_positions * PROMPT_POSITION_TIME);
    const float decoding =
        work.decoded_positions * (KV_HEADS * 2 * KEY_PITCH * sizeof(Cached)) / BYTES_PER_NANOSECOND;
    const float to_end_together = prompts / (prompts + decoding * READERS * gridDim.x) * gridDim.x;
    return max(1, min(int(ceilf(to_end_together)),
                      min(work.prompt_tiles * KV_HEADS * GROUP, int(gridDim.x) - 1)));
}

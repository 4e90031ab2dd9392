// What the kernels of the gated delta rule share. A head's state `S` is `[value][key]`, in f32.
//
// Within a CHUNK of tokens that starts from `S`, let `g[t]` be the decay up to token `t`. What the
// tokens write is `D = (I + A)^-1 beta (V - (g K) S^T)`, where `A[t][s] = beta[t] k[t] . k[s] g[t]
// / g[s]` for `s < t`. Only `V - ..` depends on `S`, so `prepare.cu` does the rest for all chunks
// at once.
//
// Given: T, the types of a Decay and a Beta, HEADS, the GROUP of them that shares a key, KEY_WIDTH,
// VALUE_WIDTH, a head's DECAYS, the inputs' pitches, CHUNK, TILE_ROWS and PREPARED_WIDTH.

constexpr int WIDTH = round_up(KEY_WIDTH, 16), PADDED_DECAYS = round_up(DECAYS, 16);

// For one head of token `t`. No factor is above 1, however strong the decay.
struct Factors {
    // Times `g[t]`.
    T q[WIDTH], k[WIDTH];
    // Times the decay from `t` to the chunk's end.
    T k_to_end[WIDTH];
    // Row `t` of `(I + A)^-1 beta`, and its scores `q[t] . k[s] g[t] / g[s]` for `s <= t`.
    T solution[CHUNK], scores[CHUNK];
};

struct alignas(16) Prepared {
    Factors factors;
    // Over the whole chunk. Only its first token has them.
    float decays[PADDED_DECAYS];
};
static_assert(sizeof(Prepared) == PREPARED_WIDTH * sizeof(T));

DEVICE float* state_of(float* states, const SequenceRows& sequence, int head, int value) {
    return states + ((i64(sequence.slot) * HEADS + head) * VALUE_WIDTH + value) * KEY_WIDTH;
}

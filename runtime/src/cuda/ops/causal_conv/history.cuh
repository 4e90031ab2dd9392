// What a convolution keeps of a sequence: a ring of its last TAPS inputs, in f32. An input replaces
// the only one that its own token does not need, so blocks that share a channel cannot race.

template <int TAPS, int WIDTH>
DEVICE float* in_history(float* history, const SequenceRows& sequence, int position, int column) {
    return history + (i64(sequence.slot) * TAPS + position % TAPS) * WIDTH + column;
}

// What the kernels of a selective scan share. For each token and channel,
//
//     h = exp(rate * dt) * h + dt * x * b,    out = h . c + d * x
//
// where `h` has STATE elements, and is kept in f32. A head is DIM channels that share `dt`, `rate`
// and `d`, and a group is a run of heads that share `b` and `c`.
//
// Given: T; the types Step of `dt`, Rate of `a_log` and Skip of `d`; GROUPS, HEADS in all, DIM and
// STATE. DECAYS_APART if each element of `h` has a rate of its own, and WEIGHTS_ARE_READY if no
// kernel computes `a_log` or `d`.

constexpr int CHANNELS = HEADS * DIM, GROUP_HEADS = HEADS / GROUPS;

DEVICE float rate_of(const Rate* a_log, int head, int element) {
    return -expf(widen(a_log[DECAYS_APART ? head * STATE + element : head]));
}

DEVICE float* state_of(float* states, const SequenceRows& sequence, int channel) {
    return states + (i64(sequence.slot) * CHANNELS + channel) * STATE;
}

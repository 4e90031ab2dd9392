// The delta rule token by token, for the sequences that decode, or for all if it `takes_prompts`.
// Eight lanes keep a row of the state, which is on its way before the earlier kernels have ended.
//
// Given: THREADS.

constexpr int ROWS = THREADS / 8, HEAD_BLOCKS = ceil_div(VALUE_WIDTH, ROWS);
constexpr int LANES = KEY_WIDTH % 4 == 0 ? 4 : 1, TURNS = ceil_div(KEY_WIDTH, 8 * LANES);
constexpr int PADDED = 8 * LANES * TURNS;

extern "C" __global__ void __launch_bounds__(THREADS) delta_recurrent(PARAMS) {
    let_next_kernel_start();
    const SequenceRows sequence = sequences[blockIdx.y];
    if (sequence.rows == 0 || (sequence.rows > 1 && !takes_prompts)) return leave_early();
    const int head = blockIdx.x / HEAD_BLOCKS,
              value = blockIdx.x % HEAD_BLOCKS * ROWS + threadIdx.x / 8;
    const auto column_of = [](int turn) { return int(8 * turn + threadIdx.x % 8) * LANES; };
    const auto is_inside = [&](int turn) {
        return value < VALUE_WIDTH && column_of(turn) < KEY_WIDTH;
    };

    float* const stored = state_of(states, sequence, head, value);
    float state[TURNS][LANES] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if (sequence.first_position > 0 && is_inside(turn))
            load(stored + column_of(turn), state[turn]);
    }
    wait_for_earlier_kernels();

    __shared__ __align__(16) float queries[PADDED], keys[PADDED], decays[PADDED];
    for (i64 row = sequence.first_row; row < sequence.first_row + sequence.rows; row++) {
        const float given =
            value < VALUE_WIDTH ? widen(v[row * V_PITCH + head * VALUE_WIDTH + value]) : 0.0f;
        const float strength = widen(beta[row * BETA_PITCH + head]);
        for (int at = threadIdx.x; at < PADDED; at += THREADS) {
            const int column = head / GROUP * KEY_WIDTH + at;
            queries[at] = at < KEY_WIDTH ? widen(q[row * Q_PITCH + column]) : 0.0f;
            keys[at] = at < KEY_WIDTH ? widen(k[row * K_PITCH + column]) : 0.0f;
            decays[at] =
                expf(widen(decay[row * DECAY_PITCH + head * DECAYS + min(at, DECAYS - 1)]));
        }
        __syncthreads();

        float key[TURNS][LANES], others[LANES], recalled = 0.0f, result = 0.0f;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            load(keys + column_of(turn), key[turn]);
            load(decays + (DECAYS > 1 ? column_of(turn) : 0), others);
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                state[turn][lane] *= others[lane];
                recalled += state[turn][lane] * key[turn][lane];
            }
        }
        const float delta = strength * (given - across_lanes<8>(recalled, Sum()));
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            load(queries + column_of(turn), others);
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                state[turn][lane] += delta * key[turn][lane];
                result += state[turn][lane] * others[lane];
            }
        }
        result = across_lanes<8>(result, Sum());
        if (value < VALUE_WIDTH && threadIdx.x % 8 == 0)
            out[(row * HEADS + head) * VALUE_WIDTH + value] = narrow<T>(result);
        __syncthreads();
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if (is_inside(turn)) store(stored + column_of(turn), state[turn]);
    }
}

// A causal convolution over the tokens of any mix of sequences. A thread slides a window along a
// segment of a tile, for LANES channels.
//
// Only a chunk's first segment reaches back into the history, so that one also brings it up to
// date.
//
// Given: T, THREADS, LANES, X_PITCH, TAPS, and the SEGMENTS in a tile, of SEGMENT_ROWS each.

static_assert(TAPS <= SEGMENT_ROWS);

extern "C" __global__ void __launch_bounds__(THREADS, 3) causal_conv(PARAMS) {
    let_next_kernel_start();
    const Tile tile = tiles[blockIdx.x / SEGMENTS];
    const int skipped = blockIdx.x % SEGMENTS * SEGMENT_ROWS;
    const int column = (blockIdx.y * THREADS + threadIdx.x) * LANES;
    if (skipped >= tile.rows || column >= COLUMNS) return leave_early();
    const SequenceRows sequence = sequences[token_sequences[tile.first_row]];
    const int first = tile.first_position + skipped, rows = min(SEGMENT_ROWS, tile.rows - skipped);
    const auto row_of = [&](int position) -> i64 {
        return sequence.first_row + position - sequence.first_position;
    };
    const auto kept = [&](int position) {
        return in_history<TAPS, COLUMNS>(history, sequence, position, column);
    };

    float weights[LANES * TAPS], biases[LANES] = {}, window[TAPS][LANES] = {};
    if constexpr (LANES > 1) {
        load(weight + column * TAPS, weights);
    } else {
        UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = weight[column * TAPS + tap];
    }
    if (bias) load(bias + column, biases);
    wait_for_earlier_kernels();
    UNROLL for (int tap = 1; tap < TAPS; tap++) {
        const int position = first - TAPS + tap;
        if (position >= sequence.first_position) {
            load(x + row_of(position) * X_PITCH + column, window[tap]);
        } else if (position >= 0) {
            load(kept(position), window[tap]);
        }
    }

    // All the loads come before any store, which they could otherwise not overtake.
    constexpr int BATCH = SEGMENTS == 1 ? 1 : LANES == 1 ? SEGMENT_ROWS : 8;
    for (int done = 0; done < rows; done += BATCH) {
        float inputs[BATCH][LANES];
        UNROLL for (int index = 0; index < BATCH; index++) {
            load(x + row_of(first + min(done + index, rows - 1)) * X_PITCH + column, inputs[index]);
        }
        UNROLL for (int index = 0; index < BATCH; index++) {
            if (done + index >= rows) break;
            float sums[PARTS][LANES];
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                sums[0][lane] = biases[lane];
                UNROLL for (int tap = 0; tap < TAPS; tap++) {
                    window[tap][lane] =
                        tap + 1 < TAPS ? window[(tap + 1) % TAPS][lane] : inputs[index][lane];
                    sums[0][lane] += weights[lane * TAPS + tap] * window[tap][lane];
                }
            }
            finish(sums, row_of(first + done + index), column, out, epilogue);
        }
    }

    if (first > sequence.first_position) return;
    const int end = first + sequence.rows;
    for (int position = max(first, end - TAPS); position < end; position++) {
        float inputs[LANES];
        load(x + row_of(position) * X_PITCH + column, inputs);
        store(kept(position), inputs);
    }
}

// A causal convolution over the tokens of any mix of sequences. A thread slides a window along a
// segment of a tile, for LANES channels. Each of up to three parts has blocks of its own.
//
// Only a chunk's first segment reaches back into the history, so that one also brings it up to
// date.
//
// Given: THREADS, the SEGMENTS in a tile, of SEGMENT_ROWS each, and Part0 to Part2, each with its
// Input and Out types, COLUMNS, X_PITCH, TAPS, LANES, BLOCKS and an Epilogue.

template <class Part>
struct ConvolutionOf {
    using Epilogue = typename Part::Epilogue;
    static constexpr int COLUMNS = Part::COLUMNS, X_PITCH = Part::X_PITCH;
    static constexpr int TAPS = Part::TAPS, LANES = Part::LANES;
    static_assert(TAPS <= SEGMENT_ROWS);

    const typename Part::Input* x;
    const float *weight, *bias;
    float* history;
    typename Part::Out* out;
    Operands<Epilogue> epilogue;

    DEVICE void finish(const float (&sums)[LANES], i64 index, int column) const {
        if constexpr (SAME<Epilogue, NoRegion>) {
            store(out + index * COLUMNS + column, sums);
        } else {
            Row<Epilogue, COLUMNS / LANES, ToMemory<Epilogue>> row(epilogue, index, column / LANES,
                                                                   {epilogue});
            row.fetch(WEIGHT);
            UNROLL for (int at = 0; at < Epilogue::INPUTS * LANES; at++) {
                if (Epilogue::origin(at / LANES) == 0)
                    row.kept[0][at / LANES][at % LANES] = sums[at % LANES];
            }
            Epilogue::body(row);
        }
    }

    DEVICE void run(int block, const Tile& tile, int skipped, const SequenceRows& sequence) const {
        const int column = (block * THREADS + threadIdx.x) * LANES;
        if (block < 0 || column >= COLUMNS) return;
        const int first = tile.first_position + skipped,
                  rows = min(SEGMENT_ROWS, tile.rows - skipped);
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
        UNROLL for (int tap = 1; tap < TAPS; tap++) {
            const int position = first - TAPS + tap;
            if (position >= 0 && position < sequence.first_position)
                load(kept(position), window[tap]);
        }
        wait_for_earlier_kernels();
        UNROLL for (int tap = 1; tap < TAPS; tap++) {
            const int position = first - TAPS + tap;
            if (position >= sequence.first_position)
                load(x + row_of(position) * X_PITCH + column, window[tap]);
        }

        // All the loads come before any store, which they could otherwise not overtake.
        constexpr int BATCH = SEGMENTS == 1 ? 1 : LANES == 1 ? SEGMENT_ROWS : 8;
        for (int done = 0; done < rows; done += BATCH) {
            float inputs[BATCH][LANES];
            UNROLL for (int index = 0; index < BATCH; index++) {
                load(x + row_of(first + min(done + index, rows - 1)) * X_PITCH + column,
                     inputs[index]);
            }
            UNROLL for (int index = 0; index < BATCH; index++) {
                if (done + index >= rows) break;
                float sums[LANES];
                UNROLL for (int lane = 0; lane < LANES; lane++) {
                    sums[lane] = biases[lane];
                    UNROLL for (int tap = 0; tap < TAPS; tap++) {
                        window[tap][lane] =
                            tap + 1 < TAPS ? window[(tap + 1) % TAPS][lane] : inputs[index][lane];
                        sums[lane] += weights[lane * TAPS + tap] * window[tap][lane];
                    }
                }
                finish(sums, row_of(first + done + index), column);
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
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) causal_conv(PARAMS) {
    let_next_kernel_start();
    const Tile tile = tiles[blockIdx.x / SEGMENTS];
    const int skipped = blockIdx.x % SEGMENTS * SEGMENT_ROWS, block = blockIdx.y;
    if (skipped >= tile.rows) return leave_early();
    const SequenceRows sequence = sequences[token_sequences[tile.first_row]];
    first.run(block, tile, skipped, sequence);
    if constexpr (Part1::BLOCKS > 0) second.run(block - Part0::BLOCKS, tile, skipped, sequence);
    if constexpr (Part2::BLOCKS > 0)
        third.run(block - Part0::BLOCKS - Part1::BLOCKS, tile, skipped, sequence);
}

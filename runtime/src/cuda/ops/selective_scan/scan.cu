// A selective scan that is parallel over time, for any rates. A block takes 32 channels of one
// sequence, and each of its warps a run of tokens.
//
// A warp first scans its run from a state of zero. From those results it works out the state that
// its run really starts with, and then scans it again.
//
// Given: THREADS, the pitches of the inputs, and the STATE_LANES of `b` and `c` that are read at
// once.

constexpr int WARPS = THREADS / 32, RUN = 16;
// The elements of the state that are scanned together.
constexpr int SLICE = 8;

DEVICE void load_slice(const T* row, int first, float (&values)[SLICE]) {
    if constexpr (STATE_LANES == SLICE) {
        load(row + first, values);
    } else {
        UNROLL for (int n = 0; n < SLICE; n++) values[n] =
            first + n < STATE ? widen(row[first + n]) : 0.0f;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) scan(PARAMS) {
    let_next_kernel_start();
    const SequenceRows sequence = sequences[blockIdx.y];
    if (sequence.rows == 0) return leave_early();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool has_channel = blockIdx.x * 32 + lane < CHANNELS;
    const int channel = min(int(blockIdx.x) * 32 + lane, CHANNELS - 1), head = channel / DIM;
    b += head / GROUP_HEADS * STATE, c += head / GROUP_HEADS * STATE;
    float* const state = state_of(states, sequence, channel);
    __shared__ float ends[WARPS][SLICE][32], durations[WARPS][32];
    wait_for_earlier_kernels();
    const float skip = widen(d[head]);

    for (int done = 0; done < sequence.rows; done += WARPS * RUN) {
        const i64 first_row = sequence.first_row + done + warp * RUN;
        const int rows = sequence.rows - done - warp * RUN;
        float steps[RUN] = {}, inputs[RUN] = {}, results[RUN] = {}, duration = 0;
        UNROLL for (int t = 0; t < RUN; t++) {
            if (t >= rows) continue;
            const float input = widen(x[(first_row + t) * X_PITCH + channel]);
            steps[t] = widen(dt[(first_row + t) * DT_PITCH + head]);
            inputs[t] = steps[t] * input, results[t] = skip * input, duration += steps[t];
        }
        durations[warp][lane] = duration;

        UNROLL_BY(1) for (int first = 0; first < STATE; first += SLICE) {
            float rates[SLICE], h[SLICE] = {}, shared[SLICE];
            UNROLL for (int n = 0; n < SLICE; n++) rates[n] =
                rate_of(a_log, head, min(first + n, STATE - 1));
            const auto advance = [&](int t) {
                load_slice(b + (first_row + t) * B_PITCH, first, shared);
                UNROLL for (int n = 0; n < SLICE; n++) {
                    h[n] = __expf(rates[n] * steps[t]) * h[n] + inputs[t] * shared[n];
                }
            };
            UNROLL for (int t = 0; t < RUN; t++) {
                if (t < rows) advance(t);
            }
            UNROLL for (int n = 0; n < SLICE; n++) {
                ends[warp][n][lane] = h[n];
                h[n] = sequence.first_position + done > 0 && first + n < STATE ? state[first + n]
                                                                               : 0.0f;
            }
            __syncthreads();

            for (int earlier = 0; earlier < warp; earlier++) {
                UNROLL for (int n = 0; n < SLICE; n++) {
                    h[n] =
                        __expf(rates[n] * durations[earlier][lane]) * h[n] + ends[earlier][n][lane];
                }
            }
            UNROLL for (int t = 0; t < RUN; t++) {
                if (t >= rows) continue;
                advance(t);
                load_slice(c + (first_row + t) * C_PITCH, first, shared);
                UNROLL for (int n = 0; n < SLICE; n++) results[t] += h[n] * shared[n];
            }
            UNROLL for (int n = 0; n < SLICE; n++) {
                if (warp == WARPS - 1 && has_channel && first + n < STATE) state[first + n] = h[n];
            }
            __syncthreads();
        }
        UNROLL for (int t = 0; t < RUN; t++) {
            if (t < rows && has_channel)
                out[(first_row + t) * CHANNELS + channel] = narrow<T>(results[t]);
        }
    }
}

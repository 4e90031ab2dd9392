// One token of each sequence through a selective scan, with the convolutions and the pointwise
// maths that give its inputs. A block takes BLOCK_CHANNELS of one group, and works out its
// `b` and `c` for itself. The last block of a group then runs the Tail, a reduction over the
// group's results.
//
// The state, the history and the weights are all on their way before the earlier kernels have
// ended.
//
// Given: THREADS, RESIDENT_BLOCKS, BLOCK_CHANNELS, the CHANNEL_LANES that share a channel, a Tail,
// and for each of X, Dt, B and C a Source: its Input type, WIDTH and PITCH, the TAPS of a
// convolution or 0, and a Region. Unless its RANK is 0, a matmul gives Dt from rows that lie
// RANK_PITCH apart.

constexpr int GROUP_CHANNELS = CHANNELS / GROUPS;
constexpr int GROUP_BLOCKS = ceil_div(GROUP_CHANNELS, BLOCK_CHANNELS);
// The elements that a lane has of a channel, and how many channels it sees.
constexpr int ELEMENTS = ceil_div(STATE, CHANNEL_LANES),
              TURNS = BLOCK_CHANNELS * CHANNEL_LANES / THREADS;
constexpr bool IN_CHUNKS = STATE % (CHANNEL_LANES * PER_CHUNK<float>) == 0;
static_assert(STATE <= THREADS && BLOCK_CHANNELS <= THREADS &&
              BLOCK_CHANNELS * CHANNEL_LANES % THREADS == 0);

// Catches the one output of a region.
struct ToRegister {
    mutable float value;

    DEVICE void operator()(int, i64, int, const float (&values)[1]) const { value = values[0]; }
};

struct Element {
    // What the scan takes, and what went into the convolution.
    float value, input;
};

template <class Source>
struct Feed {
    using Region = typename Source::Region;
    static constexpr int TAPS = Source::TAPS, WIDTH = Source::WIDTH;

    const typename Source::Input* x;
    const float *weight, *bias;
    float* history;
    Operands<Region> operands;

    // Fetches what can be read early, and returns the function that does the rest.
    DEVICE auto prepare(const SequenceRows& sequence, int column) const {
        return prepare<(TAPS > 0)>(sequence, column, prepare_convolution(sequence, column));
    }

    // If the region IS_FED, one of its inputs is what `first` gives.
    template <bool IS_FED, class First>
    DEVICE auto prepare(const SequenceRows& sequence, int column, First first) const {
        if constexpr (SAME<Region, NoRegion>) {
            return first;
        } else {
            Row<Region, WIDTH, ToRegister> row(operands, sequence.first_row, column, {});
            row.fetch(WEIGHT);
            return [=]() mutable {
                const Element element = IS_FED ? first() : Element{};
                row.fetch(ACTIVATION);
                UNROLL for (int input = 0; input < Region::INPUTS; input++) {
                    if (Region::origin(input) == 0) row.kept[0][input][0] = element.value;
                }
                Region::body(row);
                return Element{row.write.value, element.input};
            };
        }
    }

    DEVICE auto prepare_convolution(const SequenceRows& sequence, int column) const {
        float older = 0, newest = 1;
        if constexpr (TAPS > 0) {
            older = bias ? bias[column] : 0.0f, newest = weight[column * TAPS + TAPS - 1];
            UNROLL for (int tap = 0; tap < TAPS - 1; tap++) {
                const int position = sequence.first_position - TAPS + 1 + tap;
                const float input =
                    position < 0 ? 0.0f
                                 : *in_history<TAPS, WIDTH>(history, sequence, position, column);
                older += weight[column * TAPS + tap] * input;
            }
        }
        const auto* const place = x + i64(sequence.first_row) * Source::PITCH + column;
        return [=] {
            const float input = widen(*place);
            return Element{older + newest * input, input};
        };
    }

    DEVICE void remember(const SequenceRows& sequence, int column, Element element) const {
        if constexpr (TAPS > 0) {
            *in_history<TAPS, WIDTH>(history, sequence, sequence.first_position, column) =
                element.input;
        }
    }
};

DEVICE int channel_of(int turn) {
    return turn * (THREADS / CHANNEL_LANES) + threadIdx.x / CHANNEL_LANES;
}

// Fetches the weights of the block's `channels` from `first` on. The function that it returns
// gives a thread the sum of the channel that has its number.
DEVICE auto prepare_projection(const Projection& projection, i64 token, int first, int channels) {
    constexpr int CHUNK = PER_CHUNK<T>,
                  CHUNKS = ceil_div(RANK, CHUNK * CHANNEL_LANES) + (RANK == 0);
    const auto depth_of = [](int chunk) {
        return (chunk * CHANNEL_LANES + threadIdx.x % CHANNEL_LANES) * CHUNK;
    };
    const auto head_of = [=](int channel) { return (first + min(channel, channels - 1)) / DIM; };
    Chunk weights[TURNS][CHUNKS] = {};
    UNROLL for (int at = 0; at < TURNS * CHUNKS; at++) {
        const int turn = at / CHUNKS, depth = depth_of(at % CHUNKS);
        if (depth < RANK)
            weights[turn][at % CHUNKS] =
                load_chunk(projection.weight + head_of(channel_of(turn)) * RANK + depth);
    }
    const float bias = projection.bias ? widen(projection.bias[head_of(threadIdx.x)]) : 0.0f;
    const T* const x = projection.x + token * RANK_PITCH;
    return [=] {
        __shared__ float totals[BLOCK_CHANNELS];
        float sums[TURNS] = {};
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            float inputs[CHUNK] = {}, factors[CHUNK];
            if (depth_of(chunk) < RANK) load(x + depth_of(chunk), inputs);
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                load(reinterpret_cast<const T*>(&weights[turn][chunk]), factors);
                UNROLL for (int lane = 0; lane < CHUNK; lane++) sums[turn] +=
                    factors[lane] * inputs[lane];
            }
        }
        UNROLL for (int turn = 0; turn < TURNS; turn++) totals[channel_of(turn)] =
            across_lanes<CHANNEL_LANES>(sums[turn], Sum());
        __syncthreads();
        return Element{totals[min(int(threadIdx.x), channels - 1)] + bias};
    };
}

template <class Region>
DEVICE void run_tail(const Operands<Region>& operands, int index, u32* counters) {
    if constexpr (!SAME<Region, NoRegion>) {
        if (!arrives_last(counters + index, GROUP_BLOCKS)) return;
        Row<Region, THREADS, ToMemory<Region>> row(operands, index, threadIdx.x, {operands});
        row.fetch(WEIGHT);
        row.fetch(ACTIVATION);
        Region::body(row);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) scan_update(PARAMS) {
    let_next_kernel_start();
    const SequenceRows sequence = sequences[blockIdx.y];
    if (sequence.rows == 0) return leave_early();
    if constexpr (!WEIGHTS_ARE_READY) wait_for_earlier_kernels();
    const int thread = threadIdx.x, group = blockIdx.x / GROUP_BLOCKS;
    const int skipped = blockIdx.x % GROUP_BLOCKS * BLOCK_CHANNELS;
    const int first = group * GROUP_CHANNELS + skipped;
    const int channels = min(BLOCK_CHANNELS, GROUP_CHANNELS - skipped);
    const auto element_of = [&](int index) {
        return IN_CHUNKS ? thread % CHANNEL_LANES * ELEMENTS + index
                         : index * CHANNEL_LANES + thread % CHANNEL_LANES;
    };

    float h[TURNS][ELEMENTS] = {}, rates[TURNS][ELEMENTS];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int channel = first + min(channel_of(turn), channels - 1);
        const float* const state = state_of(states, sequence, channel);
        if constexpr (IN_CHUNKS) {
            if (sequence.first_position > 0) load(state + element_of(0), h[turn]);
        }
        UNROLL for (int index = 0; index < ELEMENTS; index++) {
            const int element = min(element_of(index), STATE - 1);
            if (!IN_CHUNKS && sequence.first_position > 0) h[turn][index] = state[element];
            rates[turn][index] = rate_of(a_log, channel / DIM, element) * LOG2_E;
        }
    }

    // Every thread reads one of each, which takes no branch, so all the loads are under way at
    // once.
    const int channel = first + min(thread, channels - 1), head = channel / DIM;
    const int element = group * STATE + min(thread, STATE - 1);
    const float skip = widen(d[head]);
    auto read_x = x.prepare(sequence, channel);
    auto read_dt = [&] {
        if constexpr (RANK > 0) {
            return dt.prepare<true>(
                sequence, head,
                prepare_projection(projection, sequence.first_row, first, channels));
        } else {
            return dt.prepare(sequence, head);
        }
    }();
    auto read_b = b.prepare(sequence, element);
    auto read_c = c.prepare(sequence, element);
    wait_for_earlier_kernels();
    const Element own_x = read_x(), own_b = read_b(), own_c = read_c(), own_dt = read_dt();

    __shared__ float steps[BLOCK_CHANNELS], inputs[BLOCK_CHANNELS], skips[BLOCK_CHANNELS];
    __shared__ __align__(16) float shared_b[STATE], shared_c[STATE];
    if (thread < channels) {
        steps[thread] = own_dt.value, inputs[thread] = own_dt.value * own_x.value;
        skips[thread] = skip * own_x.value;
        x.remember(sequence, channel, own_x);
        if (channel % DIM == 0) dt.remember(sequence, head, own_dt);
    }
    if (thread < STATE) {
        shared_b[thread] = own_b.value, shared_c[thread] = own_c.value;
        if (skipped == 0)
            b.remember(sequence, element, own_b), c.remember(sequence, element, own_c);
    }
    __syncthreads();

    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const int within = channel_of(turn);
        float* const state = state_of(states, sequence, first + within);
        float result = 0;
        UNROLL for (int index = 0; index < ELEMENTS; index++) {
            const int n = element_of(index);
            if (within >= channels || n >= STATE) continue;
            float& own = h[turn][index];
            own = power_of_two(rates[turn][index] * steps[within]) * own +
                  inputs[within] * shared_b[n];
            if constexpr (!IN_CHUNKS) state[n] = own;
            result += own * shared_c[n];
        }
        if constexpr (IN_CHUNKS) {
            if (within < channels) store(state + element_of(0), h[turn]);
        }
        result = across_lanes<CHANNEL_LANES>(result, Sum());
        if (within < channels && thread % CHANNEL_LANES == 0) {
            out[i64(sequence.first_row) * CHANNELS + first + within] =
                narrow<T>(result + skips[within]);
        }
    }
    run_tail(tail, sequence.first_row * GROUPS + group, counters);
}

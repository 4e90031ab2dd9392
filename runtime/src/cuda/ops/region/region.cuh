// The `row` that a generated region's body works on, wherever the region is placed.
//
// The host describes a region as a struct: its counts (INPUTS, OUTPUTS, SCALARS), a row's WIDTH,
// the LANES that are read at once, `origin`, `read` and `write` for each operand, each `scalar`,
// and the `body`, which runs its stages one after another.

// Where an input comes from. Other values number a part of the matmul that the region finishes.
enum Origin { WEIGHT = -2, ACTIVATION = -1 };

// The results of each token's experts, their weights, and a further term.
struct Combined {
    const void* rows;
    const float* weights;
    const void* plus;
};

template <class Region>
struct Operands {
    Combined combined;
    void* inputs[Region::INPUTS + 1];  // one spare, as C++ has no empty arrays
    void* outputs[Region::OUTPUTS + 1];
    float scalars[Region::SCALARS + 1];
};

// Stands for the region of a matmul that has none.
struct NoRegion {
    static constexpr int INPUTS = 0, OUTPUTS = 0, SCALARS = 0;
};

// Within two units of the last place. Exact division branches, and costs more than an exponential.
DEVICE float divide(float dividend, float divisor) {
    float quotient;
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
    return quotient;
}

// Its relative error grows with the exponent, to about 1e-5.
DEVICE float rough_exp(float x) { return power_of_two(LOG2_E * x); }

// One instruction, with a relative error of 2^-11.
DEVICE float rough_tanh(float x) {
    float value;
    asm("tanh.approx.f32 %0, %1;" : "=f"(value) : "f"(x));
    return value;
}

// A minimax fit, whose own error of 4e-5 is far below that of `rough_tanh`.
DEVICE float rough_erf(float x) {
    const float square = fminf(x * x, 16.0f);
    return rough_tanh(x * (1.1281434f + square * (0.1040812f - square * 0.0017865f)));
}

// A row whose weight is 0 is another rank's, and may hold anything.
template <class T, int PICKS, int WIDTH, bool PLUS, int LANES>
DEVICE void load_combined(const Combined& combined, i64 token, int column, float (&sums)[LANES]) {
    fill(0.0f, sums);
    if constexpr (PLUS) load(static_cast<const T*>(combined.plus) + token * WIDTH + column, sums);
    UNROLL_BY(8) for (int pick = 0; pick < PICKS; pick++) {
        const i64 slot = token * PICKS + pick;
        const float weight = combined.weights[slot];
        // Reading the first row in its place takes no branch, so all the loads are under way at
        // once.
        float terms[LANES];
        load(static_cast<const T*>(combined.rows) + (weight != 0 ? slot : 0) * WIDTH + column,
             terms);
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            sums[lane] += weight != 0 ? weight * terms[lane] : 0.0f;
        }
    }
}

template <class T>
DEVICE float widen_at(const T* place) {
    return widen(*place);
}

template <int LANES, class Read>
DEVICE void each_lane(int column, float (&values)[LANES], Read read) {
    UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = read(column + lane);
}

// The sum over the ranks, for a region that finishes an all-reduce; see `peers.cuh`.
template <class T, int LANES>
DEVICE void load_sum(const T* own, float (&sums)[LANES]);

template <class T>
DEVICE float summed(const T* own) {
    float sum[1];
    load_sum(own, sum);
    return sum[0];
}

// One row, shared by `THREADS` threads: lanes of one warp or a whole block, if it has reductions.
template <class Region, int THREADS, class Writer>
struct Row {
    static constexpr int LANES = Region::LANES, INPUTS = Region::INPUTS, OUTPUTS = Region::OUTPUTS;
    static constexpr int WIDTH = Region::WIDTH, TURNS = ceil_div(WIDTH, LANES* THREADS);
    // Inputs stay in registers between passes, unless there are too many.
    static constexpr bool KEEPS =
        TURNS == 1 || Region::STAGE_COUNT > 1 || TURNS * INPUTS * LANES <= 128;

    const Operands<Region>& operands;
    i64 index;
    int thread;
    Writer write;
    float kept[KEEPS ? TURNS : 1][INPUTS + 1][LANES];

    struct Element {
        float (&inputs)[INPUTS + 1][LANES];
        float (&outputs)[OUTPUTS][LANES];
        bool (&written)[OUTPUTS];
        int turn, lane;
    };

    DEVICE Row(const Operands<Region>& operands, i64 index, int thread, Writer write)
        : operands(operands), index(index), thread(thread), write(write) {}

    // Weights can be fetched before earlier kernels have ended; activations cannot.
    DEVICE void fetch(Origin origin) {
        if constexpr (KEEPS) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) read(origin, turn, kept[turn]);
        }
    }

    template <class Visit>
    DEVICE void each(Visit visit) {
        if constexpr (KEEPS) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) take_turn(turn, kept[turn], visit);
        } else {
            for (int turn = 0; turn < TURNS; turn++) {
                read(WEIGHT, turn, kept[0]);
                read(ACTIVATION, turn, kept[0]);
                take_turn(turn, kept[0], visit);
            }
        }
    }

    template <class Value, class Combine>
    DEVICE Value reduce(Value value, Combine combine) const {
        if constexpr (THREADS <= 32) {
            return across_lanes<THREADS>(value, combine);
        } else {
            return across_block<THREADS>(value, combine);
        }
    }

    DEVICE float scalar(int which) const { return Region::scalar(which, operands.scalars); }
    DEVICE int column(int turn) const { return (turn * THREADS + thread) * LANES; }

  private:
    DEVICE bool is_inside(int turn) const {
        return (turn + 1) * THREADS * LANES <= WIDTH || column(turn) < WIDTH;
    }

    DEVICE void read(Origin origin, int turn, float (&inputs)[INPUTS + 1][LANES]) const {
        UNROLL for (int input = 0; input < INPUTS; input++) {
            if (Region::origin(input) == origin && is_inside(turn)) {
                Region::read(input, operands.inputs[input], operands.combined, index, column(turn),
                             inputs[input]);
            }
        }
    }

    template <class Visit>
    DEVICE void take_turn(int turn, float (&inputs)[INPUTS + 1][LANES], Visit& visit) const {
        if (!is_inside(turn)) return;
        float outputs[OUTPUTS][LANES];
        bool written[OUTPUTS] = {};
        UNROLL for (int lane = 0; lane < LANES; lane++)
            visit(Element{inputs, outputs, written, turn, lane});
        UNROLL for (int output = 0; output < OUTPUTS; output++) {
            if (written[output]) write(output, index, column(turn), outputs[output]);
        }
    }
};

constexpr int NOWHERE = -1;

template <int... PLACES>
struct Places {
    static DEVICE constexpr int of(int wanted) {
        int index = 0, found = NOWHERE;
        ((found = index++ == wanted ? PLACES : found), ...);
        return found;
    }
};

// The row as one generated kernel sees it. The lists give the row's input for each of its inputs,
// and the row's output and input, if any, that each of its results becomes.
template <class Row, int FIRST_SCALAR, class Inputs, class Stored, class Carried>
struct FusedStage {
    static constexpr int LANES = Row::LANES, TURNS = Row::TURNS;

    Row& row;

    struct Element : Row::Element {
        DEVICE float in(int input) const { return this->inputs[Inputs::of(input)][this->lane]; }

        DEVICE void out(int result, float value) const {
            const int output = Stored::of(result), input = Carried::of(result);
            if (input != NOWHERE) this->inputs[input][this->lane] = value;
            if (output == NOWHERE) return;
            this->outputs[output][this->lane] = value;
            this->written[output] = true;
        }
    };

    template <class Visit>
    DEVICE void each(Visit visit) {
        row.each([&](const typename Row::Element& at) { visit(Element{at}); });
    }

    DEVICE float scalar(int which) const { return row.scalar(FIRST_SCALAR + which); }
    DEVICE float sum(float value) const { return row.reduce(value, Sum()); }
    DEVICE float max(float value) const { return row.reduce(value, Largest()); }

    // 1 for the elements that `top` chose, and 0 for the others.
    struct Chosen {
        u64 keys[TURNS * LANES] = {}, least = ~0ull;

        DEVICE float operator()(const Element& at) const {
            return keys[at.turn * LANES + at.lane] >= least;
        }
    };

    template <class Value>
    DEVICE Chosen top(float count, Value value) {
        Chosen chosen;
        each([&](const Element& at) {
            chosen.keys[at.turn * LANES + at.lane] =
                rank_key(value(at), row.column(at.turn) + at.lane);
        });
        UNROLL_BY(1) for (int found = 0; found < min(int(count), Row::WIDTH); found++) {
            chosen.least = row.reduce(largest_below(chosen.least, chosen.keys), Largest());
        }
        return chosen;
    }

    DEVICE void put(int result, float value) const {
        const int output = Stored::of(result), input = Carried::of(result);
        float values[LANES];
        fill(value, values);
        if (output != NOWHERE && row.thread == 0) row.write(output, row.index, 0, values);
        if (input == NOWHERE) return;
        UNROLL for (int turn = 0; turn < TURNS; turn++) fill(value, row.kept[turn][input]);
    }
};

// The row of a pointwise kernel that runs on single values, as in a score function.
template <int INPUTS, int SCALARS, int OUTPUTS>
struct Pointwise {
    float inputs[INPUTS + 1], scalars[SCALARS + 1], outputs[OUTPUTS];

    struct Element {
        Pointwise& row;
        DEVICE float in(int input) const { return row.inputs[input]; }
        DEVICE void out(int output, float value) const { row.outputs[output] = value; }
    };

    template <class Visit>
    DEVICE void each(Visit visit) {
        visit(Element{*this});
    }
    DEVICE float scalar(int which) const { return scalars[which]; }
};

template <int LEN, int STRIDE, class T>
DEVICE float entry_of(const T* table, float index) {
    return widen(table[i64(max(0, min(int(index), LEN - 1))) * STRIDE]);
}

// Writes each output to its buffer.
template <class Region>
struct ToMemory {
    const Operands<Region>& operands;

    DEVICE void operator()(int output, i64 row, int column,
                           const float (&values)[Region::LANES]) const {
        Region::write(output, operands.outputs[output], row, column, values);
    }
};

// What a writer has left to do once the body has run.
template <class Writer, class Row>
DEVICE void finish_row(const Writer&, const Row&) {}

// The whole of a kernel that only runs a region, with ROW_THREADS for each of its rows.
template <class Region, int THREADS, int ROW_THREADS, class Writer>
DEVICE void run_region(const Operands<Region>& operands, i64 rows, Writer write,
                       int first_block = 0) {
    let_next_kernel_start();
    // The bound and the unsigned types spare a short region most of its 64-bit arithmetic.
    __builtin_assume(threadIdx.x < THREADS);
    const u64 block = blockIdx.x - first_block, thread = block * THREADS + threadIdx.x;
    if (thread / 32 * 32 >= rows * ROW_THREADS) return;
    constexpr bool HAS_WHOLE_ROWS = THREADS % ROW_THREADS == 0;
    const u64 index = HAS_WHOLE_ROWS ? block * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS
                                     : thread / ROW_THREADS;
    const int place = (HAS_WHOLE_ROWS ? threadIdx.x : thread) % ROW_THREADS;
    // A warp stays whole for its shuffles, so its spare lanes do the last row again.
    Row<Region, ROW_THREADS, Writer> row(operands, min(index, u64(rows - 1)), place, write);
    row.fetch(WEIGHT);
    wait_for_earlier_kernels();
    row.fetch(ACTIVATION);
    Region::body(row);
    finish_row(row.write, row);
}

// Reduces the rows of a region's one result over each sample's tokens, without storing them.
//
// A block has VECTORS of a row, over one of the splits of a sample's rows. The last split to finish
// joins the splits, in their order, so a result is the same in every run.
//
// Given: Region, THREADS, VECTORS, IS_SUM or else the largest, and whether it HAS_SEQUENCES. Those
// have one split each.

constexpr int LANES = Region::LANES, WIDTH = Region::WIDTH, ROW_VECTORS = WIDTH / LANES;
constexpr int COLUMN_BLOCKS = ceil_div(ROW_VECTORS, VECTORS), ROWS_AT_ONCE = THREADS / VECTORS;

struct Totals {
    float values[LANES];

    DEVICE Totals() { fill(IS_SUM ? 0.0f : -infinity(), values); }

    DEVICE void add(const float (&terms)[LANES]) {
        UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] =
            IS_SUM ? values[lane] + terms[lane] : fmaxf(values[lane], terms[lane]);
    }

    // The first VECTORS threads get those of all the block's rows.
    DEVICE void join_rows() {
        __shared__ __align__(32) float of_thread[THREADS][LANES];
        __syncthreads();
        UNROLL for (int lane = 0; lane < LANES; lane++) of_thread[threadIdx.x][lane] = values[lane];
        __syncthreads();
        if (threadIdx.x >= VECTORS) return;
        for (int row = 1; row < ROWS_AT_ONCE; row++) add(of_thread[row * VECTORS + threadIdx.x]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_tokens(PARAMS) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const int column_block = blockIdx.x % COLUMN_BLOCKS, number = blockIdx.x / COLUMN_BLOCKS;
    const int vector = column_block * VECTORS + threadIdx.x % VECTORS;
    const int own_row = threadIdx.x / VECTORS, column = vector * LANES;
    const bool has_column = vector < ROW_VECTORS, writes = has_column && own_row == 0;
    const int splits = HAS_SEQUENCES ? 1 : gridDim.x / COLUMN_BLOCKS;
    const int first = HAS_SEQUENCES ? int(starts[number]) : number * ROWS_AT_ONCE;
    const int end = HAS_SEQUENCES ? first + int(lengths[number]) : rows;

    Totals totals;
    const auto add = [&](int, i64, int, const float (&terms)[LANES]) { totals.add(terms); };
    // With a count known ahead, the loads of several turns are under way at once.
    const int stride = splits * ROWS_AT_ONCE;
    const int turns = has_column ? ceil_div(end - first - own_row, stride) : 0;
    UNROLL_BY(4) for (int turn = 0; turn < turns; turn++) {
        const int index = first + own_row + turn * stride;
        Row<Region, ROW_VECTORS, decltype(add)> row(operands, index, vector, add);
        row.fetch(WEIGHT);
        row.fetch(ACTIVATION);
        Region::body(row);
    }
    totals.join_rows();
    if (splits > 1) {
        if (writes) store(partials + i64(number) * WIDTH + column, totals.values);
        if (!arrives_last(counters + column_block, splits)) return;
        totals = Totals();
        UNROLL_BY(8)
        for (int split = has_column ? own_row : splits; split < splits; split += ROWS_AT_ONCE) {
            float terms[LANES];
            load(partials + i64(split) * WIDTH + column, terms);
            totals.add(terms);
        }
        totals.join_rows();
    }
    if (writes) store(out + i64(HAS_SEQUENCES ? number : 0) * WIDTH + column, totals.values);
}

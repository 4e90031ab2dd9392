// Lays pieces of rows side by side, with zeros between them.
//
// Given: T, THREADS, LANES, and the number of PIECES, which are in order and not empty.

static_assert(PIECES <= 64);

struct Pieces {
    Piece all[PIECES + 1];  // one spare, as C++ has no empty arrays
};

// Writes `width` columns of `out`, from `first` on.
extern "C" __global__ void __launch_bounds__(THREADS) arrange(PARAMS) {
    let_next_kernel_start();
    const i64 element = (i64(blockIdx.x) * THREADS + threadIdx.x) * LANES;
    const i64 row = element / width, column = first + element % width;
    // The last piece that starts at this column or before it.
    int index = 0;
    UNROLL for (int step = 32; step > 0; step /= 2) {
        if (step < PIECES && index + step < PIECES && pieces.all[index + step].column <= column)
            index += step;
    }
    const Piece piece = pieces.all[index];
    const i64 within = column - piece.column;
    wait_for_earlier_kernels();
    if (row >= rows) return;

    float values[LANES] = {};
    if (within >= 0 && within < piece.width) load(piece.rows + row * piece.pitch + within, values);
    store(out + row * pitch + column, values);
}

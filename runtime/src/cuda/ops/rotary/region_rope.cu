// A region whose one result is rotated on its way to memory. A thread holds four pairs of
// neighbours.
//
// Given: Region, THREADS, ROW_THREADS, T, TOKEN_WIDTH, HEAD_WIDTH, the PAIRS of a head that rotate.

struct Turning {
    const float *cosines, *sines;
    T* out;

    DEVICE void operator()(int, i64 row, int column, const float (&values)[8]) const {
        const i64 at = row * Region::WIDTH + column;
        const int first = at % HEAD_WIDTH / 2;
        if (first >= PAIRS) return store(out + at, values);
        const i64 entry = at / TOKEN_WIDTH * PAIRS + first;
        const Chunk cos = load_chunk(cosines + entry), sin = load_chunk(sines + entry);
        float turned[8];
        UNROLL for (int pair = 0; pair < 4; pair++) {
            const float c = __uint_as_float(cos.words[pair]), s = __uint_as_float(sin.words[pair]);
            turned[2 * pair] = values[2 * pair] * c - values[2 * pair + 1] * s;
            turned[2 * pair + 1] = values[2 * pair + 1] * c + values[2 * pair] * s;
        }
        store(out + at, turned);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) region_rope(PARAMS) {
    run_region<Region, THREADS, ROW_THREADS>(operands, rows, Turning{cosines, sines, out});
}

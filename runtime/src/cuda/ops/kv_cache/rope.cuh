// Rotary positions.
//
// Given: the PAIRS that rotate at the start of a head, their FREQUENCIES, MAGNITUDE and
// INTERLEAVED.

constexpr bool ROTATES = PAIRS > 0;

// One position's cosines and sines, in shared memory.
struct Turn {
    float cosines[PAIRS + 1], sines[PAIRS + 1];

    // By a whole block, or by one warp.
    template <bool BY_WARP = false>
    DEVICE void set(int position) {
        if constexpr (ROTATES) {
            const int threads = BY_WARP ? 32 : blockDim.x;
            for (int pair = BY_WARP ? threadIdx.x % 32 : threadIdx.x; pair < PAIRS;
                 pair += threads) {
                float sine, cosine;
                sincosf(position * FREQUENCIES[pair], &sine, &cosine);
                cosines[pair] = cosine * MAGNITUDE;
                sines[pair] = sine * MAGNITUDE;
            }
            BY_WARP ? __syncwarp() : __syncthreads();
        }
    }

    // Reads `LANES` elements of a head from `column` on, rotated.
    template <class T, int LANES>
    DEVICE void load_rotated(const T* head, int column, float (&values)[LANES]) const {
        load(head + column, values);
        if constexpr (ROTATES) {
            if (2 * PAIRS < HEAD_WIDTH && column >= 2 * PAIRS) return;
            float partners[LANES];
            if constexpr (INTERLEAVED && LANES > 1) {
                UNROLL for (int lane = 0; lane < LANES; lane++) partners[lane] = values[lane ^ 1];
            } else {
                load(head + (INTERLEAVED ? column ^ 1 : (column + PAIRS) % max(2 * PAIRS, 1)),
                     partners);
            }
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const int at = column + lane, pair = INTERLEAVED ? at / 2 : at % max(PAIRS, 1);
                const bool leads = INTERLEAVED ? at % 2 == 0 : at < PAIRS;
                values[lane] = values[lane] * cosines[pair] +
                               (leads ? -partners[lane] : partners[lane]) * sines[pair];
            }
        }
    }
};

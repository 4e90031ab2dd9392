// Rotary positions.
//
// Given: HEAD_WIDTH, ROTATES, and if so FREQUENCIES, MAGNITUDE and INTERLEAVED.

constexpr int PAIRS = HEAD_WIDTH / 2;

// One position's cosines and sines, in shared memory.
struct Turn {
    float cosines[PAIRS + 1], sines[PAIRS + 1];

    DEVICE void set(int position) {
        if constexpr (ROTATES) {
            for (int pair = threadIdx.x; pair < PAIRS; pair += blockDim.x) {
                float sine, cosine;
                sincosf(position * FREQUENCIES[pair], &sine, &cosine);
                cosines[pair] = cosine * MAGNITUDE;
                sines[pair] = sine * MAGNITUDE;
            }
            __syncthreads();
        }
    }

    // Reads `LANES` elements of a head from `column` on, rotated.
    template <class T, int LANES>
    DEVICE void load_rotated(const T* head, int column, float (&values)[LANES]) const {
        load(head + column, values);
        if constexpr (ROTATES) {
            float partners[LANES];
            if constexpr (INTERLEAVED && LANES > 1) {
                UNROLL for (int lane = 0; lane < LANES; lane++) partners[lane] = values[lane ^ 1];
            } else {
                load(head + (INTERLEAVED ? column ^ 1 : (column + PAIRS) % HEAD_WIDTH), partners);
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

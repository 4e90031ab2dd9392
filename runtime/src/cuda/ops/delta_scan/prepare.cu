// The Factors of one head for one chunk of a prompt; see `delta_scan.cuh`.
//
// Given: THREADS.

static_assert(CHUNK == 32 && THREADS == 128);

// A stronger decay leaves nothing in f32 either, and would cost the sums of logarithms their
// precision.
constexpr float LEAST_DECAY = -30.0f;

struct Shared {
    // The keys and the queries. The padding puts consecutive rows into different banks.
    alignas(16) T rows[2][CHUNK][WIDTH + 8];
    // Their products with the earlier keys, times the decay between the two.
    float products[2][CHUNK][CHUNK + 4];
    // The base-2 logarithms of `g`.
    float logs[CHUNK][PADDED_DECAYS + 1];
    float betas[CHUNK];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// With one decay for the head, a warp takes 16 of the keys or of the queries on the tensor cores.
DEVICE void multiply_by_head(Shared& shared) {
    const int lane = threadIdx.x % 32, which = threadIdx.x / 64, first = threadIdx.x / 32 % 2 * 16;
    float dots[CHUNK / 8][4] = {};
    UNROLL for (int depth = 0; depth < WIDTH; depth += 16) {
        Pair<T> own[4], keys[4];
        load_fragments<false>(own, &shared.rows[which][first + lane % 16][depth + lane / 16 * 8]);
        UNROLL for (int key = 0; key < CHUNK; key += 16) {
            load_fragments<false>(
                keys, &shared.rows[0][key + lane / 16 * 8 + lane % 8][depth + lane / 8 % 2 * 8]);
            mma(dots[key / 8], own, keys[0], keys[1]);
            mma(dots[key / 8 + 1], own, keys[2], keys[3]);
        }
    }
    UNROLL for (int at = 0; at < CHUNK / 2; at++) {
        const int token = first + at % 4 / 2 * 8 + lane / 4,
                  key = at / 4 * 8 + lane % 4 * 2 + at % 2;
        const float decay = power_of_two(shared.logs[token][0] - shared.logs[key][0]);
        shared.products[which][token][key] = key <= token ? dots[at / 4][at % 4] * decay : 0.0f;
    }
}

// With one for each column, the decay does not factor out of the sum.
DEVICE void multiply_by_column(Shared& shared) {
    const int key = threadIdx.x % 32;
    for (int token = threadIdx.x / 32; token < CHUNK; token += THREADS / 32) {
        float sums[2] = {};
        UNROLL_BY(2) for (int first = 0; first < WIDTH && key <= token; first += 8) {
            float earlier[8], own[2][8];
            load(&shared.rows[0][key][first], earlier);
            UNROLL for (int which = 0; which < 2; which++)
                load(&shared.rows[which][token][first], own[which]);
            UNROLL for (int at = 0; at < 8; at++) {
                const float decayed = earlier[at] * power_of_two(shared.logs[token][first + at] -
                                                                 shared.logs[key][first + at]);
                UNROLL for (int which = 0; which < 2; which++) sums[which] +=
                    own[which][at] * decayed;
            }
        }
        UNROLL for (int which = 0; which < 2; which++) shared.products[which][token][key] =
            sums[which];
    }
}

// A lane finds a column of the solution, by forward substitution.
DEVICE void solve(const Shared& shared, Prepared* first, int rows) {
    const int column = threadIdx.x % 32;
    float solution[CHUNK];
    UNROLL for (int token = 0; token < CHUNK; token++) {
        float sums[2] = {float(token == column), 0.0f};
        UNROLL for (int key = 0; key < token; key++) sums[key % 2] -=
            shared.products[0][token][key] * solution[key];
        solution[token] = shared.betas[token] * (sums[0] + sums[1]);
        if (token < rows)
            first[token * HEADS].factors.solution[column] = narrow<T>(solution[token]);
    }
}

// By all warps but the first.
DEVICE void write_rest(const Shared& shared, Prepared* first, int rows) {
    constexpr int WRITERS = THREADS - 32;
    const int thread = threadIdx.x - 32;
    for (int at = thread * 8; at < rows * WIDTH; at += WRITERS * 8) {
        const int token = at / WIDTH, column = at % WIDTH;
        float k[8], q[8], k_to_end[8];
        load(&shared.rows[0][token][column], k);
        load(&shared.rows[1][token][column], q);
        UNROLL for (int lane = 0; lane < 8; lane++) {
            const int own = DECAYS > 1 ? column + lane : 0;
            const float log = shared.logs[token][own], so_far = power_of_two(log);
            k_to_end[lane] = k[lane] * power_of_two(shared.logs[CHUNK - 1][own] - log);
            k[lane] *= so_far, q[lane] *= so_far;
        }
        Factors& factors = first[token * HEADS].factors;
        store(factors.q + column, q), store(factors.k + column, k),
            store(factors.k_to_end + column, k_to_end);
    }
    for (int at = thread * 8; at < rows * CHUNK; at += WRITERS * 8) {
        float scores[8];
        load(&shared.products[1][at / CHUNK][at % CHUNK], scores);
        store(first[at / CHUNK * HEADS].factors.scores + at % CHUNK, scores);
    }
    for (int at = thread; at < PADDED_DECAYS; at += WRITERS)
        first->decays[at] = power_of_two(shared.logs[CHUNK - 1][at]);
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_prepare(PARAMS) {
    let_next_kernel_start();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    const int head = blockIdx.x % HEADS, skipped = blockIdx.x / HEADS * CHUNK,
              lane = threadIdx.x % 32;
    wait_for_earlier_kernels();
    for (int index = blockIdx.y; index < work->prompt_tiles; index += gridDim.y) {
        const Tile tile = tiles[work->decoding + index];
        const int rows = min(CHUNK, tile.rows - skipped);
        const i64 first = tile.first_row + skipped;
        if (rows <= 0) continue;

        for (int at = threadIdx.x * PER_CHUNK<T>; at < CHUNK * WIDTH;
             at += THREADS * PER_CHUNK<T>) {
            const int token = at / WIDTH, column = at % WIDTH;
            const bool present = token < rows && column < KEY_WIDTH;
            const i64 row = first + (present ? token : 0),
                      place = head / GROUP * KEY_WIDTH + (present ? column : 0);
            start_copy(&shared.rows[0][token][column], k + row * K_PITCH + place, present);
            start_copy(&shared.rows[1][token][column], q + row * Q_PITCH + place, present);
        }
        end_copy_group();
        if (threadIdx.x < CHUNK)
            shared.betas[lane] =
                lane < rows ? widen(beta[(first + lane) * BETA_PITCH + head]) : 0.0f;
        UNROLL_BY(4)
        for (int column = threadIdx.x / 32; column < PADDED_DECAYS; column += THREADS / 32) {
            const bool present = lane < rows && column < DECAYS;
            const float own =
                present ? widen(decay[(first + lane) * DECAY_PITCH + head * DECAYS + column])
                        : 0.0f;
            shared.logs[lane][column] = through_lane(fmaxf(own, LEAST_DECAY) * LOG2_E);
        }
        wait_for_copies<0>();
        __syncthreads();
        if constexpr (DECAYS > 1) {
            multiply_by_column(shared);
        } else {
            multiply_by_head(shared);
        }
        __syncthreads();
        Prepared* const own = prepared + first * HEADS + head;
        threadIdx.x < 32 ? solve(shared, own, rows) : write_rest(shared, own, rows);
        __syncthreads();
    }
}

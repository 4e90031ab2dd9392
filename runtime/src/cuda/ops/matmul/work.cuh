// The tiles that a block of a persistent GEMM goes through, and the copies that gather their
// tokens.
//
// Given: BATCHES, which is 1 for a lone matrix and 0 for experts, and the SLOTS_PER_ROW of `x`.

// `count` is that of the experts' tiles, or else that of the rows.
struct Work {
    const ExpertTile* tiles;
    int count;

    // Visits each tile of rows with each tile of columns. The blocks of a CLUSTER go together, and
    // MULTICAST of them have rows of their own.
    template <int ROWS, int COLUMN_TILES, int CLUSTER, int MULTICAST = 1, class Visit>
    DEVICE void each(Visit visit) const {
        const int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
        const auto of_rows = [&](int matrix, int row) {
            return ExpertTile{matrix, row, min(ROWS, count - row)};
        };
        const int row_tiles = ceil_div(count, MULTICAST * ROWS);
        if constexpr (BATCHES == 0) {
            const auto listed = [&](int item) {
                return item < count * COLUMN_TILES ? load_tile(tiles + item / COLUMN_TILES)
                                                   : ExpertTile{};
            };
            ExpertTile next = listed(first);
            for (int item = first; next.rows > 0; item += stride) {
                const ExpertTile tile = next;
                next = listed(item + stride);
                visit(tile, item % COLUMN_TILES);
            }
        } else if constexpr (BATCHES > 1) {
            for (int item = first; item < BATCHES * row_tiles * COLUMN_TILES; item += stride) {
                const int number = item / COLUMN_TILES;
                visit(of_rows(number / row_tiles, number % row_tiles * ROWS), item % COLUMN_TILES);
            }
        } else {
            // The tiles that run at one time are a band of rows by a few columns, so they share
            // both in L2.
            constexpr int BAND = 16 / MULTICAST;
            for (int item = first; item < row_tiles * COLUMN_TILES; item += stride) {
                const int above = item / (BAND * COLUMN_TILES) * BAND,
                          within = item - above * COLUMN_TILES;
                const int height = min(BAND, row_tiles - above);
                visit(of_rows(0, ((above + within % height) * MULTICAST + blockIdx.x % MULTICAST) *
                                     ROWS),
                      within / height);
            }
        }
    }

    // Where a tile's row lies in `out`, which has a row for each batch of each token.
    DEVICE int out_row(const ExpertTile& tile, int row) const {
        if constexpr (BATCHES > 0) return (tile.first + row) * BATCHES + tile.expert;
        return __ldcg(reinterpret_cast<const int*>(tiles + count) + tile.first + row);
    }

    DEVICE int x_row(const ExpertTile& tile, int row) const {
        return BATCHES > 0 ? tile.first + row : out_row(tile, row) / SLOTS_PER_ROW;
    }
};

// A thread's part of copying a tile's tokens, which have CHUNKS and lie PITCH chunks apart. A row
// that the tile lacks keeps what it held, and its sums are dropped.
template <int ROWS, int FEEDERS, int CHUNKS, int PITCH>
struct Gather {
    static constexpr int AT_ONCE = FEEDERS / 8, TURNS = ceil_div(ROWS, AT_ONCE);

    const int own_row = threadIdx.x % FEEDERS / 8, chunk = threadIdx.x % 8;
    const Chunk* x;
    int rows, sources[TURNS];

    DEVICE Gather(const void* tokens, const Work& work, const ExpertTile& tile)
        : x(static_cast<const Chunk*>(tokens) + (BATCHES > 1 ? tile.expert * CHUNKS : 0)),
          rows(tile.rows) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            sources[turn] = work.x_row(tile, min(turn * AT_ONCE + own_row, rows - 1));
        }
    }

    // What lies past a token's end becomes zeros. f32 is read two chunks at a time, and so is not
    // swizzled.
    DEVICE void start(Line* to, int line) const {
        const bool present = 8 * line + chunk < CHUNKS;
        const Chunk* const from = x + (present ? 8 * line + chunk : 0);
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const int row = turn * AT_ONCE + own_row;
            if (row >= rows) break;
            start_copy(&to[row][sizeof(T) == 2 ? chunk ^ row % 8 : chunk],
                       from + i64(sources[turn]) * PITCH, present);
        }
    }
};

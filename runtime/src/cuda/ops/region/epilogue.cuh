// The end of a matmul: its sums are stored, or go straight into the region that reads them.
//
// Given: Out, and an Epilogue that reads the same column of PARTS merged layers, each COLUMNS wide.

// LANES columns of one row, and what the epilogue reads there beside the sums.
template <class Region, int LANES>
struct Finisher {
    i64 index;
    int column;
    float inputs[Region::INPUTS + 1][LANES];

    DEVICE void fetch(Origin origin, const Operands<Region>& operands) {
        if constexpr (!SAME<Region, NoRegion>) {
            UNROLL for (int input = 0; input < Region::INPUTS; input++) {
                if (Region::origin(input) != origin) continue;
                Region::read(input, operands.inputs[input], operands.combined, index, column,
                             inputs[input]);
            }
        }
    }

    // `parts` are the sums, with their biases.
    DEVICE void finish(const float (&parts)[PARTS][LANES], Out* out,
                       const Operands<Region>& operands) const {
        if constexpr (SAME<Region, NoRegion>) {
            store(out + index * COLUMNS + column, parts[0]);
        } else {
            Row<Region, COLUMNS / LANES, ToMemory<Region>> row(operands, index, column / LANES,
                                                               {operands});
            UNROLL for (int at = 0; at < Region::INPUTS * LANES; at++) {
                const int input = at / LANES, lane = at % LANES, part = Region::origin(input);
                row.kept[0][input][lane] =
                    part < 0 ? inputs[input][lane] : parts[max(part, 0)][lane];
            }
            Region::body(row);
        }
    }
};

template <class Region, int LANES>
DEVICE void finish(const float (&parts)[PARTS][LANES], i64 index, int column, Out* out,
                   const Operands<Region>& operands) {
    Finisher<Region, LANES> finisher{index, column};
    finisher.fetch(WEIGHT, operands);
    finisher.fetch(ACTIVATION, operands);
    finisher.finish(parts, out, operands);
}

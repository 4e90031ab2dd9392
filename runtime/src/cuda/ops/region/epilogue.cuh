// The end of a matmul: its sums are stored, or go straight into the region that reads them.
//
// Given: Out, and an Epilogue that reads the same column of PARTS merged layers, each COLUMNS wide.

// `parts` are the sums at LANES columns of one row, with their biases.
template <class Region, int LANES>
DEVICE void finish(const float (&parts)[PARTS][LANES], i64 index, int column, Out* out,
                   const Operands<Region>& operands) {
    if constexpr (SAME<Region, NoRegion>) {
        store(out + index * COLUMNS + column, parts[0]);
    } else {
        Row<Region, COLUMNS / LANES, ToMemory<Region>> row(operands, index, column / LANES,
                                                           {operands});
        row.fetch(WEIGHT);
        row.fetch(ACTIVATION);
        UNROLL for (int input = 0; input < Region::INPUTS; input++) {
            if (Region::origin(input) < 0) continue;
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                row.kept[0][input][lane] = parts[Region::origin(input)][lane];
            }
        }
        Region::body(row);
    }
}

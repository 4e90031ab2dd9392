// The lists that `dispatch` makes for the experts' matmuls. A token has a slot for each pick.

// In place of an expert, for a slot that this rank has nothing to add to.
constexpr int ELSEWHERE = -1;

// Some of the slots of one expert. After the tiles lies the list of slots, expert by expert.
struct alignas(16) ExpertTile {
    int expert;  // among those that the rank holds
    int first;   // in the list of slots
    int rows;    // 0 in the tiles that are left over
    int unused;
};

DEVICE ExpertTile load_tile(const ExpertTile* tile) {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(tile));
    return {words.x, words.y, words.z};
}

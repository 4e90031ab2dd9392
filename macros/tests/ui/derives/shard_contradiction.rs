struct Norm;

#[derive(shardwright_macros::Layer)]
#[shard(tp(inner), replicated(inner))]
struct Block {
    norm: Norm,
}

fn main() {}

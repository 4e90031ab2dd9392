struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    #[shard(tp())]
    norm: Norm,
}

fn main() {}

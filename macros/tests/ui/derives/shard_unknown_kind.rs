struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    #[shard(pp(inner))]
    norm: Norm,
}

fn main() {}

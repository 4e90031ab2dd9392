struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    #[layer(when = false)]
    norm: Norm,
}

fn main() {}

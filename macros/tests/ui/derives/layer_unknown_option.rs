struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    #[layer(name = "norm")]
    norm: Norm,
}

fn main() {}

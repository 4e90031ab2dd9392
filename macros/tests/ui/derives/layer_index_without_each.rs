struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    #[layer(index = i)]
    norm: Norm,
}

fn main() {}

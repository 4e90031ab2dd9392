#[derive(shardwright_macros::Layer)]
struct Block {
    #[layer(at = "epsilon", value = 1e-6)]
    eps: f64,
}

fn main() {}

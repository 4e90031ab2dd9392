struct Norm;

#[derive(shardwright_macros::Layer)]
struct Block {
    norms: Vec<Norm>,
}

fn main() {}

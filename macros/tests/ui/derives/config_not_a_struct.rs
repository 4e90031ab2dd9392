#[derive(shardwright_macros::Config)]
enum Activation {
    Silu,
}

fn main() {}

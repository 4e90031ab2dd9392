#[derive(shardwright_macros::Config)]
struct Sizes {
    #[config(alias = n_layer)]
    depth: i64,
}

fn main() {}

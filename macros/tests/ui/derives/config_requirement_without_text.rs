#[derive(shardwright_macros::Config)]
#[config(require(depth > 0))]
struct Sizes {
    depth: i64,
}

fn main() {}

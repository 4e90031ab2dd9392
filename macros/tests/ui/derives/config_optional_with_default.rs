#[derive(shardwright_macros::Config)]
struct Sizes {
    #[config(default = 1)]
    depth: Option<i64>,
}

fn main() {}

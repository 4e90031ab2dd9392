#[derive(shardwright_macros::Config)]
struct Sizes {
    #[config(defualt = 1)]
    depth: i64,
}

fn main() {}

use shardwright_macros::Config;

#[derive(Config)]
struct Misspelt {
    #[config(defualt = 1)]
    depth: i64,
}

#[derive(Config)]
#[config(require(depth > 0))]
struct Unexplained {
    depth: i64,
}

#[derive(Config)]
struct NeverAbsent {
    #[config(default = 1)]
    depth: Option<i64>,
}

fn main() {}

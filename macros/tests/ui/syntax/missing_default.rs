shardwright_macros::model! {
    config { depth: int = }
}

fn main() {}

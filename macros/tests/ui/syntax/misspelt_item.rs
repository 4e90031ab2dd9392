shardwright_macros::model! {
    blok Mlp(x) { x }
}

fn main() {}

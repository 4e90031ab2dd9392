shardwright_macros::model! {
    model M: causal_lm for "m"
    axis hidden =
}

fn main() {}

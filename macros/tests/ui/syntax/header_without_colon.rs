shardwright_macros::model! {
    model M causal_lm for "m"
}

fn main() {}

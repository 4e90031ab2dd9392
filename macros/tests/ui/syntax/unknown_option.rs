shardwright_macros::model! {
    #![fused]
    model M: causal_lm for "m"
}

fn main() {}

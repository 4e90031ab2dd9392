shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8
    fn again(x) { again(x) }

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        again(x)
    }
}

fn main() {}

shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        x * sum(x, vocab)
    }
}

fn main() {}

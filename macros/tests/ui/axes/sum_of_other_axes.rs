shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        layer head: Linear[hidden -> vocab]
        x + head(x)
    }
}

fn main() {}

shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        @fuse layer norm: RmsNorm[hidden](1e-6)
        norm(x)
    }
}

fn main() {}

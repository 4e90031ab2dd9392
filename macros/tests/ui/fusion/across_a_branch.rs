shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8
    config { flag: bool }

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        @fuse silu(if flag { -x } else { x })
    }
}

fn main() {}

shardwright_macros::model! {
    model M: causal_lm for "m"
    @shard(tp) axis vocab = 32
    axis hidden = 8
    @shard(tp) axis inner = 16

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        layer up: Linear[hidden -> inner]
        layer head: Linear[inner -> vocab]
        head(up(x))
    }
}

fn main() {}

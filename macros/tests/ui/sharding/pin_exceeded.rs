shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8
    @shard(tp) axis inner = 16

    @collectives(all_reduce: 1)
    block Mlp(x) {
        layer up: Linear[hidden -> inner]
        layer down: Linear[inner -> hidden]
        down(rms_norm(up(x), inner, 1e-6))
    }

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        let x = embed(ids)
        layer mlp: Mlp
        mlp(x)
    }
}

fn main() {}

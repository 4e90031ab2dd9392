shardwright_macros::model! {
    model M: causal_lm for "m"
    axis vocab = 32
    axis hidden = 8
    @sums(width) extern block Scan[width](x: [tokens, width]) -> [tokens, width]

    block M(ids: [tokens]) {
        layer embed: Embedding[vocab, hidden]
        layer scan: Scan[hidden]
        scan(embed(ids))
    }
}

fn main() {}

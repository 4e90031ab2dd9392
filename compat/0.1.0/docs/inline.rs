mod bigram {
    shardwright::model! {
        model Bigram: causal_lm for "bigram"
        config { vocab_size, hidden_size: int }
        @shard(tp) axis vocab = vocab_size
        axis hidden = hidden_size

        block Bigram(ids: [tokens]) {
            layer embed: Embedding[vocab, hidden]
            layer head: Linear[hidden -> vocab] tied to embed
            head(embed(ids))
        }
    }
}

fn main() {
    assert_eq!(bigram::ARCHITECTURE.model_type, "bigram");
}

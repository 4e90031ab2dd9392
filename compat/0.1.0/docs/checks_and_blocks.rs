use shardwright::testing::{Check, twins};

mod tiny {
    shardwright::model! {
        #![unfused]
        model Tiny: causal_lm for "tiny"
        config { vocab_size, hidden_size: int }
        axis vocab = vocab_size
        axis hidden = hidden_size
        @shard(tp) axis inner = 4 * hidden_size

        block Mlp(x: [tokens, hidden]) {
            layer gate, up: Linear[hidden -> inner]
            layer down: Linear[inner -> hidden]
            down(silu(gate(x)) * up(x))
        }

        block Tiny(ids: [tokens]) {
            layer embed: Embedding[vocab, hidden]
            layer mlp: Mlp
            layer head: Linear[hidden -> vocab]
            head(mlp(embed(ids)))
        }
    }
}

fn main() -> shardwright::Result<()> {
    let check = Check::new(r#"{"vocab_size": 23, "hidden_size": 10}"#)?;
    check.split(&tiny::ARCHITECTURE)?;
    check.same(&tiny::ARCHITECTURE, &tiny::unfused::ARCHITECTURE)?;

    let [mlp, unfused] = twins!(tiny, |call| {
        let config = Config::load(call.config)?;
        let axes = Axes::load(call.at, &config)?;
        Mlp::load(call.at, &config, &axes)?.forward(call.cx, call.input(&[axes.hidden])?)
    });
    check.split(&mlp)?;
    check.same(&mlp, &unfused)
}

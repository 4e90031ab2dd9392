//! A layer written in Rust, around a generated block: its config, its weights and its splits.
//!
//! `cargo run --example derive_macros`

use shardwright::layer::{
    Axis, Block, Config, ConfigFile, Layer, Linear, Loader, Recorder, Tensor,
};
use shardwright::testing::Check;
use shardwright::{Checkpoint, Mapping, Result};

mod base {
    shardwright::include_model!("own_model/tiny.model");
}

const CONFIG: &str = r#"{"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 2, "adapter": {"rank": 5}}"#;

#[derive(Config)]
#[config(require(rank <= hidden_size, "adapter.rank <= hidden_size"))]
struct AdapterConfig {
    hidden_size: i64,
    #[config(key = "adapter.rank", alias = "lora_rank", default = hidden_size / 4)]
    rank: i64,
    #[config(key = "adapter.bias", default = false)]
    bias: bool,
}

/// A generated MLP, with a low-rank matmul beside it.
#[derive(Layer)]
#[layer(args(config: &base::Config, axes: &base::Axes, hidden: Axis, rank: Axis, bias: bool))]
#[shard(tp(rank))]
struct Adapted {
    #[layer(at = "base_layer", args(config, axes))]
    mlp: base::Mlp,
    #[layer(args(&[hidden], &[rank], false))]
    shrink: Linear,
    #[layer(args(&[rank], &[hidden], bias))]
    grow: Linear,
}

impl Adapted {
    fn from_config(file: &ConfigFile, root: &Loader) -> Result<(Self, Axis)> {
        let (config, adapter) = (base::Config::load(file)?, AdapterConfig::load(file)?);
        let axes = base::Axes::load(root, &config)?;
        let hidden = Axis::new("hidden", adapter.hidden_size)?;
        let rank = Axis::new("rank", adapter.rank)?;
        let at = root.child("layers.0.mlp");
        let layer = Self::load(&at, &config, &axes, hidden, rank, adapter.bias)?;
        Ok((layer, hidden))
    }

    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<Tensor> {
        let [low] = cx.linear(x, [&self.shrink])?;
        let [change] = cx.linear(low, [&self.grow])?;
        // Both terms are partial sums, which `add` completes.
        cx.add(self.mlp.forward(cx, x)?, change)
    }
}

fn main() -> Result<()> {
    let checkpoint = Checkpoint::random(CONFIG)?;
    let mut mapping = Mapping::default();
    mapping.tp = 2;
    let (layer, _) = Adapted::from_config(checkpoint.config(), &Loader::for_rank(&mapping, 1)?)?;
    for weight in layer.weights() {
        let (name, shape, held) = (weight.name(), weight.shape(), weight.held());
        println!("{name} is {shape:?}, and rank 1 of 2 holds {held} of its numbers");
    }

    let block = Block::new(|call| {
        let (layer, hidden) = Adapted::from_config(call.config, call.at)?;
        layer.forward(call.cx, call.input(&[hidden])?)
    });
    println!(
        "ones become {:.2?}",
        block.run(&checkpoint, 1, &[&[1.0; 8]])?
    );
    for mapping in Check::new(CONFIG)?.split(&block)? {
        println!("{mapping} equals one rank");
    }
    Ok(())
}

#[test]
fn passes_its_checks() -> Result<()> {
    main()
}

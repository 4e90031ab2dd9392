use shardwright::layer::{Axis, Block, Layer, Linear, Loader, Recorder, Tensor};
use shardwright::{Checkpoint, Mapping, Result, testing::Check};

#[derive(Layer)]
#[layer(args(hidden: Axis, inner: Axis))]
#[shard(tp(inner))]
struct Bottleneck {
    #[layer(args(&[hidden], &[inner], false))]
    shrink: Linear,
    #[layer(args(&[inner], &[hidden], true))]
    grow: Linear,
}

impl Bottleneck {
    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<Tensor> {
        let [low] = cx.linear(x, [&self.shrink])?;
        let [change] = cx.linear(low, [&self.grow])?;
        cx.add(x, change)
    }
}

fn main() -> Result<()> {
    let (hidden, inner) = (Axis::new("hidden", 8)?, Axis::new("inner", 5)?);
    let at = Loader::for_rank(&Mapping::default(), 0)?;
    let layer = Bottleneck::load(&at, hidden, inner)?;
    let names = Vec::from_iter(layer.weights().iter().map(|weight| weight.name()));
    assert_eq!(names, ["shrink.weight", "grow.weight", "grow.bias"]);

    let block = Block::new(move |call| {
        Bottleneck::load(call.at, hidden, inner)?.forward(call.cx, call.input(&[hidden])?)
    });
    let y = block.run(&Checkpoint::random("{}")?, 2, &[&[0.5; 16]])?;
    assert_eq!(y[..8], y[8..]);
    Check::new("{}")?.split(&block)?;
    Ok(())
}

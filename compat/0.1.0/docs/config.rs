use shardwright::Checkpoint;
use shardwright::layer::Config;

#[derive(Config)]
#[config(require(heads > 0, "heads > 0"))]
struct Sizes {
    #[config(key = "hidden_size", alias = "text.n_embd")]
    width: i64,
    #[config(default = width / 64)]
    heads: i64,
}

fn main() -> shardwright::Result<()> {
    let checkpoint = Checkpoint::random(r#"{"text": {"n_embd": 768}}"#)?;
    let sizes = Sizes::load(checkpoint.config())?;
    assert_eq!((sizes.width, sizes.heads), (768, 12));
    Ok(())
}

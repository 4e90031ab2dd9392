//! A model from a `.model` file: checked on random weights, then run.
//!
//! `cargo run --example own_model`

use shardwright::testing::Check;
use shardwright::{Checkpoint, Device, Engine, Options, Request, Result};

mod tiny {
    shardwright::include_model!("tiny.model", unfused);
}

const CONFIG: &str = r#"{"model_type": "tiny", "vocab_size": 50, "hidden_size": 40,
    "num_hidden_layers": 2, "num_attention_heads": 5}"#;

fn main() -> Result<()> {
    let check = Check::new(CONFIG)?;
    check.same(&tiny::ARCHITECTURE, &tiny::unfused::ARCHITECTURE)?;
    println!("fused equals unfused");
    for mapping in check.split(&tiny::ARCHITECTURE)? {
        println!("{mapping} equals one rank");
    }

    // `Checkpoint::open` would read trained weights from a folder.
    let checkpoint = Checkpoint::random(CONFIG)?;
    let mut options = Options::default();
    (options.device, options.max_length) = (Some(Device::Cpu), Some(64));
    let mut engine = Engine::load(&checkpoint, &[&tiny::ARCHITECTURE], &options)?;
    engine.add(Request::new(vec![1, 2, 3], 8))?;
    let mut tokens = Vec::new();
    while !engine.is_idle() {
        tokens.extend(engine.step()?.iter().filter_map(|event| event.token));
    }
    println!("[1, 2, 3] continues with {tokens:?}");
    Ok(())
}

use shardwright::{Checkpoint, Engine, Options, Request, Tokenizer};

mod gpt2 {
    shardwright::include_model!("gpt2.model");
}

fn main() -> shardwright::Result<()> {
    let checkpoint = Checkpoint::open("distilbert/distilgpt2")?;
    let tokenizer = Tokenizer::open(&checkpoint)?;
    let mut engine = Engine::load(&checkpoint, &[&gpt2::ARCHITECTURE], &Options::default())?;

    let prompt = tokenizer.encode("The capital of France is")?;
    let mut text = tokenizer.stream(&prompt);
    engine.add(Request::new(prompt, 12))?;
    while !engine.is_idle() {
        for token in engine.step()?.iter().filter_map(|event| event.token) {
            print!("{}", text.push(token)?);
        }
    }
    println!("{}", text.finish()?);
    Ok(())
}

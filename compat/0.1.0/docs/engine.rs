use shardwright::{Checkpoint, Engine, Message, Options, Request, Tokenizer};

fn main() -> shardwright::Result<()> {
    // Only a mapping of several GPUs needs this.
    shardwright::serve_if_rank(shardwright::models::ALL);
    let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let tokenizer = Tokenizer::open(&checkpoint)?;
    let mut options = Options::default();
    options.max_length = Some(1024);
    let mut engine = Engine::load(&checkpoint, shardwright::models::ALL, &options)?;

    let prompt = tokenizer.encode_chat(&[Message::user("Why is the sky blue?")])?;
    let mut text = tokenizer.stream(&prompt);
    let mut request = Request::new(prompt, 200);
    request.stop = checkpoint.stop_tokens()?;
    request.sampling.temperature = 0.7;
    engine.add(request)?;

    while !engine.is_idle() {
        for token in engine.step()?.iter().filter_map(|event| event.token) {
            print!("{}", text.push(token)?);
        }
    }
    println!("{}", text.finish()?);
    Ok(())
}

use shardwright::{Array, Checkpoint, Denoiser, Denoising, Inputs, Options};

fn draw(embeds: Array, pooled: Array) -> shardwright::Result<Array> {
    let checkpoint = Checkpoint::open("black-forest-labs/FLUX.1-dev")?;
    let mut options = Options::default();
    options.adapters = vec![("watercolour.safetensors".into(), 0.8)];
    let mut denoiser = Denoiser::load(&checkpoint, shardwright::models::ALL, &options)?;

    let inputs = Inputs::from([
        ("prompt_embeds".into(), embeds),
        ("pooled_prompt_embeds".into(), pooled),
    ]);
    let mut denoising = Denoising::new(28, 1024, 1024);
    denoising.guidance = 3.5;
    denoiser.denoise(&inputs, &denoising)
}

//! `/v1/images/generations`, with diffusers' names for what OpenAI's API lacks.

use std::sync::mpsc::Sender;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};
use shardwright_runtime::{Picture, Pipeline, PipelineConfig};
use tokio::sync::OwnedSemaphorePermit;

use super::{Fields, Pending};
use crate::error::Result;
use crate::model::unix_time;
use crate::served::{Served, Task};
use crate::worker::{Job, submit};

const MAX_PICTURES: usize = 10;
/// Every other request waits for a picture.
const MAX_STEPS: usize = 200;

pub struct Images {
    pub config: PipelineConfig,
    pub jobs: Sender<Job<Pipeline>>,
}

pub fn images(
    served: &Served,
    mut fields: Fields,
    mut places: OwnedSemaphorePermit,
) -> Result<Pending<Vec<Picture>>> {
    let Task::Images(model) = &served.task else {
        return Err(served.wrong_path());
    };
    let (prompt, mut denoising) = (fields.require::<String>("prompt")?, model.config.defaults());
    let count = fields
        .within("n", 1..=MAX_PICTURES.min(served.queue.max_sequences))?
        .unwrap_or(1);
    if let Some(size) = fields.take::<String>("size")?.filter(|size| size != "auto") {
        let sides = size
            .split_once('x')
            .and_then(|(width, height)| width.parse().ok().zip(height.parse().ok()));
        (denoising.width, denoising.height) =
            sides.ok_or_else(|| fields.error("size", "must be WIDTHxHEIGHT, or auto"))?;
    }
    denoising.steps = fields
        .within("num_inference_steps", 1..=MAX_STEPS)?
        .unwrap_or(denoising.steps);
    denoising.guidance = fields.take("guidance_scale")?.unwrap_or(denoising.guidance);
    let seed = fields.take("seed")?.unwrap_or_else(|| fastrand::u64(..));
    for (name, neutral) in [
        ("response_format", "b64_json"),
        ("output_format", "png"),
        ("moderation", "auto"),
        ("quality", "auto"),
        ("quality", "standard"),
        ("background", "auto"),
        ("background", "opaque"),
    ] {
        fields.ignore_if(name, neutral);
    }
    fields.ignore_if("stream", false);
    fields.ignore_if("output_compression", 100);
    fields.ignore_if("partial_images", 0);
    fields.ignore(&["safety_identifier", "user"]);
    fields.finish()?;
    model.config.check(&prompt, &denoising)?;
    places.merge(served.queue.admit(count - 1)?);

    let seeded = |index| {
        denoising.seed = seed.wrapping_add(index as u64);
        denoising
    };
    let write = |pictures: Vec<Picture>| {
        // `json!` would copy the files.
        let item = |picture: &Picture| {
            Ok(Value::from_iter([(
                "b64_json",
                BASE64_STANDARD.encode(picture.to_png()?),
            )]))
        };
        let size = format!("{}x{}", pictures[0].width, pictures[0].height);
        let mut answer =
            json!({"created": unix_time(), "data": [], "output_format": "png", "size": size});
        answer["data"] = pictures.iter().map(item).collect::<Result<_>>()?;
        Ok(answer)
    };
    Ok(Pending {
        answer: submit(&model.jobs, (prompt, (0..count).map(seeded).collect())),
        write: Box::new(write),
        places,
    })
}

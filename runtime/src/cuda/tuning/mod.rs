//! Tunes a step. It runs once for real, keeping the buffers of the launches that have a choice.
//! Those then run again by themselves, with each tactic.

mod compare;
mod excerpt;
mod trials;

use std::path::PathBuf;

pub(crate) use self::excerpt::Excerpt;
use self::trials::Trials;
use crate::core::{Result, Tuning, cache_folder};
use crate::cuda::driver::{self, Gpu};
use crate::cuda::links::Links;
use crate::cuda::lower::kernels_digest;
use crate::cuda::schedule::Schedule;
use crate::cuda::step::Shape;
use crate::cuda::{Cuda, blas, cudnn, nccl, nvrtc};
use crate::exec::tune::{Platform, tune};
use crate::exec::{Reply, Step};

pub(crate) fn file() -> Option<PathBuf> {
    Some(cache_folder()?.join("tuning.jsonl"))
}

pub(crate) fn platform(gpu: &Gpu, has_cudnn: bool, links: Option<&Links>) -> Result<Platform> {
    fn named<T: ToString>(name: &str, (major, minor): (T, T)) -> String {
        format!("{name} {}.{}", major.to_string(), minor.to_string())
    }
    let mut libraries = vec![
        named("CUDA", driver::version()?),
        named("NVRTC", nvrtc::version()?),
        format!("cuBLASLt {}", blas::release()?),
    ];
    if has_cudnn {
        libraries.push(named("cuDNN", cudnn::version()?));
    }
    if links.is_some_and(Links::has_nccl) {
        libraries.push(named("NCCL", nccl::version()?));
    }
    let card = &gpu.card;
    let mut device = format!("{}, {} SMs", card.name, card.target.multiprocessors);
    // Ranks that take turns at one GPU disturb each other's times.
    device.extend(links.is_some_and(Links::shares_gpu).then_some(", shared"));
    Ok(Platform {
        device,
        libraries: libraries.join(", "),
        kernels: format!("{} {:016x}", env!("CARGO_PKG_VERSION"), kernels_digest()),
    })
}

impl Cuda {
    pub(super) fn tune(&mut self, step: &Step, shape: Shape, tuning: Tuning) -> Result<Reply> {
        if tuning.again {
            self.choices.forget();
        }
        // Whatever was captured may be about to get other kernels.
        self.plans.clear();
        self.met.clear();
        let record = self.record(shape)?;
        let mut schedule = Schedule::new(&record, shape.decodes, self.target);
        let excerpts = Excerpt::all(&self.lowering(&record, &schedule, shape));
        let kept = excerpts.iter().flat_map(|it| it.buffers(&schedule));
        schedule.keep(&record, &Vec::from_iter(kept));

        let mut plan = self.plan(&record, &schedule, shape)?;
        let reply = self.execute(&mut plan, step, shape)?;
        self.met.clear();

        let post = self.links.as_ref().map(|links| links.post.clone());
        let mut choices = self.choices.clone();
        let mut trials = Trials::new(self, &record, &schedule, shape, excerpts)?;
        let operations = trials.operations()?;
        let tuned = tune(
            &mut trials,
            operations,
            &mut choices,
            tuning.strategy,
            post.as_ref(),
        );
        drop(trials);
        self.choices = choices;
        Ok(Reply {
            tuned: tuned?,
            ..reply
        })
    }
}

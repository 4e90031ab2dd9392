//! Tunes a step. It runs once for real, keeping the buffers of the launches that have a choice.
//! Those then run again by themselves, with each tactic.

pub(crate) mod compare;
mod excerpt;
mod trials;

use std::path::PathBuf;

use self::trials::Trials;
use crate::core::{Result, Tuning, cache_folder};
use crate::cuda::Cuda;
use crate::cuda::comm::Communicator;
use crate::cuda::compile::kernels_digest;
use crate::cuda::lower::Shape;
use crate::cuda::ops::schedule_record;
use crate::cuda::sys::driver;
use crate::cuda::sys::{Gpu, blas, cudnn, nccl, nvrtc};
use crate::exec::tune::{Platform, tune};
use crate::exec::{Reply, Step};

pub(crate) use self::excerpt::Excerpt;

pub(crate) fn file() -> Option<PathBuf> {
    Some(cache_folder()?.join("tuning.jsonl"))
}

pub(crate) fn platform(
    gpu: &Gpu,
    has_cudnn: bool,
    comm: Option<&Communicator>,
) -> Result<Platform> {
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
    if comm.is_some_and(Communicator::has_nccl) {
        libraries.push(named("NCCL", nccl::version()?));
    }
    let card = &gpu.card;
    let mut device = format!("{}, {} SMs", card.name, card.target.multiprocessors);
    // Ranks that take turns at one GPU disturb each other's times.
    device.extend(
        comm.is_some_and(Communicator::shares_gpu)
            .then_some(", shared"),
    );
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
        let mut schedule = schedule_record(&record, shape.decodes, self.target);
        let excerpts = Excerpt::all(&self.lowering(&record, &schedule, shape));
        let kept = excerpts.iter().flat_map(|it| it.buffers(&schedule));
        schedule.keep(&record, &Vec::from_iter(kept));

        let mut plan = self.plan(&record, &schedule, shape)?;
        let reply = self.execute(&mut plan, step, shape)?;
        self.met.clear();

        let channel = self.comm.as_ref().map(|comm| comm.channel.clone());
        let mut choices = self.choices.clone();
        let mut trials = Trials::new(self, &record, &schedule, shape, excerpts)?;
        let operations = trials.operations()?;
        let tuned = tune(
            &mut trials,
            operations,
            &mut choices,
            tuning.strategy,
            channel.as_ref(),
        );
        drop(trials);
        self.choices = choices;
        Ok(Reply {
            tuned: tuned?,
            ..reply
        })
    }
}

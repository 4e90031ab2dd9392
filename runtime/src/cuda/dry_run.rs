//! Compiles a model's kernels with NVRTC alone, for checking them where there is no GPU.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use itertools::iproduct;
use rayon::prelude::*;

use super::capture::{SourceKey, kernels, key};
use crate::checkpoint::Checkpoint;
use crate::core::{Error, Options, Result};
use crate::cuda::compile::Source;
use crate::cuda::lower::{
    Addresses, ChosenTactics, Kind, Launch, Lowering, PeerMemory, Shape, Shapes, Tactic,
};
use crate::cuda::ops::schedule_record;
use crate::cuda::ops::utility::{begin, copy_states, stamp, sweep};
use crate::cuda::sys::{Release, Target, nvrtc};
use crate::cuda::tuning::Excerpt;
use crate::graph::{Architecture, Bucket, Entry, Program};

/// Enough that no matmul of a diffusion model's tokens counts as few.
const SAMPLE_TOKENS: usize = 256;
/// A dense model's steps have any length. These lie on each side of where its kernels change.
const DENSE_LENGTHS: [usize; 6] = [2, 8, 32, 64, 256, 2048];
/// The first NVRTC that can skip optimising, which halves its time, and the first with a cache.
const HASTY_RELEASE: Release = (12, 9);

/// Compiles the kernels of a few of the last rank's steps for `sm`, and returns their names.
pub fn compile_kernels(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
    sm: usize,
) -> Result<Vec<&'static str>> {
    let run = DryRun::typical(checkpoint, architectures, options, sm)?;
    run.compile(&run.few_shapes(), default_launches)
}

/// The same for every shape that a step can have, on a card of so many SMs and so much shared memory.
pub fn compile_every_step(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
    (sm, multiprocessors, shared_bytes): (usize, usize, usize),
) -> Result<Vec<&'static str>> {
    let mut run = DryRun::typical(checkpoint, architectures, options, sm)?;
    (run.target.multiprocessors, run.target.shared_bytes) = (multiprocessors, shared_bytes);
    run.compile(&run.all_shapes(), default_launches)
}

fn default_launches(lowering: Lowering) -> Result<Vec<Launch>> {
    let mut launches = lowering.launches(&ChosenTactics::default())?;
    launches.extend(lowering.sampler_kernels());
    Ok(launches)
}

/// Compiles the utility kernels and those that tuning adds, and returns each operation with each of its
/// tactics and any hint.
pub fn compile_tactics(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
    sm: usize,
) -> Result<BTreeSet<String>> {
    let mut listed = BTreeSet::new();
    let run = DryRun::typical(checkpoint, architectures, options, sm)?;
    run.compile(&run.few_shapes(), |lowering| {
        let mut launches = Vec::from(
            [
                copy_states(0, &[1], 2, [0, 1]),
                sweep(0, 0),
                stamp(0, 0),
                begin([0; 2], 0, 0..0, 0),
            ]
            .map(Launch::Kernel),
        );
        for excerpt in Excerpt::all(&lowering) {
            let candidate = excerpt.first();
            let hint = excerpt
                .hint
                .map(|hint| format!(", {hint:?}"))
                .unwrap_or_default();
            assert!(
                !excerpt.results(&lowering).is_empty(),
                "{:?} is unchecked",
                candidate.key
            );
            for &tactic in candidate.tactics[1..]
                .iter()
                .filter(|_| candidate.kind != Kind::Fork)
            {
                launches.extend(excerpt.launches(lowering, ChosenTactics::default(), tactic)?);
            }
            let names = candidate.names().into_iter().skip(1);
            listed.extend(names.map(|name| format!("{}: {name}{hint}", candidate.key.operation)));
        }
        Ok(launches)
    })?;
    Ok(listed)
}

/// The last rank, on a card that is not there.
struct DryRun {
    program: Program,
    target: Target,
}

impl DryRun {
    fn typical(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
        sm: usize,
    ) -> Result<Self> {
        let mut programs = Program::for_ranks(checkpoint, architectures, options)?;
        let mut program = programs.remove(programs.len() - 1);
        let target = Target::typical(sm, options.mapping.tp_size());
        target.adapt(&mut program);
        Ok(Self { program, target })
    }

    fn few_shapes(&self) -> Vec<Shape> {
        let all = Shapes::widest(&self.program);
        // The largest batch that streams, or on Hopper the smallest that takes tiles.
        let batch = if self.target.sm == 90 { 16 } else { 8 };
        self.dense_shapes(&[SAMPLE_TOKENS])
            .unwrap_or_else(|| vec![all.decode(1), all.decode(batch), all.largest()])
    }

    fn all_shapes(&self) -> Vec<Shape> {
        let all = Shapes::widest(&self.program);
        let drafts = self.program.drafts.then_some(Entry::DRAFT);
        let entries = [Entry::default()].into_iter().chain(drafts);
        self.dense_shapes(&DENSE_LENGTHS)
            .unwrap_or_else(|| entries.flat_map(|entry| all.all(entry)).collect())
    }

    /// Of each entry that the config allows, unless it is a language model.
    fn dense_shapes(&self, lengths: &[usize]) -> Option<Vec<Shape>> {
        let (program, tokens) = (&self.program, self.program.tokens?);
        let entries = (0..program.entries.len()).map(Entry);
        let shapes = iproduct!(entries, lengths).map(|(entry, &length)| Shape {
            bucket: Bucket {
                entry,
                lengths: tokens.all_of(length).lengths,
                ..Bucket::default()
            },
            decodes: false,
            ..Shapes::widest(program).decode(1)
        });
        let is_allowed = |shape: &Shape| {
            shape.bucket.entry == Entry::default() || program.record(shape.bucket).is_ok()
        };
        Some(shapes.filter(is_allowed).collect())
    }

    fn compile(
        &self,
        shapes: &[Shape],
        mut lower: impl FnMut(Lowering) -> Result<Vec<Launch>>,
    ) -> Result<Vec<&'static str>> {
        let (target, ranks) = (self.target, self.program.rank.mapping.tp_size());
        let peers = PeerMemory {
            of_rank: vec![0; ranks],
            ..PeerMemory::default()
        };
        // Each source, with the most dynamic shared memory that a launch gives it.
        let mut sources = HashMap::<SourceKey, (Source, usize)>::new();
        for &shape in shapes {
            let record = self.program.record(shape.bucket)?;
            let mut launches = lower(Lowering {
                record: &record,
                shape,
                target,
                schedule: &schedule_record(&record, shape.decodes, target),
                addresses: &Addresses {
                    weight_buffers: vec![0; record.weight_buffers.len()],
                    caches: vec![[0; 2]; record.caches.len()],
                    cache_groups: vec![0; record.caches.len()],
                    states: vec![0; record.states.len()],
                    peers: peers.clone(),
                    ..Addresses::default()
                },
                tp_rank: 0,
                stamps: None,
                tactic: Tactic::Default,
            })?;
            launches.extend((ranks > 1).then(|| Launch::Kernel(peers.barrier())));
            for kernel in kernels(&launches) {
                let entry = sources.entry(key(&kernel.source));
                let (_, most) = entry.or_insert_with(|| (kernel.source.clone(), 0));
                *most = kernel.grid.shared_bytes.max(*most);
            }
        }
        let fit = |(_, (source, dynamic_bytes)): (SourceKey, (Source, usize))| {
            let (name, sm, room) = (source.name, target.sm, target.shared_bytes);
            match compile(&source, sm)? + dynamic_bytes {
                bytes if bytes <= room => Ok(name),
                bytes => Err(Error::Device(format!(
                    "`{name}` needs {bytes} bytes of shared memory, and sm_{sm} has {room}"
                ))),
            }
        };
        sources.into_par_iter().map(fit).collect()
    }
}

/// Returns its bytes of static shared memory.
fn compile(source: &Source, sm: usize) -> Result<usize> {
    // Most kernels are the same for many models.
    static SEEN: Mutex<BTreeMap<(usize, SourceKey), usize>> = Mutex::new(BTreeMap::new());
    let key = (sm, key(source));
    let seen = || SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&bytes) = seen().get(&key) {
        return Ok(bytes);
    }
    let bytes = static_shared_bytes(&source.text(), sm)?;
    seen().insert(key, bytes);
    Ok(bytes)
}

fn static_shared_bytes(text: &str, sm: usize) -> Result<usize> {
    let mut options = nvrtc::options(sm);
    options.push("--ptxas-options=--verbose".into());
    if nvrtc::version()? >= HASTY_RELEASE {
        // Its cache would keep ptxas from running.
        options.push("--no-cache".into());
        options.extend((!text.contains("wgmma.fence")).then(|| "--Ofast-compile=max".into()));
    }
    let (_, log) = nvrtc::compile(text, &options)?;
    // A kernel whose wgmma instructions had to be serialised is right, but many times slower.
    if log.contains("Performance Loss") {
        return Err(Error::Device(log));
    }
    // ptxas leaves the count out where it is 0.
    let (before, _) = log.split_once(" bytes smem").unwrap_or_default();
    let count = before.rsplit(' ').next().unwrap_or_default();
    Ok(count.parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn compiles_and_counts_static_shared_memory() {
        let text = r#"extern "C" __global__ void reverse(float* x) {
            __shared__ float kept[1000];
            kept[threadIdx.x] = x[threadIdx.x];
            __syncthreads();
            x[threadIdx.x] = kept[999 - threadIdx.x];
        }"#;
        for sm in [80, 90, 120] {
            assert_eq!(super::static_shared_bytes(text, sm).unwrap(), 4000);
        }
    }
}

//! Compiles a model's kernels with NVRTC alone, for checking them where there is no GPU.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::capture::distinct_sources;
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
/// The first NVRTC that can skip optimising, which halves its time.
const HASTY_RELEASE: Release = (12, 9);

/// Compiles the kernels of the last rank's steps for `sm`, and returns their names.
pub fn compile_kernels(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
    sm: usize,
) -> Result<Vec<&'static str>> {
    compile_each(checkpoint, architectures, options, sm, |lowering| {
        let mut launches = lowering.launches(&ChosenTactics::default())?;
        launches.extend(lowering.sampler_kernels());
        Ok(launches)
    })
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
    compile_each(checkpoint, architectures, options, sm, |lowering| {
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

fn compile_each(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
    sm: usize,
    mut lower: impl FnMut(Lowering) -> Result<Vec<Launch>>,
) -> Result<Vec<&'static str>> {
    let (mut programs, mapping) = (
        Program::for_ranks(checkpoint, architectures, options)?,
        &options.mapping,
    );
    let (mut program, target) = (
        programs.remove(programs.len() - 1),
        Target::typical(sm, mapping.tp_size()),
    );
    target.adapt(&mut program);
    let peers = PeerMemory {
        of_rank: vec![0; mapping.tp_size()],
        ..PeerMemory::default()
    };
    let all = Shapes::widest(&program);
    let decode = |tokens| all.decode(tokens);
    let mut launches =
        Vec::from_iter((mapping.tp_size() > 1).then(|| Launch::Kernel(peers.barrier())));
    let mut shapes = vec![
        decode(1),
        // The largest batch that streams, or on Hopper the smallest that takes tiles.
        decode(if sm == 90 { 16 } else { 8 }),
        all.largest(),
    ];
    if let Some(tokens) = program.tokens {
        let bucket = Bucket {
            lengths: tokens.all_of(SAMPLE_TOKENS).lengths,
            ..Bucket::default()
        };
        let shape = |entry| Shape {
            bucket: Bucket { entry, ..bucket },
            decodes: false,
            ..decode(1)
        };
        shapes = (0..program.entries.len()).map(Entry).map(shape).collect();
        shapes.retain(|shape| {
            shape.bucket.entry == Entry::default() || program.record(shape.bucket).is_ok()
        });
    }
    for shape in shapes {
        let record = program.record(shape.bucket)?;
        let lowering = Lowering {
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
        };
        launches.extend(lower(lowering)?);
    }
    for launch in &launches {
        if let Launch::Kernel(kernel) = launch
            && kernel.grid.shared_bytes > target.shared_bytes
        {
            let name = kernel.source.name;
            return Err(Error::Device(format!(
                "`{name}` needs more shared memory than sm_{sm} has"
            )));
        }
    }
    let sources = distinct_sources(&launches).into_par_iter();
    sources.map(|(_, source)| compile(source, sm)).collect()
}

/// A kernel whose wgmma instructions had to be serialised is right, but many times slower.
fn compile(source: &Source, sm: usize) -> Result<&'static str> {
    // Most kernels are the same for many models.
    static SEEN: Mutex<BTreeSet<(usize, &str, String)>> = Mutex::new(BTreeSet::new());
    let key = (sm, source.name, source.given.clone());
    let seen = || SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if !seen().contains(&key) {
        let (text, mut options) = (source.text(), nvrtc::options(sm));
        if !text.contains("wgmma.fence") && nvrtc::version()? >= HASTY_RELEASE {
            options.push("--Ofast-compile=max".into());
        }
        let (_, log) = nvrtc::compile(&text, &options)?;
        if log.contains("Performance Loss") {
            return Err(Error::Device(log));
        }
        seen().insert(key);
    }
    Ok(source.name)
}

//! Folds a step's launches, so that layers which do the same appear once.

use itertools::Itertools;
use serde::Serialize;

use crate::cuda::Preview;
use crate::exec::Launch;
use crate::graph::ops::Op;
use crate::graph::{Record, StepSize};

/// The launches that each of some layers makes, or a run of launches outside any list of layers.
#[derive(Debug, Serialize)]
pub struct Section {
    /// The list's name in the checkpoint, such as `model.layers`.
    pub list: Option<String>,
    /// The layers' places in the list.
    pub indices: Vec<usize>,
    pub launches: Vec<Launch>,
}

/// A list's name, and an index into it.
type Layer<'a> = (&'a str, usize);

/// A record does not mark its layers, so a launch belongs to the layer whose weights it reads. One
/// that reads none goes with the next that does, unless it precedes them all.
pub(super) fn fold(preview: &Preview, step: StepSize) -> Vec<Section> {
    let (record, readers) = (&preview.record, preview.record.readers());
    let mut launches: Vec<(Option<Layer>, _)> = Vec::new();
    let mut unclaimed = None;
    for launch @ (ops, _) in preview.launches() {
        launches.push((None, launch));
        if let Some(name) = first_weight(ops, record) {
            let claimed = unclaimed.unwrap_or(launches.len() - 1)..;
            launches[claimed]
                .iter_mut()
                .for_each(|launch| launch.0 = layer_of(name));
            unclaimed = Some(launches.len());
        }
    }

    let mut sections: Vec<Section> = Vec::new();
    for run in launches.chunk_by(|a, b| a.0 == b.0) {
        let (list, index) = run[0].0.unzip();
        let launches = Vec::from_iter(
            run.iter()
                .map(|&(_, launch)| Launch::new(launch, record, &readers, step)),
        );
        let section = Section {
            list: list.map(str::to_owned),
            indices: Vec::from_iter(index),
            launches,
        };
        match sections.iter_mut().find(|other| other.is_like(&section)) {
            Some(twin) => twin.absorb(section),
            None => sections.push(section),
        }
    }
    sections
}

impl Section {
    /// Bytes may differ: the first layer's norm, for one, has no residual to read.
    fn is_like(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|of| {
            (of.launches.iter()).map(|launch| (&launch.calls, launch.beside, launch.flops))
        });
        self.list.is_some() && self.list == other.list && ours.eq(theirs)
    }

    fn absorb(&mut self, layer: Self) {
        self.indices.extend(layer.indices);
        for (mean, one) in self.launches.iter_mut().zip(layer.launches) {
            mean.memory_bytes += (one.memory_bytes - mean.memory_bytes) / self.indices.len() as f64;
        }
    }
}

fn first_weight<'a>(ops: &[Op], record: &'a Record) -> Option<&'a str> {
    // The GEMVs that follow attention in its launch are a later layer's.
    let own = ops
        .iter()
        .take_while_inclusive(|op| !matches!(op, Op::Attend(_)));
    let buffers = own.flat_map(|op| op.fixed_cost(record).weights);
    let mut weights = buffers.flat_map(|(id, _)| record.weight_buffers[id].weights());
    weights.next().map(|weight| weight.name.as_str())
}

/// `model.layers` and 3, of `model.layers.3.mlp.up_proj.weight`.
fn layer_of(weight: &str) -> Option<Layer<'_>> {
    let mut start = 0;
    weight.split('.').find_map(|name| {
        let list = weight[..start].trim_end_matches('.');
        start += name.len() + 1;
        Some((list, name.parse().ok()?))
    })
}

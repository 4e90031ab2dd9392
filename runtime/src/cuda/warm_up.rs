//! Compiles and captures every shape of step ahead of time, so that no step waits for that.

use std::collections::HashMap;
use std::time::Instant;

use rayon::prelude::*;

use super::Cuda;
use super::capture::distinct_sources;
use super::state::SPARE_BYTES;
use crate::core::Result;
use crate::cuda::lower::{ChosenTactics, Lowering, Shape, Shapes, Tactic};
use crate::cuda::ops::schedule_record;
use crate::graph::Entry;

/// The device memory that a graph takes for each operation.
const GRAPH_BYTES_PER_OP: usize = 5 << 10;

/// Past this, prompts are padded further so that there are fewer graphs.
const USUAL_GRAPH_BYTES: usize = 4 << 30;

/// A sample can have any size, and graphs take memory.
pub(super) const MOST_SAMPLE_GRAPHS: usize = 128;

fn graph_bytes(operations: usize) -> usize {
    operations.max(1) * GRAPH_BYTES_PER_OP
}

/// How many graphs of so many operations fit in the memory that is spare without a warm-up.
pub(super) fn most_cold_graphs(operations: usize) -> usize {
    // Those of the steps in flight stay.
    (SPARE_BYTES / 2 / graph_bytes(operations)).max(4)
}

/// Settles the shapes for graphs of so many operations, and returns the memory that those take.
pub(super) fn fit_graphs(shapes: &mut Shapes, operations: usize) -> usize {
    let each = graph_bytes(operations);
    shapes.thin_out(USUAL_GRAPH_BYTES / each);
    shapes.all(Entry::default()).len() * each
}

impl Cuda {
    pub(super) fn warm_up(&mut self) -> Result<()> {
        if !self.is_warm {
            return Ok(());
        }
        let started = Instant::now();
        let mut shapes = self.shapes.all(Entry::default());
        if self.program.drafts {
            shapes.extend(self.shapes.all(Entry::DRAFT));
        }
        self.compile_all(&shapes)?;
        let free_bytes = self.gpu.free_bytes()?;
        for &shape in &shapes {
            self.with_plan(shape, |_, plan| plan.graph.upload())?;
        }
        if let Some(comm) = &self.comm {
            comm.meet()?;
            self.met.extend(&shapes);
        }
        let (seconds, bytes) = (
            started.elapsed().as_secs_f64(),
            free_bytes.saturating_sub(self.gpu.free_bytes()?),
        );
        tracing::info!(graphs = shapes.len(), seconds, bytes, "warmed up");
        Ok(())
    }

    /// Loads the kernels of all the shapes side by side, and makes the arena large enough for each.
    fn compile_all(&mut self, shapes: &[Shape]) -> Result<()> {
        let (program, target, choices, addresses) = (
            &self.program,
            self.target,
            &self.choices,
            &self.state.addresses,
        );
        let is_alone = self.comm.is_none();
        let survey = |&shape: &Shape| -> Result<_> {
            let mut record = program.record(shape.bucket)?;
            if is_alone {
                record.leave_out_exchanges();
            }
            let schedule = &schedule_record(&record, shape.decodes, target);
            let (record, tp_rank) = (&record, program.rank.tp_rank);
            let lowering = Lowering {
                record,
                shape,
                target,
                schedule,
                addresses,
                tp_rank,
                stamps: None,
                tactic: Tactic::Default,
            };
            let mut launches = lowering.launches(&ChosenTactics::new(&lowering, choices))?;
            launches.extend(lowering.sampler_kernels());
            let sources = distinct_sources(&launches)
                .into_iter()
                .map(|(key, source)| (key, source.clone()));
            Ok((schedule.arena.bytes, HashMap::from_iter(sources)))
        };
        let (arena_bytes, sources) = shapes.par_iter().map(survey).try_reduce(
            Default::default,
            |mut all: (usize, HashMap<_, _>), more| {
                all.1.extend(more.1);
                Ok((all.0.max(more.0), all.1))
            },
        )?;
        self.grow_arena(arena_bytes)?;
        self.load_sources(
            sources
                .iter()
                .map(|(key, source)| (key.clone(), source))
                .collect(),
        )
    }
}

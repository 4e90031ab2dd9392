//! The CUDA back end. Each shape of step is placed, lowered and captured once, as one graph.

mod arena;
mod blas;
mod cubins;
mod doctor;
mod driver;
mod lower;
mod nvrtc;
mod placement;
mod preview;
mod residents;
mod step;

use std::collections::HashMap;
use std::sync::Arc;

pub use doctor::{Finding, compile_kernels, doctor};
pub(crate) use preview::Preview;
use rayon::prelude::*;

use self::arena::Arena;
use self::blas::Blas;
use self::driver::{Address, Function, Gpu, Graph, Memory};
use self::lower::{Launch, Lowering, Source};
use self::placement::place;
use self::residents::Residents;
use self::step::Shape;
use crate::backend::{Answer, Backend, Capacity, Span};
use crate::program::Program;
use crate::weights::WeightSource;
use crate::{Error, Result};

const OLDEST_SM: usize = 80;
/// Graphs take memory, so past this many they are captured afresh.
const MAX_PLANS: usize = 128;

pub(crate) fn is_present() -> bool {
    driver::cards().is_ok_and(|cards| !cards.is_empty())
}

pub(crate) struct Cuda {
    program: Program,
    // Dropped before the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    functions: HashMap<(&'static str, String), Function>,
    residents: Residents,
    blas: Blas,
    gpu: Arc<Gpu>,
}

struct Plan {
    graph: Graph,
    logits: Address,
    vocabulary: usize,
}

impl Cuda {
    pub fn new(programs: Vec<Program>, weights: &WeightSource, capacity: Capacity) -> Result<Self> {
        let [program] = programs.try_into().map_err(|_| lower::several_ranks())?;
        let card = driver::cards()?.into_iter().next();
        let card = card.ok_or_else(|| Error::Device("the NVIDIA driver sees no GPU".into()))?;
        if card.target.sm < OLDEST_SM {
            let (name, sm) = (&card.name, card.target.sm);
            return Err(Error::Device(format!(
                "the {name} is sm_{sm}; sm_{OLDEST_SM} or later is needed"
            )));
        }
        nvrtc::version()?;
        let gpu = Gpu::open(card)?;
        let blas = Blas::new(&gpu)?;
        let largest = program.record(Shape::LARGEST.bucket)?;
        let arena = Arena::assign(&largest, &place(&largest, false, gpu.card.target));
        let residents = Residents::new(
            &gpu,
            &largest,
            program.dtype,
            arena.bytes,
            weights,
            capacity,
        )?;
        Ok(Self {
            program,
            plans: HashMap::new(),
            functions: HashMap::new(),
            residents,
            blas,
            gpu,
        })
    }

    fn plan(&mut self, shape: Shape) -> Result<Plan> {
        let target = self.gpu.card.target;
        let record = self.program.record(shape.bucket)?;
        let groups = place(&record, shape.decodes, target);
        let arena = Arena::assign(&record, &groups);
        // A smaller step can leave worse gaps than the largest did.
        if arena.bytes > self.residents.arena.bytes {
            self.plans.clear();
            self.residents.arena = Memory::zeroed(&self.gpu, arena.bytes)?;
            self.residents.addresses.arena = self.residents.arena.address;
        }
        let lowering = Lowering {
            record: &record,
            shape,
            target,
            arena: &arena,
            addresses: &self.residents.addresses,
        };
        let launches = lowering.launches(&groups)?;
        let logits = record
            .logits
            .ok_or_else(|| Error::Model("the model gives no logits".into()))?;
        let (logits, vocabulary) = (lowering.address(logits.rows), logits.rows.width);
        tracing::debug!(?shape, launches = launches.len(), "capturing");

        self.load_kernels(&launches)?;
        let graph = self.gpu.capture(|| {
            launches.iter().try_for_each(|launch| match launch {
                Launch::Kernel(kernel) => self.functions[&key(&kernel.source)].launch(kernel),
                Launch::Gemm(gemm) => self.blas.launch(gemm),
            })
        })?;
        Ok(Plan {
            graph,
            logits,
            vocabulary,
        })
    }

    fn load_kernels(&mut self, launches: &[Launch]) -> Result<()> {
        let mut sources = distinct_sources(launches);
        sources.retain(|key, _| !self.functions.contains_key(key));
        let sm = self.gpu.card.target.sm;
        let compile = |(key, source)| Ok((key, cubins::cubin(source, sm)?));
        for (key, cubin) in sources
            .into_par_iter()
            .map(compile)
            .collect::<Result<Vec<((&str, String), _)>>>()?
        {
            let function = Function::load(&self.gpu, &cubin, key.0)?;
            self.functions.insert(key, function);
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn pages(&self) -> usize {
        self.residents.pages
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Answer>> {
        self.gpu.bind()?;
        let shape = Shape::of(spans);
        if !self.plans.contains_key(&shape) {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            let plan = self.plan(shape)?;
            self.plans.insert(shape, plan);
        }
        let (plan, residents) = (&self.plans[&shape], &mut self.residents);
        let words = shape.describe(spans, residents.step.as_mut());
        residents
            .step
            .start_upload(words * size_of::<u32>(), residents.addresses.step)?;
        plan.graph.launch()?;
        self.gpu.synchronize()?;

        let mut row = 0;
        let answer = |span: &Span| {
            let mut logits = Vec::new();
            if span.logits {
                logits.resize(span.wanted() * plan.vocabulary, 0.0);
                self.gpu.download(
                    plan.logits + (row * plan.vocabulary * size_of::<f32>()) as u64,
                    &mut logits,
                )?;
            }
            row += span.wanted();
            let token = span
                .draw
                .and_then(|_| residents.tokens.as_mut::<i32>()[row - 1].try_into().ok());
            Ok(Answer { logits, token })
        };
        spans.iter().map(answer).collect()
    }
}

fn key(source: &Source) -> (&'static str, String) {
    (source.name, source.given.clone())
}

fn distinct_sources<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
) -> HashMap<(&'static str, String), &'a Source> {
    let source = |launch: &'a Launch| match launch {
        Launch::Kernel(kernel) => Some((key(&kernel.source), &kernel.source)),
        Launch::Gemm(_) => None,
    };
    launches.into_iter().filter_map(source).collect()
}

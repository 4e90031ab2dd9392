//! Turns placed operations into launches: a kernel's source, its grid and its arguments.
//!
//! Widths and strides are compiled into a kernel. Nothing here needs a GPU.

mod attention;
mod product;
mod region;
mod sample;
mod source;

pub(super) use attention::{cache_pitch, scratch_bytes};
pub(super) use product::stream_stages;
pub(super) use sample::TALLY_BYTES;
pub(super) use source::Source;

use self::source::files;
use super::arena::Arena;
use super::blas::Gemm;
use super::driver::Address;
use super::placement::{Form, Group};
use super::step::Shape;
use crate::record::{BufferId, Matrix, Op, Record};
use crate::{Dtype, Error, Result};

const THREADS: usize = 256;
/// Elements that a thread reads at once, where every row starts on a multiple of them.
const VECTOR_LANES: usize = 8;
/// Kept free of a block's shared memory for the small arrays that kernels declare themselves.
const STATIC_SHARED_BYTES: usize = 4096;

/// What the choice of launches depends on in a GPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    /// The compute capability, as in `sm_90`.
    pub sm: usize,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
}

/// Where the back end keeps things.
#[derive(Default)]
pub(super) struct Addresses {
    pub slabs: Vec<Address>,
    /// Keys and values.
    pub caches: Vec<[Address; 2]>,
    pub arena: Address,
    pub step: Address,
    /// For merging the splits of attention.
    pub partials: Address,
    pub counters: Address,
    pub tallies: Address,
    /// Host memory for the drawn tokens.
    pub tokens: Address,
}

pub(super) enum Launch {
    Kernel(KernelLaunch),
    Gemm(Gemm),
}

pub(super) struct KernelLaunch {
    pub source: Source,
    pub grid: (usize, usize),
    pub threads: usize,
    pub shared_bytes: usize,
    /// The memory of each parameter. An `int` reads the low half of its word.
    pub arguments: Vec<Vec<u64>>,
}

impl KernelLaunch {
    fn new(source: Source, blocks: usize, threads: usize, arguments: &[u64]) -> Self {
        Self {
            source: source.int("THREADS", threads),
            grid: (blocks, 1),
            threads,
            shared_bytes: 0,
            arguments: arguments.iter().map(|&word| vec![word]).collect(),
        }
    }

    /// The kernel checks the size against that of its own struct.
    fn with_shared(self, shared_bytes: usize) -> Self {
        Self {
            source: self.source.int("SHARED_BYTES", shared_bytes),
            shared_bytes,
            ..self
        }
    }
}

pub(super) struct Lowering<'a> {
    pub record: &'a Record,
    pub shape: Shape,
    pub target: Target,
    pub arena: &'a Arena,
    pub addresses: &'a Addresses,
}

impl Lowering<'_> {
    /// The whole step, sampling included.
    pub fn launches(&self, groups: &[Group]) -> Result<Vec<Launch>> {
        let mut launches = groups
            .iter()
            .map(|group| self.launch(group))
            .collect::<Result<Vec<_>>>()?;
        if let Some(logits) = self.record.logits.filter(|logits| logits.rows.rows > 0) {
            launches.extend(self.sample(logits.rows).map(Launch::Kernel));
        }
        Ok(launches)
    }

    pub fn address(&self, matrix: Matrix) -> Address {
        self.buffer(matrix.buffer) + (matrix.offset * self.dtype(matrix).size()) as u64
    }

    fn launch(&self, group: &Group) -> Result<Launch> {
        let at = self.shape.layout();
        Ok(Launch::Kernel(match group.form {
            Form::Alone(Op::Product(product)) => return Ok(Launch::Gemm(self.gemm(product))),
            Form::Stream {
                prologue,
                product,
                epilogue,
            } => self.stream(prologue, product, epilogue),
            Form::Decode(store, attend) => self.decode(store, attend)?,
            Form::Alone(Op::Attend(attend)) => self.flash(attend)?,
            Form::Alone(Op::Rotate(rotation)) => self.store(Some(rotation), None),
            Form::Alone(Op::Store(store)) => self.store(store.rotation.as_ref(), Some(store)),
            Form::Alone(Op::Fused(region)) => self.region(region),
            Form::Alone(&Op::Embed {
                table,
                first_id,
                out,
            }) => {
                let slab = &self.record.slabs[table];
                let held = first_id..first_id + slab.rows();
                self.gather(
                    self.addresses.slabs[table],
                    held,
                    [0, slab.pitch],
                    at.ids,
                    out,
                )
            }
            Form::Alone(&Op::Select { x, out }) => self.gather(
                self.address(x),
                0..x.rows,
                [x.offset, x.pitch],
                at.wanted,
                out,
            ),
            Form::Alone(Op::Arrange(_) | Op::Exchange(_)) => {
                return Err(several_ranks());
            }
        }))
    }

    fn gather(
        &self,
        table: Address,
        held: std::ops::Range<usize>,
        [offset, pitch]: [usize; 2],
        indices: usize,
        out: Matrix,
    ) -> KernelLaunch {
        let source = Source::new("gather", files!["gather.cu"])
            .dtype("T", self.dtype(out))
            .int("WIDTH", out.width)
            .int("PITCH", pitch)
            .int("LANES", lanes([offset, pitch, out.width]));
        let arguments = [
            table,
            self.step(indices),
            held.start as u64,
            held.len() as u64,
            self.address(out),
        ];
        KernelLaunch::new(source, out.rows, THREADS, &arguments)
    }

    fn buffer(&self, buffer: BufferId) -> Address {
        self.addresses.arena + self.arena.offsets[buffer] as u64
    }

    fn dtype(&self, matrix: Matrix) -> Dtype {
        self.record.buffers[matrix.buffer].dtype
    }

    /// A list in the step's description.
    fn step(&self, word: usize) -> Address {
        self.addresses.step + (word * size_of::<u32>()) as u64
    }
}

pub(super) fn several_ranks() -> Error {
    Error::Request("the CUDA back end runs one rank; run tp or pp above 1 on the CPU".into())
}

/// How many elements can be read at once, given every offset, pitch and width involved.
fn lanes(counts: impl IntoIterator<Item = usize>) -> usize {
    if counts.into_iter().all(|count| count % VECTOR_LANES == 0) {
        VECTOR_LANES
    } else {
        1
    }
}

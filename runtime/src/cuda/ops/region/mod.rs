//! Fused regions: in a kernel of their own, or as part of another. `region.cuh` runs what is described here.

mod fit;
mod horizontal;

use std::fmt::Write;

use crate::core::{Dtype, Result};
use crate::cuda::compile::{File, KernelLaunch, Params, Source, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate, lanes};
use crate::cuda::sys::{Address, Argument};
use crate::graph::BufferId;
use crate::graph::ops::{Combine, FusedStage, Operand, Region, Storage};

pub(crate) use self::fit::{PROLOGUE_TOKENS, finishes, gives_rows, prologue_output, reads_from};
pub(crate) use self::horizontal::fuse;

/// A row that a warp covers in this many turns does not get a whole block.
const WARP_TURNS: usize = 2;
const MOST_ROW_THREADS: usize = 512;
const MANY_ROWS: usize = 1024;
const MOST_KEPT_VALUES: usize = 128;
/// With up to this many narrow rows, a region takes as long as one thread takes to fetch and run its
/// instructions. So each thread gets single elements, and no vectors.
const FEW_ROWS: usize = 32;

/// Any kernel that has a region needs it before its constants.
pub(crate) const REGION: File = files!["region.cuh"][0];
pub(crate) const EPILOGUE: File = files!["epilogue.cuh"][0];

params! {
    struct RegionParams {
        operands: Operands<Region>,
        rows: i64,
    }
}

/// As in `region.cuh`, where the lengths of its arrays depend on the region.
#[derive(Default)]
pub(crate) struct Operands {
    combined: [Address; 3],
    inputs: Vec<Address>,
    outputs: Vec<Address>,
    scalars: Vec<f32>,
}

impl Operands {
    /// Each array has one spare element.
    pub fn words(mut self) -> Vec<u64> {
        self.scalars.push(0.0);
        let scalars: Vec<u64> = bytemuck::pod_collect_to_vec(&self.scalars);
        [
            &self.combined[..],
            &self.inputs,
            &[0],
            &self.outputs,
            &[0],
            &scalars,
        ]
        .concat()
    }
}

impl From<Operands> for Argument {
    fn from(operands: Operands) -> Self {
        Self::Struct(operands.words())
    }
}

/// Which buffer, if any, a region does not simply read from memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InputFrom {
    Memory,
    /// It comes from the sums of the matmul or convolution that the region finishes.
    Matmul(BufferId),
    /// It is the sum of what lies at its place on each rank.
    Peers(BufferId),
}

impl Lower for Region {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.region(self))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    pub fn region(&self, region: &Region) -> KernelLaunch {
        let is_small = region.reduces && region.rows() <= FEW_ROWS && region.width() <= THREADS;
        let lanes = if is_small { 1 } else { region_lanes(region) };
        let params = RegionParams {
            operands: self.operands(Some(region)),
            rows: region.rows() as i64,
        };
        self.region_in(
            Source::new("region", files!["region.cu"]),
            region,
            lanes,
            params,
        )
    }

    /// A launch of a kernel that calls `run_region`.
    pub fn region_in(
        &self,
        source: Source,
        region: &Region,
        lanes: usize,
        params: impl Params,
    ) -> KernelLaunch {
        let vectors = region.width() / lanes;
        let (row_threads, threads) = if !region.reduces {
            (vectors, THREADS)
        } else if let Some(lanes) = threads_within_warp(vectors) {
            (lanes, THREADS)
        } else {
            // Smaller blocks keep more rows under way, if there are that many and registers hold them.
            let turns = Some(vectors.div_ceil(THREADS))
                .filter(|_| region.rows() > MANY_ROWS)
                .filter(|turns| turns * lanes * region.inputs.len() <= MOST_KEPT_VALUES)
                .unwrap_or(vectors.div_ceil(MOST_ROW_THREADS));
            let threads = vectors.div_ceil(turns).next_multiple_of(32);
            (threads, threads)
        };
        let source = self
            .with_region(source, "Region", Some(region), lanes, InputFrom::Memory)
            .int("ROW_THREADS", row_threads);
        let blocks = (region.rows() * row_threads).div_ceil(threads);
        KernelLaunch::new(source, blocks, threads, params)
    }

    /// Defines the type `name`, which stands for the region or for none.
    pub fn with_region(
        &self,
        source: Source,
        name: &str,
        region: Option<&Region>,
        lanes: usize,
        feed: InputFrom,
    ) -> Source {
        source.after(REGION).line(match region {
            Some(region) => self.describe(name, region, lanes, feed),
            None => format!("using {name} = NoRegion;"),
        })
    }

    /// The region as a struct called `name`.
    fn describe(&self, name: &str, region: &Region, lanes: usize, feed: InputFrom) -> String {
        let (mut origins, mut reads, mut writes) = (String::new(), String::new(), String::new());
        for (index, input) in region.inputs.iter().enumerate() {
            let combine = region.combine.filter(|combine| combine.input == index);
            let origin = match input.storage {
                _ if combine.is_some() => "ACTIVATION".into(),
                Storage::Buffer(buffer) if feed == InputFrom::Matmul(buffer) => {
                    (input.offset / region.width()).to_string()
                }
                Storage::Buffer(_) => "ACTIVATION".into(),
                _ => "WEIGHT".into(),
            };
            let place = self.place(region, input, "const ");
            let read = match input.storage {
                _ if let Some(Combine {
                    rows,
                    weights,
                    plus,
                    ..
                }) = combine =>
                {
                    format!(
                        "load_combined<{}, {}, WIDTH, {}>(combined, row, column, values)",
                        self.record.dtype(rows),
                        weights.width,
                        plus.is_some(),
                    )
                }
                Storage::Zeros => "fill(0.0f, values)".into(),
                storage => {
                    let (one, vector) = match storage {
                        Storage::Buffer(buffer) if feed == InputFrom::Peers(buffer) => {
                            ("summed", "load_sum")
                        }
                        _ => ("widen_at", "load"),
                    };
                    let spans_runs = !is_broadcast(input)
                        && region.inner.last().is_some_and(|run| run % lanes != 0);
                    match (is_uniform(input), spans_runs) {
                        (false, _) => format!("{vector}({place}, values)"),
                        (true, false) => format!("fill({one}({place}), values)"),
                        (true, true) => format!(
                            "each_lane(column, values, [&](int column) {{ return {one}({place}); }})"
                        ),
                    }
                }
            };
            let _ = write!(origins, "input == {index} ? {origin} : ");
            let _ = write!(reads, "\n        if (input == {index}) {read};");
        }
        for (index, output) in region.outputs.iter().enumerate() {
            let place = self.place(region, output, "");
            let write = if is_broadcast(output) {
                format!("*({place}) = narrow<{}>(values[0])", self.operand(output).1)
            } else {
                format!("store({place}, values)")
            };
            let _ = write!(writes, "\n        if (output == {index}) {write};");
        }
        // A condition on the config is 0 or 1. As a constant, it spares the branch that is not taken.
        let conditions = (region.scalars.iter().enumerate())
            .filter(|(_, value)| [0, 1f32.to_bits()].contains(&value.to_bits()))
            .map(|(index, value)| format!("which == {index} ? {value:?}f : "));
        let conditions = String::from_iter(conditions);
        // An epilogue holds up the tensor cores, and rounding to 16 bits hides what this loses.
        let is_narrow = (region.outputs.iter()).all(|output| self.operand(output).1 != Dtype::F32);
        let exp = match matches!(feed, InputFrom::Matmul(_)) && is_narrow {
            true => " const auto expf = rough_exp, erff = rough_erf, tanhf = rough_tanh;",
            false => "",
        };
        format!(
            "struct {name} {{
    static constexpr int INPUTS = {inputs}, OUTPUTS = {outputs}, SCALARS = {scalars};
    static constexpr int WIDTH = {width}, LANES = {lanes}, STAGE_COUNT = {stages};
    static DEVICE constexpr int origin(int input) {{ return {origins}WEIGHT; }}
    static DEVICE float scalar(int which, const float* given) {{ return {conditions}given[which]; }}
    static DEVICE void read(int input, const void* base, const Combined& combined, i64 row, int column, float (&values)[LANES]) {{{reads}
    }}
    static DEVICE void write(int output, void* base, i64 row, int column, const float (&values)[LANES]) {{{writes}
    }}
    template <class Row>
    static DEVICE void body(Row& whole) {{{exp}{body}
    }}
}};",
            inputs = region.inputs.len(),
            outputs = region.outputs.len(),
            scalars = region.scalars.len(),
            width = region.width(),
            stages = region.stages.len(),
            body = String::from_iter(region.stages.iter().map(|stage| call(stage, is_narrow))),
        )
    }

    pub fn operands(&self, region: Option<&Region>) -> Operands {
        let Some(region) = region else {
            return Operands::default();
        };
        let combined = region
            .combine
            .map_or([None; 3], |it| [Some(it.rows), Some(it.weights), it.plus]);
        let addresses =
            |operands: &[Operand]| operands.iter().map(|it| self.operand(it).0).collect();
        Operands {
            combined: combined.map(|matrix| matrix.map_or(0, |matrix| self.address(matrix))),
            inputs: addresses(&region.inputs),
            outputs: addresses(&region.outputs),
            scalars: region.scalars.clone(),
        }
    }

    pub fn operand(&self, operand: &Operand) -> (u64, Dtype) {
        let (base, dtype) = self.storage(operand.storage);
        (base + (operand.offset * dtype.size()) as u64, dtype)
    }

    pub fn storage(&self, storage: Storage) -> (u64, Dtype) {
        match storage {
            Storage::Buffer(buffer) => (self.buffer(buffer), self.record.buffers[buffer].dtype),
            Storage::Weight(weight_buffer) => (
                self.addresses.weight_buffers[weight_buffer],
                self.record.weight_buffers[weight_buffer].dtype,
            ),
            Storage::Zeros | Storage::Ids | Storage::Positions | Storage::Score(_) => {
                (0, Dtype::F32)
            }
        }
    }

    /// The C expression for where an operand's element at `row` and `column` lies.
    fn place(&self, region: &Region, operand: &Operand, qualifier: &str) -> String {
        let mut place = format!("static_cast<{qualifier}{}*>(base)", self.operand(operand).1);
        place += &terms("row", &region.outer, &operand.outer_strides);
        if region.is_contiguous(operand) {
            place + " + column"
        } else {
            place + &terms("i64(column)", &region.inner, &operand.inner_strides)
        }
    }
}

/// The threads that share a row of so many vectors, if it is short enough for a warp.
fn threads_within_warp(vectors: usize) -> Option<usize> {
    (vectors <= 32 * WARP_TURNS).then(|| vectors.next_power_of_two().min(32))
}

/// A stage's kernel, in a scope where `row` has its operands.
fn call(stage: &FusedStage, is_narrow: bool) -> String {
    let list = |places: Vec<Option<usize>>| {
        let place = |place: Option<usize>| place.map_or("NOWHERE".into(), |n| n.to_string());
        format!(
            "Places<{}>",
            Vec::from_iter(places.into_iter().map(place)).join(", ")
        )
    };
    let inputs = stage.inputs.iter().copied().map(Some).collect();
    let lists = [inputs, stage.stored.clone(), stage.carried.clone()].map(list);
    // As in an epilogue. With the exact `tanh`, GELU would leave memory idle.
    let tanh = match stage.kernel.is_gelu && is_narrow {
        true => " const auto tanhf = rough_tanh;",
        false => "",
    };
    format!(
        "\n        {{\n            FusedStage<Row, {}, {}> row{{whole}};{tanh}{}}}",
        stage.first_scalar,
        lists.join(", "),
        stage.kernel.cuda
    )
}

/// The terms that turn a flat index into an offset. The first size does not appear in them, so
/// that one kernel serves any number of tokens.
pub(crate) fn terms(index: &str, sizes: &[usize], strides: &[usize]) -> String {
    let term = |(dimension, stride)| {
        let below: usize = sizes[dimension + 1..].iter().product();
        let wrap = if dimension == 0 {
            String::new()
        } else {
            format!(" % {}", sizes[dimension])
        };
        format!(" + {index} / {below}{wrap} * {stride}")
    };
    strides
        .iter()
        .copied()
        .enumerate()
        .filter(|&(_, stride)| stride != 0)
        .map(term)
        .collect()
}

/// Whether the operand has one value for a whole row.
fn is_broadcast(operand: &Operand) -> bool {
    operand.inner_strides.iter().all(|&stride| stride == 0)
}

/// Whether the operand has one value for each run of a row's last dimension.
fn is_uniform(operand: &Operand) -> bool {
    operand
        .inner_strides
        .last()
        .is_none_or(|&stride| stride == 0)
}

/// A vector is read at once if it lies within one run of every operand, and starts on a chunk. A uniform
/// input may be read lane by lane, since it is small.
pub(crate) fn region_lanes(region: &Region) -> usize {
    let mut counts = vec![region.width()];
    let inputs = region.inputs.iter().filter(|input| !is_uniform(input));
    for operand in inputs
        .chain(&region.outputs)
        .filter(|operand| !is_broadcast(operand))
    {
        counts.extend([operand.offset].iter().chain(&operand.outer_strides));
        if !region.is_contiguous(operand) {
            let ([strides @ .., 1], [.., run]) = (&operand.inner_strides[..], &region.inner[..])
            else {
                return 1;
            };
            counts.extend(strides.iter().chain([run]));
        }
    }
    lanes(counts)
}

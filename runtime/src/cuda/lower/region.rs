//! Describes a generated region to `region.cuh`.

use std::fmt::Write;

use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::{Lowering, THREADS, lanes};
use crate::core::Dtype;
use crate::graph::BufferId;
use crate::graph::ops::{Operand, Region, Storage};
use crate::graph::passes::{Link, Mix};

/// A row that a warp covers in this many turns does not get a whole block.
const WARP_TURNS: usize = 2;
const MOST_ROW_THREADS: usize = 512;
const MANY_ROWS: usize = 1024;
const MOST_KEPT_VALUES: usize = 96;
/// With up to this many narrow rows, a region takes as long as one thread takes to fetch and run its
/// instructions. So each thread gets single elements, and no vectors.
const FEW_ROWS: usize = 32;

/// Which buffer, if any, a region does not simply read from memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Feed {
    Memory,
    /// It comes from the sums of the product that the region finishes.
    Product(BufferId),
    /// It is the sum of what lies at its place on each rank.
    Ranks(BufferId),
}

impl Lowering<'_> {
    pub(super) fn region(&self, region: &Region) -> KernelLaunch {
        let is_small = region.reduces && region.rows() <= FEW_ROWS && region.width() <= THREADS;
        let lanes = if is_small { 1 } else { region_lanes(region) };
        self.region_in(Source::new("region", files!["region.cu"]), region, lanes)
    }

    /// A launch of a kernel whose first parameters are those of `region.cu`.
    pub(super) fn region_in(&self, source: Source, region: &Region, lanes: usize) -> KernelLaunch {
        let vectors = region.width() / lanes;
        let (row_threads, threads) = if !region.reduces {
            (vectors, THREADS)
        } else if vectors <= 32 * WARP_TURNS {
            (vectors.next_power_of_two().min(32), THREADS)
        } else {
            // Smaller blocks keep more rows under way, if there are that many and registers hold them.
            let turns = Some(vectors.div_ceil(THREADS))
                .filter(|_| region.rows() > MANY_ROWS)
                .filter(|turns| turns * lanes * region.inputs.len() <= MOST_KEPT_VALUES)
                .unwrap_or(vectors.div_ceil(MOST_ROW_THREADS));
            let threads = vectors.div_ceil(turns).next_multiple_of(32);
            (threads, threads)
        };
        let source = source
            .line(self.describe("Region", region, lanes, Feed::Memory))
            .int("ROW_THREADS", row_threads);
        let blocks = (region.rows() * row_threads).div_ceil(threads);
        let mut launch = KernelLaunch::new(source, blocks, threads, &[]);
        launch.arguments = vec![self.operands(Some(region)), vec![region.rows() as u64]];
        launch
    }

    pub(super) fn describe_any(
        &self,
        name: &str,
        region: Option<&Region>,
        lanes: usize,
        feed: Feed,
    ) -> String {
        match region {
            Some(region) => self.describe(name, region, lanes, feed),
            None => format!("using {name} = NoRegion;"),
        }
    }

    /// The region as a struct called `name`.
    pub(super) fn describe(&self, name: &str, region: &Region, lanes: usize, feed: Feed) -> String {
        let (mut origins, mut reads, mut writes) = (String::new(), String::new(), String::new());
        for (index, input) in region.inputs.iter().enumerate() {
            let mix = region.mix.filter(|mix| mix.input == index);
            let origin = match input.storage {
                _ if mix.is_some() => "ACTIVATION".into(),
                Storage::Buffer(buffer) if feed == Feed::Product(buffer) => {
                    (input.offset / region.width()).to_string()
                }
                Storage::Buffer(_) => "ACTIVATION".into(),
                _ => "WEIGHT".into(),
            };
            let place = self.place(region, input, "const ");
            let read = match input.storage {
                _ if let Some(Mix {
                    rows,
                    weights,
                    plus,
                    ..
                }) = mix =>
                {
                    format!(
                        "load_mixed<{}, {}, WIDTH, {}>(mixed, row, column, values)",
                        self.record.dtype(rows),
                        weights.width,
                        plus.is_some(),
                    )
                }
                Storage::Zeros => "fill(0.0f, values)".into(),
                Storage::Buffer(buffer) if feed == Feed::Ranks(buffer) => match is_uniform(input) {
                    true => format!("fill(summed({place}), values)"),
                    false => format!("load_sum({place}, values)"),
                },
                _ if is_uniform(input) => format!("fill(widen(*({place})), values)"),
                _ => format!("load({place}, values)"),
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
        // An epilogue holds up the tensor cores, and rounding to 16 bits hides what this loses.
        let is_narrow = |output| self.operand(output).1 != Dtype::F32;
        let exp = match matches!(feed, Feed::Product(_)) && region.outputs.iter().all(is_narrow) {
            true => " const auto expf = rough_exp, tanh_for_gelu = rough_tanh;",
            false => "",
        };
        format!(
            "struct {name} {{
    static constexpr int INPUTS = {inputs}, OUTPUTS = {outputs}, SCALARS = {scalars};
    static constexpr int WIDTH = {width}, LANES = {lanes}, LINKS = {links};
    static DEVICE constexpr int origin(int input) {{ return {origins}WEIGHT; }}
    static DEVICE void read(int input, const void* base, const Mixed& mixed, i64 row, int column, float (&values)[LANES]) {{{reads}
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
            links = region.links.len(),
body = String::from_iter(region.links.iter().map(call)),
        )
    }

    /// The memory of an `Operands`, each of whose arrays has one spare element.
    pub(super) fn operands(&self, region: Option<&Region>) -> Vec<u64> {
        let Some(region) = region else {
            return vec![0; 6];
        };
        let mixed = region.mix.map_or([None; 3], |mix| {
            [Some(mix.rows), Some(mix.weights), mix.plus]
        });
        let mut words =
            Vec::from(mixed.map(|matrix| matrix.map_or(0, |matrix| self.address(matrix))));
        for operands in [&region.inputs, &region.outputs] {
            words.extend(
                operands
                    .iter()
                    .map(|operand| self.operand(operand).0)
                    .chain([0]),
            );
        }
        let scalars = words.len();
        words.resize(scalars + (region.scalars.len() + 1).div_ceil(2), 0);
        bytemuck::cast_slice_mut(&mut words[scalars..])[..region.scalars.len()]
            .copy_from_slice(&region.scalars);
        words
    }

    fn operand(&self, operand: &Operand) -> (u64, Dtype) {
        let (base, dtype) = self.storage(operand.storage);
        (base + (operand.offset * dtype.size()) as u64, dtype)
    }

    pub(super) fn storage(&self, storage: Storage) -> (u64, Dtype) {
        match storage {
            Storage::Buffer(buffer) => (self.buffer(buffer), self.record.buffers[buffer].dtype),
            Storage::Slab(slab) => (self.addresses.slabs[slab], self.record.slabs[slab].dtype),
            Storage::Zeros | Storage::Ids | Storage::Positions => (0, Dtype::F32),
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

/// A link's kernel, in a scope where `row` has its operands.
fn call(link: &Link) -> String {
    let list = |places: Vec<Option<usize>>| {
        let place = |place: Option<usize>| place.map_or("NOWHERE".into(), |n| n.to_string());
        format!(
            "Places<{}>",
            Vec::from_iter(places.into_iter().map(place)).join(", ")
        )
    };
    let inputs = link.inputs.iter().copied().map(Some).collect();
    let lists = [inputs, link.stored.clone(), link.carried.clone()].map(list);
    let tanh = match link.kernel.is_gelu {
        true => " const auto tanhf = tanh_for_gelu;",
        false => "",
    };
    format!(
        "\n        {{\n            Link<Row, {}, {}> row{{whole}};{tanh}{}}}",
        link.first_scalar,
        lists.join(", "),
        link.kernel.cuda
    )
}

/// The terms that turn a flat index into an offset. The first size does not appear in them, so
/// that one kernel serves any number of tokens.
fn terms(index: &str, sizes: &[usize], strides: &[usize]) -> String {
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

/// Whether the operand has one value for each run of a row's last dimension, and so for a vector.
fn is_uniform(operand: &Operand) -> bool {
    operand
        .inner_strides
        .last()
        .is_none_or(|&stride| stride == 0)
}

/// A vector is read at once if it lies within one run of every operand, and starts on a chunk.
pub(crate) fn region_lanes(region: &Region) -> usize {
    let mut counts = vec![region.width()];
    for operand in region
        .inputs
        .iter()
        .chain(&region.outputs)
        .filter(|operand| !is_broadcast(operand))
    {
        if is_uniform(operand) {
            counts.extend(region.inner.last());
            continue;
        }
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

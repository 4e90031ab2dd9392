//! What one launch does, and how much work that is.

use std::fmt;

use serde::Serialize;

use crate::core::mapping::Among;
use crate::core::{Format, Packed};
use crate::graph::ops::{AttendRecalled, Exchange, Op, Product, Storage};
use crate::graph::passes::Link;
use crate::graph::quantization::Quantized;
use crate::graph::{Record, Slab, SlabId};

/// Calls that run as one kernel or one collective.
#[derive(Debug, Serialize)]
pub struct Launch {
    pub calls: Vec<Call>,
    /// Whether it is on a second stream, beside the launches just before it.
    pub beside: bool,
    /// Read from and written to the rank's own memory; the mean, over a section's layers.
    pub memory_bytes: f64,
    /// Of products and attention.
    pub flops: f64,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Call {
    Embed,
    /// The linear layers that run as one product.
    Product {
        layers: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        quantized: Option<Packing>,
    },
    /// Quantises the input of a product.
    Quantize {
        format: String,
        /// Whether the launch also stores it unquantised, as for a router.
        keeps_input: bool,
    },
    /// Gives each token its experts.
    Dispatch,
    /// The same layers of the experts that tokens chose.
    Experts {
        layers: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        quantized: Option<Packing>,
    },
    /// Weighs and adds each token's experts, and any shared one.
    Mix,
    /// A fused region, and the `.model` line that it comes from.
    Region {
        name: &'static str,
        origin: &'static str,
    },
    Rotate,
    Cache,
    Attend,
    /// Copies latents out of the cache, to be expanded.
    Recall,
    Convolve,
    Scan,
    /// Keeps the rows that reach the head.
    Select,
    /// Pads or joins what a collective carries.
    Arrange,
    /// `bytes` is the size of the whole sum, of all that is gathered, or of what the rank sends.
    Exchange {
        collective: Collective,
        bytes: usize,
        /// Whether it is between the groups of attention DP or of sp, and not within one.
        across_groups: bool,
    },
}

/// How a rank holds quantised weights.
#[derive(Debug, PartialEq, Serialize)]
pub struct Packing {
    pub format: String,
    /// What is done with a slice that does not fall on the format's blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slower_path: Option<String>,
}

impl Packing {
    fn of(slab: &Slab) -> Option<Self> {
        let Quantized { format, packed, .. } = slab.quantized?;
        let slower_path = match packed {
            None => Some(format!("expanded to {} while loading", slab.dtype)),
            Some(Packed { block_rows, .. })
                if format == Format::Fp8Blocks && block_rows < format.block() =>
            {
                Some(format!(
                    "scales repeated for blocks of {block_rows} x {}",
                    format.block()
                ))
            }
            Some(_) => None,
        };
        Some(Self {
            format: format.to_string(),
            slower_path,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Send,
    Receive,
}

impl Launch {
    pub(crate) fn new(
        (ops, beside): (&[Op], bool),
        record: &Record,
        readers: &[usize],
        step: StepSize,
    ) -> Self {
        let mut buffers =
            Vec::from_iter(ops.iter().flat_map(|op| [op.reads(), op.writes()].concat()));
        buffers.sort_unstable();
        buffers.dedup();
        // What one of its operations hands to the others stays on the chip.
        buffers.retain(|buffer| {
            let inside = ops.iter().filter(|op| op.reads().contains(buffer)).count();
            inside == 0
                || inside < readers[*buffer]
                || !ops.iter().any(|op| op.writes().contains(buffer))
        });
        let buffer_bytes = |id: usize| record.buffers[id].bytes();
        let mut launch = Self {
            calls: Vec::new(),
            beside,
            memory_bytes: buffers.into_iter().map(buffer_bytes).sum::<usize>() as f64,
            flops: 0.0,
        };
        ops.iter()
            .for_each(|op| launch.add(op, record, readers, step));
        launch
    }

    /// Each collective, with its bytes, and whether it is between groups.
    pub fn exchanges(&self) -> impl Iterator<Item = (Collective, usize, bool)> {
        self.calls.iter().filter_map(|call| match *call {
            Call::Exchange {
                collective,
                bytes,
                across_groups,
            } => Some((collective, bytes, across_groups)),
            _ => None,
        })
    }

    fn add(&mut self, op: &Op, record: &Record, readers: &[usize], step: StepSize) {
        let (weights, flops) = record.product_work(op).unwrap_or_else(|| {
            let slabs = slabs_of(op).into_iter();
            (
                slabs.map(|slab| record.slabs[slab].bytes() as f64).sum(),
                0.0,
            )
        });
        self.memory_bytes += weights;
        self.flops += flops;
        let layers = |product: &Product| {
            let weights = record.slabs[product.weight].weights();
            let mut names = Vec::from_iter(weights.map(|weight| layer_name(&weight.name)));
            names.dedup();
            names
        };
        let [batch, tokens, context] =
            [step.batch, step.tokens, step.context].map(|count| count as f64);
        let pairs = |window: f64| batch * tokens * window.min(context - (tokens - 1.0) / 2.0);
        let state_traffic = |id: usize| 2.0 * batch * (record.states[id] * size_of::<f32>()) as f64;
        let call = match op {
            Op::Embed { .. } => Call::Embed,
            Op::Product(product) => Call::Product {
                layers: layers(product),
                quantized: Packing::of(&record.slabs[product.weight]),
            },
            Op::Dispatch { .. } => Call::Dispatch,
            Op::Experts(experts) => Call::Experts {
                layers: layers(&experts.product),
                quantized: Packing::of(&record.slabs[experts.product.weight]),
            },
            Op::Quantize(op) => Call::Quantize {
                format: op.out.packed.format.to_string(),
                keeps_input: !self.calls.is_empty() && readers[op.x.buffer] > 1,
            },
            Op::Fused(region) if region.only_mixes() => Call::Mix,
            Op::Fused(region) => {
                self.calls.extend(region.mix.map(|_| Call::Mix));
                let call = |link: &Link| Call::Region {
                    name: link.kernel.name,
                    origin: link.kernel.origin,
                };
                return self.calls.extend(region.links.iter().map(call));
            }
            Op::Custom(custom) => Call::Region {
                name: custom.kernel.name,
                origin: "extern",
            },
            Op::Rotate(_) | Op::Turn(_) => Call::Rotate,
            Op::AttendAll(attend) => {
                self.flops += attend.flops();
                Call::Attend
            }
            Op::AllToAll(all) => Call::Exchange {
                collective: Collective::AllToAll,
                bytes: (all
                    .sends
                    .iter()
                    .map(|&run| run.elements() * record.dtype(run).size()))
                .sum(),
                across_groups: true,
            },
            Op::Store(store) => {
                self.calls
                    .extend(store.rotation.iter().map(|_| Call::Rotate));
                Call::Cache
            }
            Op::Attend(attend) => {
                let window = attend.window.map_or(context, |window| window as f64);
                let position_bytes =
                    record.caches[attend.cache].position_bytes(record.dtype(attend.q));
                let read = context.min(window + tokens - 1.0);
                self.memory_bytes += batch * read * position_bytes as f64;
                let absorbed = attend.absorbed.map_or(0, |absorbed| absorbed.width);
                self.flops +=
                    2.0 * pairs(window) * (attend.q.width + absorbed + attend.out.width) as f64;
                Call::Attend
            }
            Op::Convolve(op) => {
                self.memory_bytes += state_traffic(op.state);
                Call::Convolve
            }
            Op::Scan(op) => {
                self.memory_bytes += state_traffic(op.state);
                Call::Scan
            }
            Op::Recall { .. } => Call::Recall,
            Op::AttendRecalled(AttendRecalled { q, out, .. }) => {
                self.flops += 2.0 * pairs(context) * (q[0].width + q[1].width + out.width) as f64;
                Call::Attend
            }
            Op::Select { .. } | Op::Resume(_) => Call::Select,
            Op::Arrange(_) | Op::Keep(_) | Op::Given(_) | Op::Stack { .. } => Call::Arrange,
            Op::Exchange(exchange) => {
                let (collective, whole) = match *exchange {
                    Exchange::AllReduce { x, .. } => (Collective::AllReduce, x),
                    Exchange::AllGather { out, .. } => (Collective::AllGather, out),
                    Exchange::ReduceScatter { x, .. } => (Collective::ReduceScatter, x),
                    Exchange::Send(x) => (Collective::Send, x),
                    Exchange::Receive(out) => (Collective::Receive, out),
                };
                let bytes = whole.elements() * record.dtype(whole).size();
                let across_groups = exchange.among() == Some(Among::Groups);
                Call::Exchange {
                    collective,
                    bytes,
                    across_groups,
                }
            }
        };
        self.calls.push(call);
    }
}

/// The weights of a product, a convolution or a region.
pub(crate) fn slabs_of(op: &Op) -> Vec<SlabId> {
    match op {
        Op::Product(product) => vec![product.weight],
        Op::Experts(experts) => vec![experts.product.weight],
        Op::Convolve(convolve) => vec![convolve.weight],
        Op::Fused(region) => (region.inputs.iter())
            .filter_map(|input| match input.storage {
                Storage::Slab(slab) => Some(slab),
                _ => None,
            })
            .collect(),
        _ => Vec::new(),
    }
}

/// `up_proj`, of `model.layers.3.mlp.up_proj.weight`. An index is no name, so `to_out.0` is `to_out`.
fn layer_name(weight: &str) -> String {
    let mut names = weight.rsplit('.').skip(1);
    let name = names.find(|name| name.parse::<usize>().is_err());
    name.unwrap_or(weight).to_owned()
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Product { layers, .. } => return f.write_str(&layers.join(" | ")),
            Self::Experts { layers, .. } => return write!(f, "experts' {}", layers.join(" | ")),
            Self::Quantize { format, .. } => return write!(f, "quantize to {format}"),
            Self::Exchange {
                collective,
                across_groups,
                ..
            } => {
                let among = if *across_groups { " across groups" } else { "" };
                return write!(f, "{collective}{among}");
            }
            Self::Region { name, .. } => name,
            Self::Dispatch => "dispatch",
            Self::Mix => "mix",
            Self::Convolve => "convolve",
            Self::Scan => "scan",
            Self::Recall => "recall",
            Self::Embed => "embed",
            Self::Rotate => "rotate",
            Self::Cache => "cache",
            Self::Attend => "attend",
            Self::Select => "select",
            Self::Arrange => "arrange",
        })
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The step that a plan describes. It ends with a greedy draw for each sequence.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepSize {
    /// Sequences. Attention DP divides them among its groups.
    pub batch: usize,
    /// New tokens in each sequence.
    pub tokens: usize,
    /// Positions in each sequence, the new ones included.
    pub context: usize,
    /// For a diffusion model, the height, width and frames of its one sample. `context` is then the length of its prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canvas: Option<[usize; 3]>,
}

//! What one launch does, and how much work that is.

use std::fmt;

use serde::Serialize;

use super::Step;
use crate::cuda::Preview;
use crate::record::{Exchange, Op, Record, SlabId, Storage};

/// Calls that run as one kernel or one collective.
#[derive(Debug, Serialize)]
pub struct Launch {
    pub calls: Vec<Call>,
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
    },
    /// A fused region, and the `.model` line that it comes from.
    Region {
        name: &'static str,
        origin: &'static str,
    },
    Rotate,
    Cache,
    Attend,
    /// Keeps the rows that reach the head.
    Select,
    /// Pads or joins what a collective carries.
    Arrange,
    /// `bytes` is the size of the whole sum, of all that is gathered, or of the message.
    Exchange {
        collective: Collective,
        bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Send,
    Receive,
}

impl Launch {
    pub(super) fn new(ops: &[Op], record: &Record, step: Step) -> Self {
        let mut buffers =
            Vec::from_iter(ops.iter().flat_map(|op| [op.reads(), op.writes()].concat()));
        buffers.sort_unstable();
        buffers.dedup();
        let buffer_bytes = |id: usize| record.buffers[id].len * record.buffers[id].dtype.size();
        let mut launch = Self {
            calls: Vec::new(),
            memory_bytes: buffers.into_iter().map(buffer_bytes).sum::<usize>() as f64,
            flops: 0.0,
        };
        ops.iter().for_each(|op| launch.add(op, record, step));
        launch
    }

    /// Each collective, with its bytes.
    pub fn exchanges(&self) -> impl Iterator<Item = (Collective, usize)> {
        self.calls.iter().filter_map(|call| match *call {
            Call::Exchange { collective, bytes } => Some((collective, bytes)),
            _ => None,
        })
    }

    fn add(&mut self, op: &Op, record: &Record, step: Step) {
        for slab in whole_slabs(op) {
            self.memory_bytes += record.slabs[slab].bytes() as f64;
        }
        let call = match op {
            Op::Embed { .. } => Call::Embed,
            Op::Product(product) => {
                let depth = product.x.width / product.batches;
                self.flops += 2.0 * depth as f64 * product.out.elements() as f64;
                let layers = record.slabs[product.weight]
                    .weights()
                    .map(|weight| layer_name(&weight.name));
                Call::Product {
                    layers: layers.collect(),
                }
            }
            Op::Fused(region) => Call::Region {
                name: region.kernel.name,
                origin: region.kernel.origin,
            },
            Op::Custom(custom) => Call::Region {
                name: custom.kernel.name,
                origin: "extern",
            },
            Op::Rotate(_) => Call::Rotate,
            Op::Store(store) => {
                self.calls
                    .extend(store.rotation.iter().map(|_| Call::Rotate));
                Call::Cache
            }
            Op::Attend(attend) => {
                let [batch, tokens, context] =
                    [step.batch, step.tokens, step.context].map(|count| count as f64);
                let window = attend.window.map_or(context, |window| window as f64);
                let position_bytes =
                    Preview::position_bytes(record.caches[attend.cache], record.dtype(attend.q));
                let read = context.min(window + tokens - 1.0);
                self.memory_bytes += batch * read * position_bytes as f64;
                let mean_seen = window.min(context - (tokens - 1.0) / 2.0);
                self.flops += 4.0 * batch * tokens * mean_seen * attend.q.width as f64;
                Call::Attend
            }
            Op::Select { .. } => Call::Select,
            Op::Arrange(_) => Call::Arrange,
            Op::Exchange(exchange) => {
                let (collective, whole) = match *exchange {
                    Exchange::AllReduce { x, .. } => (Collective::AllReduce, x),
                    Exchange::AllGather { out, .. } => (Collective::AllGather, out),
                    Exchange::ReduceScatter { x, .. } => (Collective::ReduceScatter, x),
                    Exchange::Send(x) => (Collective::Send, x),
                    Exchange::Receive(out) => (Collective::Receive, out),
                };
                let bytes = whole.elements() * record.dtype(whole).size();
                Call::Exchange { collective, bytes }
            }
        };
        self.calls.push(call);
    }
}

/// The slabs that an operation reads all of. An embedding reads only a few rows of its table.
pub(super) fn whole_slabs(op: &Op) -> Vec<SlabId> {
    match op {
        Op::Product(product) => [product.weight].into_iter().chain(product.bias).collect(),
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

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

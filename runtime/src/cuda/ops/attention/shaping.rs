//! Compiles an attention's mask, sinks and score function into its kernel; see `softmax.cuh`.

use std::fmt::Write;

use crate::cuda::compile::Source;
use crate::cuda::lower::Lowering;
use crate::cuda::ops::region::{REGION, terms};
use crate::cuda::sys::{Address, Argument};
use crate::graph::Score;
use crate::graph::ops::{Attend, Operand, Storage};

/// Where the operands of the sinks and of the score function lie.
pub(super) struct Shaping(Vec<Address>);

impl From<Shaping> for Argument {
    /// C++ has no empty arrays.
    fn from(Shaping(addresses): Shaping) -> Self {
        Self::Struct([addresses, vec![0]].concat())
    }
}

/// The text of the struct `Head`, as it grows.
struct Writer<'a> {
    cx: &'a Lowering<'a>,
    attend: &'a Attend,
    fields: String,
    loads: String,
    body: String,
    names: usize,
}

impl Lowering<'_> {
    pub(super) fn shaping(&self, attend: &Attend) -> Shaping {
        Shaping(
            attend
                .shaping
                .operands()
                .map(|it| self.operand(it).0)
                .collect(),
        )
    }

    /// What `softmax.cuh` is given.
    pub(super) fn with_softmax(&self, mut source: Source, attend: &Attend) -> Source {
        let Attend {
            mask,
            softmax,
            shaping,
            ..
        } = attend;
        let mut writer = Writer {
            cx: self,
            attend,
            fields: String::new(),
            loads: String::new(),
            body: String::new(),
            names: 0,
        };
        let sink = shaping
            .sink
            .as_ref()
            .map_or("0.0f".into(), |sink| writer.stored(sink));
        let result = shaping
            .score
            .as_ref()
            .map_or("score".into(), |score| writer.term(score));
        if shaping.score.is_some() {
            source = source.after(REGION);
        }
        let (
            Writer {
                fields,
                loads,
                body,
                ..
            },
            operands,
        ) = (writer, shaping.operands().count());
        let bounded = |count: Option<usize>| count.map(|count| count.min(i32::MAX as usize));
        source
            .int("WINDOW", bounded(mask.window()).unwrap_or(0))
            .int("WINDOW_CHUNK", bounded(shaping.chunk).unwrap_or(1))
            .float("SCALE", softmax.scale)
            .float("SOFT_CAP", softmax.soft_cap.unwrap_or(0.0))
            .flag("HAS_SINK", shaping.sink.is_some())
            .flag("IS_SCORED", shaping.score.is_some())
            .flag("IS_LINEAR_BIAS", shaping.is_linear_bias)
            .flag(
                "HEAD_IS_READY",
                shaping.operands().all(|it| it.buffer().is_none()),
            )
            .line(format_args!(
                "struct Shaping {{ const void* operands[{operands} + 1]; }};
struct Head {{{fields}
    DEVICE Head(const Shaping& shaping, int head) {{{loads} }}
    DEVICE float sink() const {{ return {sink}; }}
    DEVICE float shaped(float score, float query, float key) const {{{body} return {result}; }}
}};"
            ))
    }
}

impl Writer<'_> {
    fn name(&mut self) -> String {
        self.names += 1;
        format!("term_{}", self.names)
    }

    /// The type of an operand, and where the head's part of it starts.
    fn place(&self, operand: &Operand) -> (String, String) {
        let (shaping, dtype) = (&self.attend.shaping, self.cx.operand(operand).1);
        let index = shaping
            .operands()
            .position(|it| it == operand)
            .expect("it is one of the attention's");
        let terms = terms("head", &shaping.heads, &operand.outer_strides);
        (
            dtype.to_string(),
            format!("static_cast<const {dtype}*>(shaping.operands[{index}]){terms}"),
        )
    }

    fn stored(&mut self, operand: &Operand) -> String {
        if operand.storage == Storage::Zeros {
            return "0.0f".into();
        }
        let (name, (_, place)) = (self.name(), self.place(operand));
        let _ = write!(self.fields, " float {name};");
        let _ = write!(self.loads, " {name} = widen(*({place}));");
        name
    }

    /// An expression for the term's value.
    fn term(&mut self, term: &Score) -> String {
        match term {
            Score::Argument(index) => ["score", "query", "key"][*index].into(),
            Score::Stored(operand) => self.stored(operand),
            Score::Lookup { table, .. } if table.storage == Storage::Zeros => "0.0f".into(),
            Score::Lookup { table, len, index } => {
                let (name, (dtype, place)) = (self.name(), self.place(table));
                let _ = write!(self.fields, " const {dtype}* {name};");
                let _ = write!(self.loads, " {name} = {place};");
                format!(
                    "entry_of<{len}, {}>({name}, {})",
                    table.inner_strides[0],
                    self.term(index)
                )
            }
            Score::Maths {
                kernel,
                output,
                inputs,
                scalars,
            } => {
                let values = Vec::from_iter(inputs.iter().map(|input| self.term(input))).join(", ");
                let bits = Vec::from_iter(
                    scalars
                        .iter()
                        .map(|it| format!("__uint_as_float({:#x})", it.to_bits())),
                )
                .join(", ");
                let (name, counts) = (
                    self.name(),
                    format!(
                        "{}, {}, {}",
                        inputs.len(),
                        scalars.len(),
                        kernel.outputs.len()
                    ),
                );
                let _ = write!(
                    self.body,
                    "\n        Pointwise<{counts}> {name}{{{{{values}}}, {{{bits}}}}};\n        {{ auto& row = {name}; {} }}",
                    kernel.cuda
                );
                format!("{name}.outputs[{output}]")
            }
        }
    }
}

//! RoPE, by a token's position in its sequence or by its coordinates.

use super::kv_cache::heads;
use super::{Effect, Op, Operation};
use crate::core::{Error, Result};
use crate::graph::model::Axis;
use crate::graph::{
    BufferId, Call, Cost, Kernel, Matrix, Output, Record, Recorder, Rope, StepSize, Tensor,
};

/// Rotates the pairs at the start of each head, and leaves the rest of it as it is.
#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    pub x: Matrix,
    pub head_width: usize,
    /// Pairs are neighbours (GPT-J), instead of half the rotary width apart (NeoX).
    pub interleaved: bool,
    pub angles: Angles,
    pub out: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) enum Angles {
    /// The token's position times each pair's frequency.
    Positions(Frequencies),
    /// Each token's cosines and sines: dense, in f32, and with an element for each pair.
    Tables([Matrix; 2]),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frequencies {
    pub of_pair: Vec<f32>,
    /// Multiplies cosine and sine.
    pub magnitude: f32,
}

impl Rotary {
    pub fn pairs(&self) -> usize {
        match &self.angles {
            Angles::Positions(frequencies) => frequencies.of_pair.len(),
            Angles::Tables([cos, _]) => cos.width,
        }
    }
}

impl Operation for Rotary {
    fn reads(&self) -> Vec<BufferId> {
        match self.angles {
            Angles::Positions(_) => vec![self.x.buffer],
            Angles::Tables([cos, sin]) => vec![self.x.buffer, cos.buffer, sin.buffer],
        }
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("rotate")]
    }
}

/// Cosines and sines, and what they were made from.
pub(crate) struct RopeTables {
    positions: Matrix,
    rates: Vec<f32>,
    tables: [Matrix; 2],
}

/// From a token's coordinates, and the rate at which each rotates a pair.
static COS_AND_SIN: Kernel = Kernel {
    name: "cos_and_sin",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::PerRow, Output::PerRow],
    cuda: "
        float angle = 0.0f;
        row.each([&](auto at) { angle += at.in(0) * at.in(1); });
        angle = row.sum(angle);
        row.put(0, cosf(angle));
        row.put(1, sinf(angle));
    ",
    cpu: |row| {
        let ([positions, rates], [], [cos, sin]) = row.unpack();
        let angle: f32 = positions
            .iter()
            .zip(rates)
            .map(|(at, rate)| at * rate)
            .sum();
        (sin[0], cos[0]) = angle.sin_cos();
    },
};

impl Recorder {
    /// RoPE: rotates the last axis by each token's position.
    pub fn rotate(&self, x: Tensor, rope: &Rope, interleaved: bool) -> Result<Tensor> {
        let (rotated, rotation) = self.rotation(x, rope, interleaved)?;
        self.push(Op::Rotary(rotation));
        Ok(rotated)
    }

    pub(super) fn rotation(
        &self,
        x: Tensor,
        rope: &Rope,
        interleaved: bool,
    ) -> Result<(Tensor, Rotary)> {
        if let Some(limit) = rope.limit() {
            let context = &mut self.record.borrow_mut().context;
            *context = Some(context.map_or(limit, |other| other.min(limit)));
        }
        let axes = self.view(x).axes;
        let head_width = heads(&axes)?.head_width;
        let angles = Angles::Positions(Frequencies {
            of_pair: rope.frequencies(rope.rotary_width(head_width)?),
            magnitude: rope.magnitude(),
        });
        let x = self.narrow_matrix(x)?;
        let (rotated, out) = self.allocate(&axes, self.dtype);
        Ok((
            rotated,
            Rotary {
                x,
                head_width,
                interleaved,
                angles,
                out,
            },
        ))
    }

    /// Each coordinate of a token rotates the next so many of `widths` elements of each head.
    #[doc(hidden)]
    pub fn rotate_at(
        &self,
        x: Tensor,
        positions: Tensor,
        widths: &[i64],
        theta: f64,
        interleaved: bool,
    ) -> Result<Tensor> {
        let (axes, position_axes) = (self.view(x).axes, self.view(positions).axes);
        let [head_width, coordinates] =
            [&axes, &position_axes].map(|axes| axes[axes.len() - 1].len);
        let rotary_width = widths
            .iter()
            .fold(0, |sum: i64, &width| sum.saturating_add(width));
        if widths.len() != coordinates
            || widths.iter().any(|width| *width < 0 || width % 2 != 0)
            || !(2..=head_width as i64).contains(&rotary_width)
            || theta <= 0.0
        {
            return Err(Error::Model(format!(
                "rotary positions need a positive theta, and for each of {coordinates} coordinates \
                 an even width, together at most {head_width}; not {theta} and {widths:?}"
            )));
        }
        let angles = Angles::Tables(self.rope_tables(positions, rates(widths, theta))?);
        let x = self.narrow_matrix(x)?;
        let (rotated, out) = self.allocate(&axes, self.dtype);
        self.push(Op::Rotary(Rotary {
            x,
            head_width,
            interleaved,
            angles,
            out,
        }));
        Ok(rotated)
    }

    fn rope_tables(&self, positions: Tensor, rates: Vec<f32>) -> Result<[Matrix; 2]> {
        let (rows, axes) = (self.matrix(positions)?, self.view(positions).axes);
        let is_same = |known: &&RopeTables| known.positions == rows && known.rates == rates;
        if let Some(known) = self.rope_tables.borrow().iter().find(is_same) {
            return Ok(known.tables);
        }
        let coordinates = axes[axes.len() - 1];
        let pairs = Axis::unsplit("rotary pairs", rates.len() / coordinates.len);
        let inputs = [
            positions,
            self.constant(rates.clone(), &[pairs, coordinates]),
        ];
        let [cos, sin] = self.fused(&COS_AND_SIN, &[coordinates], &inputs, &[])?;
        let tables = [self.matrix(cos)?, self.matrix(sin)?];
        self.rope_tables.borrow_mut().push(RopeTables {
            positions: rows,
            rates,
            tables,
        });
        Ok(tables)
    }
}

/// For each pair, how far a unit of each coordinate rotates it.
fn rates(widths: &[i64], theta: f64) -> Vec<f32> {
    let mut rates = Vec::new();
    for (own, &width) in widths.iter().enumerate() {
        for pair in 0..width / 2 {
            let rate = theta.powf(-2.0 * pair as f64 / width as f64) as f32;
            rates.extend((0..widths.len()).map(|n| if n == own { rate } else { 0.0 }));
        }
    }
    rates
}

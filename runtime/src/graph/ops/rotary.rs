//! RoPE, by a token's position in its sequence or by its coordinates.

use super::kv_cache::heads;
use super::positions::TokenFact;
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

/// From a token's position and a pair's frequency. The scalar multiplies both.
static AT_POSITIONS: Kernel = Kernel {
    outputs: &[Output::WideElement, Output::WideElement],
    cuda: "
        row.each([&](auto at) {
            const float angle = at.in(0) * at.in(1);
            at.out(0, cosf(angle) * row.scalar(0));
            at.out(1, sinf(angle) * row.scalar(0));
        });
    ",
    cpu: |row| {
        let ([positions, frequencies], [magnitude], [cos, sin]) = row.unpack();
        for (n, (position, frequency)) in positions.iter().zip(frequencies).enumerate() {
            let angle = position * frequency;
            (cos[n], sin[n]) = (angle.cos() * magnitude, angle.sin() * magnitude);
        }
    },
    ..COS_AND_SIN
};

static SHORT_OR_LONG: Kernel = Kernel {
    name: "short_or_long",
    outputs: &[Output::WideElement],
    cuda: "row.each([&](auto at) { at.out(0, at.in(0) > 0.0f ? at.in(2) : at.in(1)); });",
    cpu: |row| {
        let ([is_long, short, long], [], [chosen]) = row.unpack();
        chosen.copy_from_slice(if is_long[0] > 0.0 { long } else { short });
    },
    ..COS_AND_SIN
};

impl Recorder {
    /// RoPE: rotates the last axis by each token's position.
    pub fn rotate(&self, x: Tensor, rope: &Rope, interleaved: bool) -> Result<Tensor> {
        let (rotated, rotation) = self.rotation(x, rope, interleaved)?;
        self.push(Op::Rotary(rotation));
        Ok(rotated)
    }

    /// The same with a frequency for each pair, which may differ from token to token.
    #[doc(hidden)]
    pub fn rotate_by(
        &self,
        x: Tensor,
        frequencies: Tensor,
        interleaved: bool,
        magnitude: f64,
    ) -> Result<Tensor> {
        let [head, pairs] = [x, frequencies].map(|it| {
            *self
                .view(it)
                .axes
                .last()
                .expect("the compiler has checked the axes")
        });
        if 2 * pairs.len > head.len {
            return Err(Error::Model(format!(
                "{} frequencies are too many for a head of {}",
                pairs.len, head.len
            )));
        }
        let magnitude = magnitude as f32;
        let angles = match self.known_values(&self.view(frequencies), &[pairs]) {
            Some(of_pair) => Angles::Positions(Frequencies { of_pair, magnitude }),
            None => Angles::Tables(self.position_tables(frequencies, magnitude)?),
        };
        let (rotated, rotation) = self.rotary(x, angles, interleaved)?;
        self.push(Op::Rotary(rotation));
        Ok(rotated)
    }

    fn position_tables(&self, frequencies: Tensor, magnitude: f32) -> Result<[Matrix; 2]> {
        let [cos, sin] = self.fused(
            &AT_POSITIONS,
            &[],
            &[self.token_position()?, frequencies],
            &[magnitude],
        )?;
        Ok([self.matrix(cos)?, self.matrix(sin)?])
    }

    /// Each token takes the first or the second frequencies, by the length of its sequence.
    fn long_rope_tables(&self, frequencies: [Vec<f32>; 2], magnitude: f32) -> Result<[Matrix; 2]> {
        let is_long = self.of_tokens(TokenFact::IsLong);
        let pairs = [Axis::unsplit("rotary pairs", frequencies[0].len())];
        let rates = [&frequencies.concat()[..], &[magnitude]].concat();
        self.tables_once(self.matrix(is_long)?, rates, || {
            let [short, long] = frequencies.map(|values| self.known(values, &pairs));
            let [chosen] = self.fused(&SHORT_OR_LONG, &[], &[is_long, short, long], &[])?;
            self.position_tables(chosen, magnitude)
        })
    }

    fn rotary(&self, x: Tensor, angles: Angles, interleaved: bool) -> Result<(Tensor, Rotary)> {
        let axes = self.view(x).axes;
        let (x, head_width) = (self.narrow_matrix(x)?, heads(&axes)?.head_width);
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
        let width = rope.rotary_width(heads(&self.view(x).axes)?.head_width)?;
        let (of_pair, magnitude) = (rope.frequencies(width), rope.magnitude());
        let angles = match rope.past_short_context() {
            None => Angles::Positions(Frequencies { of_pair, magnitude }),
            Some((context, longer)) => {
                if *self
                    .record
                    .borrow_mut()
                    .short_context
                    .get_or_insert(context)
                    != context
                {
                    return Err(Error::Model(
                        "all layers with LongRoPE need the same original context".into(),
                    ));
                }
                Angles::Tables(
                    self.long_rope_tables([of_pair, longer.frequencies(width)], magnitude)?,
                )
            }
        };
        self.rotary(x, angles, interleaved)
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
        let (rotated, rotation) = self.rotary(x, angles, interleaved)?;
        self.push(Op::Rotary(rotation));
        Ok(rotated)
    }

    fn rope_tables(&self, positions: Tensor, rates: Vec<f32>) -> Result<[Matrix; 2]> {
        self.tables_once(self.matrix(positions)?, rates.clone(), || {
            let coordinates = *self.view(positions).axes.last().expect("a row has an axis");
            let pairs = Axis::unsplit("rotary pairs", rates.len() / coordinates.len);
            let inputs = [positions, self.constant(rates, &[pairs, coordinates])];
            let [cos, sin] = self.fused(&COS_AND_SIN, &[coordinates], &inputs, &[])?;
            Ok([self.matrix(cos)?, self.matrix(sin)?])
        })
    }

    fn tables_once(
        &self,
        positions: Matrix,
        rates: Vec<f32>,
        make: impl FnOnce() -> Result<[Matrix; 2]>,
    ) -> Result<[Matrix; 2]> {
        let is_same = |known: &&RopeTables| known.positions == positions && known.rates == rates;
        if let Some(known) = self.rope_tables.borrow().iter().find(is_same) {
            return Ok(known.tables);
        }
        let tables = make()?;
        self.rope_tables.borrow_mut().push(RopeTables {
            positions,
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

//! The output of every layer, put together from the ranks, for comparing it with another run's.

use crate::exec::Reply;
use crate::graph::TapPlace;

/// The rows that a layer gave, as if one rank had run it.
pub struct LayerOutput {
    /// Its path in the checkpoint. Later calls of the same layer have `#2` and so on after it.
    pub name: String,
    pub width: usize,
    pub values: Vec<f32>,
}

/// `rows` says where a group's rows of a tap lie, and among how many.
pub(crate) fn layer_outputs(
    replies: &[Reply],
    stages: usize,
    rows: impl Fn(&TapPlace, usize) -> (Vec<usize>, usize),
) -> Vec<LayerOutput> {
    let mut calls = Calls::default();
    for stage in replies.chunks(replies.len() / stages) {
        for (index, (tap, _)) in stage[0].taps.iter().enumerate() {
            calls.add(tap, over_ranks(stage, index, |group| rows(tap, group)));
        }
    }
    calls.outputs
}

fn over_ranks(
    stage: &[Reply],
    tap: usize,
    rows: impl Fn(usize) -> (Vec<usize>, usize),
) -> Vec<f32> {
    let width = stage[0].taps[tap].0.width;
    let mut values = vec![0.0; rows(0).1 * width];
    for reply in stage {
        let ((own, found), rows) = (&reply.taps[tap], rows(reply.group).0.into_iter());
        let places = rows.flat_map(|row| own.columns.iter().map(move |at| row * width + at));
        for (place, &value) in places.zip(&found.0) {
            values[place] = if own.partial {
                values[place] + value
            } else {
                value
            };
        }
    }
    values
}

/// Adds up the parts of each call of a layer. A part that comes again starts another call.
#[derive(Default)]
struct Calls<'a> {
    outputs: Vec<LayerOutput>,
    /// For each output, its layer and the parts that it has.
    parts: Vec<(&'a str, Vec<usize>)>,
}

impl<'a> Calls<'a> {
    fn add(&mut self, tap: &'a TapPlace, values: Vec<f32>) {
        let mut earlier = (0..self.parts.len()).filter(|&call| self.parts[call].0 == tap.name);
        let calls = earlier.clone().count();
        let is_open = |&call: &usize| {
            !self.parts[call].1.contains(&tap.part)
                && self.outputs[call].values.len() == values.len()
        };
        if let Some(call) = earlier.next_back().filter(is_open) {
            self.parts[call].1.push(tap.part);
            self.outputs[call]
                .values
                .iter_mut()
                .zip(values)
                .for_each(|(sum, term)| *sum += term);
        } else {
            let name = if calls == 0 {
                tap.name.clone()
            } else {
                format!("{}#{}", tap.name, calls + 1)
            };
            self.parts.push((&tap.name, vec![tap.part]));
            self.outputs.push(LayerOutput {
                name,
                width: tap.width,
                values,
            });
        }
    }
}

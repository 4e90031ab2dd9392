//! What an entry of a dense model takes and gives under one config.

use std::collections::BTreeMap;

use super::{Array, Inputs};
use crate::core::{Error, Result};
use crate::exec::{Floats, Sample, Step};
use crate::graph::model::Tokens;
use crate::graph::ops::{Pooled, Port};
use crate::graph::{Bucket, Entry, Program};

/// In a sequence of an encoder that states no limit of its own.
const MOST_TOKENS: usize = 1 << 15;

pub(crate) type Named<'a> = BTreeMap<&'a str, &'a Array>;

pub(crate) fn named(inputs: &Inputs) -> Named<'_> {
    inputs
        .iter()
        .map(|(name, input)| (name.as_str(), input))
        .collect()
}

#[derive(Clone)]
pub(crate) struct Signature {
    pub entry: Entry,
    pub inputs: Vec<Port>,
    /// Inputs that only another config would read.
    pub unused: Vec<&'static str>,
    /// The last is the one that the entry declares.
    pub results: Vec<Port>,
    /// In a sequence of an encoder.
    pub most_tokens: usize,
    pub pooled: Option<Pooled>,
}

impl Signature {
    /// `whole` is the model on one rank.
    pub fn of(whole: &Program, entry: &str, pooled: Option<Pooled>) -> Result<Self> {
        let entry = whole.entry(entry)?;
        let record = whole.record(Bucket {
            entry,
            pooled,
            ..Bucket::default()
        })?;
        let readers = record.readers();
        let (inputs, unused): (_, Vec<_>) = record
            .inputs
            .into_iter()
            .partition(|port| readers[port.rows.buffer] > 0);
        Ok(Self {
            entry,
            inputs,
            unused: unused.iter().map(|port| port.name).collect(),
            results: record.outputs,
            most_tokens: record.context.unwrap_or(MOST_TOKENS).min(MOST_TOKENS),
            pooled,
        })
    }

    pub fn result(&self) -> &Port {
        self.results
            .last()
            .expect("the compiler gives every entry a result")
    }

    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }

    /// Checks that these are just the inputs needed, but for some that may come `later`. It learns the
    /// lengths of token axes, and returns the number of samples.
    pub(crate) fn measure(
        &self,
        given: &Named,
        later: &[&str],
        tokens: &mut Tokens,
    ) -> Result<usize> {
        let names = self
            .inputs
            .iter()
            .filter(|port| port.default.is_none())
            .map(|port| port.name);
        let names = Vec::from_iter(names.filter(|name| !later.contains(name)));
        let stray = given.keys().find(|name| self.input(name).is_none());
        let problem = match (stray, names.iter().find(|&name| !given.contains_key(name))) {
            (Some(name), _) if self.unused.contains(name) => {
                Some(format!("this config has no use for `{name}`"))
            }
            (Some(name), _) => Some(format!("the model has no input `{name}`")),
            (_, missing) => missing.map(|name| format!("the input `{name}` is missing")),
        };
        if let Some(problem) = problem {
            return Err(Error::Request(format!(
                "{problem}; the model needs `{}`",
                names.join("`, `")
            )));
        }
        let mut largest = (1, "");
        for (port, input) in self.present(given) {
            match (port.measure(input, tokens)?, largest) {
                (1, _) => {}
                (batch, (1, _)) => largest = (batch, port.name),
                (batch, (other, _)) if batch == other => {}
                (batch, (other, name)) => {
                    return Err(Error::Request(format!(
                        "`{}` has {batch} samples, but `{name}` has {other}",
                        port.name
                    )));
                }
            }
        }
        Ok(largest.0)
    }

    /// The step for one sample of inputs that have been measured. An input of one sample serves all.
    pub(crate) fn step(&self, given: &Named, sample: usize, tokens: &Tokens) -> Result<Step> {
        let mut inputs = BTreeMap::new();
        for port in &self.inputs {
            let values = given
                .get(port.name)
                .map(|input| one_sample(port, input, sample));
            if let Some(values) = port.prepare(values, tokens)? {
                inputs.insert(port.name.to_owned(), Floats(values).into());
            }
        }
        Ok(self.step_of(Sample {
            lengths: tokens.lengths,
            inputs,
            ..Sample::default()
        }))
    }

    pub(super) fn step_of(&self, sample: Sample) -> Step {
        Step {
            entry: self.entry,
            sample: Some(Sample {
                pooled: self.pooled,
                ..sample
            }),
            ..Step::default()
        }
    }

    fn present<'a>(&'a self, given: &'a Named) -> impl Iterator<Item = (&'a Port, &'a Array)> {
        (self.inputs.iter()).filter_map(|port| Some((port, *given.get(port.name)?)))
    }
}

pub(crate) fn one_sample<'a>(port: &Port, input: &'a Array, sample: usize) -> &'a [f32] {
    let batch = if input.shape.len() > port.dimensions().len() {
        input.shape[0]
    } else {
        1
    };
    let len = input.values.len() / batch;
    &input.values[sample % batch * len..][..len]
}

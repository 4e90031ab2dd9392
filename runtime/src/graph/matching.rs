//! Compares the tensors that a model reads with those that a checkpoint has.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write;

use crate::checkpoint::{Checkpoint, QuantizedTensor, StoredTensor};
use crate::core::{Error, Result};
use crate::graph::model::{Axis, Weight};

/// How many kinds of tensor a list shows.
const MOST_LINES: usize = 8;

/// The name under which the checkpoint has a weight, and that tensor.
pub(crate) fn find<'w, 'c>(
    checkpoint: &'c Checkpoint,
    weight: &'w Weight,
) -> Option<(&'w str, StoredTensor<'c>)> {
    let mut names = weight.stored_names.iter();
    names.find_map(|name| Some((name.as_str(), checkpoint.tensor(name)?)))
}

/// The tensor of a weight, if the checkpoint has it quantised.
pub(crate) fn quantized<'c>(
    checkpoint: &'c Checkpoint,
    weight: &Weight,
) -> Result<Option<QuantizedTensor<'c>>> {
    let read = |(name, tensor)| checkpoint.quantized(name, tensor, weight.is_transposed());
    find(checkpoint, weight).map_or(Ok(None), read)
}

/// The weight of one expert, however the checkpoint stores it. Any other weight stays as it is.
pub(crate) fn for_expert(checkpoint: &Checkpoint, weight: &Weight, expert: usize) -> Weight {
    if weight.experts.is_none() {
        return weight.clone();
    }
    let apart = weight.of_expert(expert);
    let stacked = || Some(weight.in_stack(expert)).filter(|it| find(checkpoint, it).is_some());
    match find(checkpoint, &apart) {
        Some(_) => apart,
        None => stacked().unwrap_or(apart),
    }
}

/// A weight for each tensor that these read a slice of.
pub(crate) fn expand<'w>(
    checkpoint: &Checkpoint,
    weights: impl Iterator<Item = &'w Weight>,
) -> Vec<Weight> {
    let mut seen = HashSet::new();
    let distinct =
        weights.filter(|it| seen.insert((&it.stored_names, it.stored_shape(), it.experts)));
    let of_each_expert = |weight: &'w Weight| {
        let experts = weight.experts.map_or(0..1, Axis::run);
        experts.map(move |expert| for_expert(checkpoint, weight, expert))
    };
    distinct.flat_map(of_each_expert).collect()
}

/// Refuses a checkpoint that lacks a weight or has it in another shape. Otherwise it returns a
/// line for each kind of tensor that the model does not read.
pub(crate) fn check<'w>(
    checkpoint: &Checkpoint,
    weights: impl Iterator<Item = &'w Weight>,
) -> Result<Vec<String>> {
    let mut unexpected = BTreeSet::from_iter(checkpoint.tensor_names());
    let (mut missing, mut misshapen) = (BTreeMap::new(), BTreeMap::new());
    for weight in weights {
        let needed = weight.stored_shape();
        let Some((name, tensor)) = find(checkpoint, weight) else {
            missing.insert(weight.stored_names[0].as_str(), needed);
            continue;
        };
        unexpected.remove(name);
        let mut found = tensor.shape.to_vec();
        if let Some(quantized) = quantized(checkpoint, weight)? {
            for name in &quantized.companions {
                unexpected.remove(name.as_str());
            }
            found = quantized.shape;
        } else {
            tensor.readable_type(tensor.name)?;
        }
        if !weight.fits(&found) {
            misshapen.insert(name, (found, needed));
        }
    }
    let shape = |name| {
        checkpoint
            .tensor(name)
            .map_or(&[][..], |tensor| tensor.shape)
    };
    let unread = lines(unexpected.iter().copied(), |name| {
        format!("{:?}", shape(name))
    });
    if missing.is_empty() && misshapen.is_empty() {
        return Ok(unread);
    }

    let missing = lines(missing.keys().copied(), |name| {
        // What is meant is most likely a tensor that nothing else reads, of the right shape.
        let distance = |stored| {
            let is_like = unexpected.contains(stored) && shape(stored) == missing[name];
            (!is_like, strsim::levenshtein(stored, name), stored)
        };
        let nearest = checkpoint.tensor_names().map(distance).min();
        let hint = nearest.map(|(.., nearest)| format!("; the nearest name is `{nearest}`"));
        format!("{:?}{}", missing[name], hint.unwrap_or_default())
    });
    let misshapen = lines(misshapen.keys().copied(), |name| {
        let (found, needed) = &misshapen[name];
        let is_swapped = found.len() == 2 && found.iter().rev().eq(needed);
        let hint = if is_swapped {
            "; is it stored transposed?"
        } else {
            ""
        };
        format!("has shape {found:?}, but the model needs {needed:?}{hint}")
    });
    let mut cause = "the checkpoint does not match the model and its config".to_owned();
    for (heading, lines) in [
        ("missing", missing),
        ("misshapen", misshapen),
        ("unexpected", unread),
    ] {
        if !lines.is_empty() {
            let _ = write!(cause, "\n  {heading}:\n    {}", lines.join("\n    "));
        }
    }
    Err(Error::file(checkpoint.folder(), cause))
}

/// A line for the first of each set of names that differ only in their indices.
fn lines<'a>(
    names: impl Iterator<Item = &'a str>,
    describe: impl Fn(&'a str) -> String,
) -> Vec<String> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for name in names {
        let words = name
            .split('.')
            .map(|word| word.parse::<usize>().is_err().then_some(word));
        kinds.entry(Vec::from_iter(words)).or_default().push(name);
    }
    let line = |names: &Vec<&'a str>| match names[..] {
        [only] => format!("`{only}` {}", describe(only)),
        _ => format!(
            "`{}` {} ({} like it)",
            names[0],
            describe(names[0]),
            names.len()
        ),
    };
    let mut lines = Vec::from_iter(kinds.values().take(MOST_LINES).map(line));
    if kinds.len() > MOST_LINES {
        lines.push(format!("{} more kinds of tensor", kinds.len() - MOST_LINES));
    }
    lines
}

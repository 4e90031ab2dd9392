//! Settles which tensor each of a model's weights reads, as transformers does when it loads one.

use std::collections::BTreeSet;
use std::sync::Arc;

use rayon::prelude::*;

use super::adapters::Targets;
use crate::checkpoint::{Changes, Checkpoint, StoredTensor, TensorRef, Tensors};
use crate::core::{Error, Options, Result};
use crate::graph::model::Weight;
use crate::graph::{Record, WeightBuffer};

/// The checkpoint as the model that has this outline reads it, with the options' adapters.
pub(crate) fn bind(
    checkpoint: &Checkpoint,
    whole: &Record,
    options: &Options,
) -> Result<Checkpoint> {
    let Some(tensors) = checkpoint.tensors() else {
        return match options.adapters.first() {
            Some((path, _)) => Err(Error::file(path, "a config alone has no weights to adapt")),
            None => Ok(checkpoint.clone()),
        };
    };
    let weights = whole
        .weight_buffers
        .iter()
        .flat_map(WeightBuffer::weights)
        .chain(&whole.tied);
    let weights = Vec::from_iter(weights);
    let mut binding = Binding {
        tensors: tensors.clone(),
        ties: Vec::new(),
        untied: Vec::new(),
        changes: Changes::default(),
    };
    binding.drop_wrapper(&weights);
    whole.tied.iter().for_each(|head| binding.tie(head));
    checkpoint.release_pages();
    let adapters = checkpoint.open_adapters(&options.adapters, &options.role.adapted)?;
    if !adapters.is_empty() {
        let targets = Targets::new(&weights);
        adapters
            .iter()
            .try_for_each(|adapter| targets.apply(adapter, &mut binding))?;
    }
    let changes = Changes {
        untied: binding.untied.into(),
        ..binding.changes
    };
    Ok(checkpoint.changed(binding.tensors, changes))
}

pub(super) struct Binding<'w> {
    tensors: Arc<Tensors>,
    /// The weights that still read an embedding's table.
    ties: Vec<&'w Weight>,
    untied: Vec<String>,
    pub changes: Changes,
}

impl<'w> Binding<'w> {
    /// A training framework may have put the trunk's prefix before every name, the head's too.
    fn drop_wrapper(&mut self, weights: &[&Weight]) {
        let Some((trunk, _)) = weights
            .first()
            .and_then(|weight| weight.name.split_once('.'))
        else {
            return;
        };
        let roots = weights
            .iter()
            .filter_map(|weight| weight.name.split('.').next());
        for root in BTreeSet::from_iter(roots) {
            let wrapped = format!("{trunk}.{root}.");
            let spells = |weight: &&Weight| {
                weight
                    .stored_names
                    .iter()
                    .any(|name| name.starts_with(&wrapped))
            };
            let names = Vec::from_iter(self.tensors.names_under(&wrapped).map(String::from));
            if names.is_empty() || weights.iter().any(spells) {
                continue;
            }
            for name in names {
                let tensor = self.take(&name);
                self.put(&name[trunk.len() + 1..], tensor);
            }
        }
    }

    /// Afterwards a tie that stands has just its table.
    fn tie(&mut self, head: &'w Weight) {
        if self.untied.contains(&head.name) || self.ties.iter().any(|known| known.name == head.name)
        {
            return;
        }
        match (self.find(&head.untied_names), self.find(&head.stored_names)) {
            (Some((_, own)), Some((_, table))) if !are_equal(own.get(), table.get()) => {
                return self.untied.push(head.name.clone());
            }
            (Some((name, _)), Some(_)) => drop(self.take(name)),
            (Some((name, _)), None) => {
                let own = self.take(name);
                self.put(&head.stored_names[0], own);
            }
            (None, _) => {}
        }
        self.ties.push(head);
    }

    /// Gives the heads that share this weight, or are it, a tensor of their own with today's values.
    pub fn untie(&mut self, weight: &Weight) {
        let is_concerned =
            |head: &mut &Weight| head.name == weight.name || head.stored_names[0] == weight.name;
        for head in Vec::from_iter(self.ties.extract_if(.., is_concerned)) {
            if let Some((_, table)) = self.find(&head.stored_names) {
                self.put(&head.name, table);
            }
            self.untied.push(head.name.clone());
        }
    }

    /// What is tied to the weight changes with it.
    pub fn replace(&mut self, weight: &Weight, tensor: TensorRef) {
        let names = match self.untied.contains(&weight.name) {
            true => &weight.untied_names,
            false => &weight.stored_names,
        };
        if let Some((old, _)) = self.find(names) {
            self.take(old);
        }
        self.put(&names[0], tensor);
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.by_name.contains_key(name)
    }

    pub fn put(&mut self, name: &str, tensor: TensorRef) {
        Arc::make_mut(&mut self.tensors)
            .by_name
            .insert(name.to_owned(), tensor);
    }

    fn take(&mut self, name: &str) -> TensorRef {
        let tensors = Arc::make_mut(&mut self.tensors);
        tensors.by_name.remove(name).expect("it has been found")
    }

    fn find<'n>(&self, names: &'n [String]) -> Option<(&'n str, TensorRef)> {
        (names.iter())
            .find_map(|name| Some((name.as_str(), self.tensors.by_name.get(name)?.clone())))
    }
}

/// Equal values in another type count as different, which only costs memory.
fn are_equal(a: StoredTensor, b: StoredTensor) -> bool {
    const TASK_BYTES: usize = 1 << 22;
    let pairs = a
        .bytes
        .par_chunks(TASK_BYTES)
        .zip(b.bytes.par_chunks(TASK_BYTES));
    (a.dtype, a.shape) == (b.dtype, b.shape) && pairs.all(|(a, b)| a == b)
}

//! Finds the weights that an adapter's tensors are for, whatever the checkpoint calls or stacks them.

use std::collections::{BTreeMap, HashMap};

use super::binding::Binding;
use crate::checkpoint::TensorRef;
use crate::checkpoint::adapter::{Adapter, Factor, Lora, Update};
use crate::core::{Error, Result};
use crate::graph::model::{Axis, Weight};

/// PEFT wraps a list of experts once for each of its stacks, and each wrapper calls what is inside this.
const WRAPPED: &str = ".base_layer";

pub(super) struct Targets<'w> {
    /// Under each of their spellings, with the expert's index where there is one.
    weights: HashMap<String, (&'w Weight, usize)>,
    /// The layers' names, by their spelling without dots.
    flattened: HashMap<String, String>,
    /// For each list of experts: its stacks in order, each with the layers in it.
    stacks: HashMap<String, Vec<(String, Vec<&'w Weight>)>>,
}

impl<'w> Targets<'w> {
    pub fn new(all: &[&'w Weight]) -> Self {
        let (mut weights, mut stacks) =
            (HashMap::new(), HashMap::<_, Vec<(_, Vec<&Weight>)>>::new());
        for &weight in all {
            for expert in weight.experts.map_or(0..1, Axis::run) {
                let own = weight.of_expert(expert);
                let names = if own.untied_names.is_empty() {
                    own.stored_names
                } else {
                    own.untied_names
                };
                weights.extend(names.into_iter().map(|name| (name, (weight, expert))));
            }
            for stack in weight.stack_names() {
                let list = stack.rsplit_once('.').map_or("", |(list, _)| list);
                let known = stacks.entry(list.to_owned()).or_default();
                let at = known
                    .iter()
                    .position(|(name, _)| *name == stack)
                    .unwrap_or(known.len());
                known.extend((at == known.len()).then(|| (stack.clone(), Vec::new())));
                if !known[at].1.iter().any(|part| part.name == weight.name) {
                    known[at].1.push(weight);
                }
            }
        }
        let layers = weights
            .keys()
            .filter_map(|name| name.strip_suffix(".weight"));
        let flattened = layers.map(|layer| (layer.replace('.', "_"), layer.to_owned()));
        Self {
            flattened: flattened.collect(),
            weights,
            stacks,
        }
    }

    pub fn apply(&self, adapter: &Adapter, binding: &mut Binding) -> Result<()> {
        let mut strays = adapter.strays.clone();
        // A tensor that changes what it is tied to comes before those that end the tie.
        let (copied, shared): (Vec<_>, _) = adapter
            .whole
            .iter()
            .partition(|(name, _)| adapter.peft.copies(name));
        for (name, tensor) in [shared, copied].concat() {
            match self.weight(name) {
                Some(weight) => replace(adapter, name, tensor, &weight, binding)?,
                None if binding.has(name) => binding.put(name, tensor.clone()),
                None => strays.push(tensor.name().to_owned()),
            }
        }

        let (mut stacked, mut selects_any) = (BTreeMap::<_, Vec<_>>::new(), false);
        // The innermost wrapper, which has the longest name, comes first.
        for (name, lora) in adapter.layers.iter().rev() {
            let list = name.trim_end_matches(WRAPPED);
            match self.layers(adapter, name) {
                Some(layers) => selects_any |= self.adapt(adapter, name, lora, &layers, binding)?,
                None if self.stacks.contains_key(list) => {
                    stacked.entry(list).or_default().push(lora)
                }
                None if binding.has(&format!("{name}.weight")) => {
                    let cause =
                        format!("it changes `{name}.weight`, which the model does not read");
                    return Err(Error::file(&adapter.path, cause));
                }
                None => strays.extend([&lora.down, &lora.up].map(|it| it.name().to_owned())),
            }
        }
        selects_any |= !stacked.is_empty();
        for (list, loras) in stacked {
            self.adapt_stacks(adapter, list, &loras, binding)?;
        }
        if let Some(first) = strays.iter().min() {
            let count = strays.len();
            let cause = format!(
                "{count} of its tensors match nothing in the checkpoint, such as `{first}`"
            );
            return Err(Error::file(&adapter.path, cause));
        }
        if !selects_any && !adapter.layers.is_empty() {
            return Err(Error::file(
                &adapter.path,
                "its config's `target_modules` selects none of its layers",
            ));
        }
        binding.changes.digests.push(adapter.digest);
        if adapter.for_text_encoders > 0 {
            binding.changes.warnings.push(format!(
                "{}: {} of its tensors are skipped, since they are for text encoders that are not run, or that \
                 the pipeline does not adapt",
                adapter.path.display(),
                adapter.for_text_encoders
            ));
        }
        Ok(())
    }

    /// Of one expert, if it is in any.
    fn weight(&self, name: &str) -> Option<Weight> {
        self.weights
            .get(name)
            .map(|(weight, expert)| weight.of_expert(*expert))
    }

    /// The model's layers that divide the outputs of this one of an adapter's among them.
    fn layers(&self, adapter: &Adapter, name: &str) -> Option<Vec<String>> {
        let exists = |layer: &str| self.weights.contains_key(&format!("{layer}.weight"));
        if exists(name) {
            return Some(vec![name.to_owned()]);
        }
        match adapter.trainers.layers(name) {
            Some(layers) => layers.iter().all(|layer| exists(layer)).then_some(layers),
            None => Some(vec![
                self.flattened.get(&adapter.trainers.flatten(name))?.clone(),
            ]),
        }
    }

    /// Whether the adapter's config selects the layer.
    fn adapt(
        &self,
        adapter: &Adapter,
        name: &str,
        lora: &Lora,
        layers: &[String],
        binding: &mut Binding,
    ) -> Result<bool> {
        let refuse = |cause: String| Err(Error::file(&adapter.path, cause));
        let weights = layers
            .iter()
            .filter_map(|layer| self.weight(&format!("{layer}.weight")));
        let weights = Vec::from_iter(weights);
        let is_tied = adapter.peft.ensures_tying && !weights[0].untied_names.is_empty();
        // PEFT leaves unread what its config does not select.
        let Some(target) = adapter
            .peft
            .target(name)
            .or(is_tied.then(|| name.to_owned()))
        else {
            return Ok(false);
        };
        let sizes = weights
            .iter()
            .map(|weight| outputs_and_inputs(weight, lora.is_for_table));
        let Some(sizes) = sizes.collect::<Option<Vec<_>>>() else {
            return refuse(format!("`{}` is not a matrix", weights[0].name));
        };
        let (found, needed) = (
            lora.outputs_and_inputs(),
            [sizes.iter().map(|it| it[0]).sum(), sizes[0][1]],
        );
        if found != needed {
            let name = &weights[0].name;
            return refuse(format!(
                "its product for `{name}` is {found:?}, but the layer is {needed:?}"
            ));
        }

        let (scale, mut first) = (
            adapter.scale * adapter.peft.scale(&target, lora.rank, lora.alpha),
            0,
        );
        for ((layer, weight), [outputs, inputs]) in layers.iter().zip(&weights).zip(sizes) {
            let swaps_halves = adapter.trainers.swap_halves(name, layer);
            let up = Factor::rows(&lora.up, first, outputs, lora.rank);
            let down = Factor::rows(&lora.down, 0, lora.rank, inputs);
            let update = product(up, down, scale, weight.is_transposed() || lora.is_for_table);
            binding.untie(weight);
            add(
                binding,
                weight,
                Update {
                    swaps_halves,
                    ..update
                },
            );
            for (tensor, scale) in [(&lora.up_bias, scale), (&lora.bias_change, adapter.scale)] {
                let Some(tensor) = tensor else { continue };
                let bias = self.weight(&format!("{layer}.bias"));
                let Some(bias) = bias.filter(|_| tensor.get().shape == [needed[0]]) else {
                    return refuse(format!(
                        "`{layer}` has no bias that `{}` fits",
                        tensor.name()
                    ));
                };
                let left = Factor::rows(tensor, first, outputs, 1);
                add(
                    binding,
                    &bias,
                    Update {
                        left,
                        right: None,
                        scale,
                        swaps_halves,
                    },
                );
            }
            first += outputs;
        }
        Ok(true)
    }

    /// `down` has each expert's rows in turn, and in `up` the experts alternate from column to column.
    fn adapt_stacks(
        &self,
        adapter: &Adapter,
        list: &str,
        loras: &[&Lora],
        binding: &mut Binding,
    ) -> Result<()> {
        let mut stacks = self.stacks[list]
            .iter()
            .filter(|(stack, _)| adapter.peft.may_target_stack(stack));
        for lora in loras {
            let [outputs, inputs] = lora.outputs_and_inputs();
            let experts = |weight: &Weight| weight.experts.map_or(1, |experts| experts.whole);
            let fits = |(_, parts): &&(_, Vec<&Weight>)| {
                lora.rank.is_multiple_of(experts(parts[0]))
                    && outputs.is_multiple_of(parts.len())
                    && outputs_and_inputs(parts[0], false) == Some([outputs / parts.len(), inputs])
            };
            let Some((stack, parts)) = stacks.find(fits) else {
                let cause = format!(
                    "`{}` fits no stack of the experts in `{list}`",
                    lora.down.name()
                );
                return Err(Error::file(&adapter.path, cause));
            };
            let (experts, rows) = (experts(parts[0]), outputs / parts.len());
            let rank = lora.rank / experts;
            let scale = adapter.scale * adapter.peft.scale(stack, rank, lora.alpha);
            for (weight, expert) in parts
                .iter()
                .flat_map(|part| (0..experts).map(move |it| (part, it)))
            {
                let up = Factor {
                    tensor: lora.up.clone(),
                    first: weight.stack.map_or(0, |it| it.part) * rows * lora.rank + expert,
                    shape: [rows, rank],
                    strides: [lora.rank, experts],
                };
                let down = Factor::rows(&lora.down, expert * rank, rank, inputs);
                add(
                    binding,
                    &weight.of_expert(expert),
                    product(up, down, scale, weight.is_transposed()),
                );
            }
        }
        Ok(())
    }
}

fn replace(
    adapter: &Adapter,
    name: &str,
    tensor: &TensorRef,
    weight: &Weight,
    binding: &mut Binding,
) -> Result<()> {
    let (found, needed) = (tensor.get().shape, weight.stored_shape());
    tensor.get().readable_type(tensor.name())?;
    if !weight.fits(found) {
        let cause =
            format!("its `{name}` is {found:?}, but the model's config makes it {needed:?}");
        return Err(Error::file(&adapter.path, cause));
    }
    if adapter.peft.copies(name) {
        binding.untie(weight);
    }
    binding.replace(weight, tensor.clone());
    Ok(())
}

fn add(binding: &mut Binding, weight: &Weight, update: Update) {
    binding
        .changes
        .updates
        .entry(weight.name.clone())
        .or_default()
        .push(update);
}

/// For a weight that is stored `[outputs, inputs]`, or the other way round.
fn product(up: Factor, down: Factor, scale: f32, is_transposed: bool) -> Update {
    let (left, right) = match is_transposed {
        true => (down.transposed(), up.transposed()),
        false => (up, down),
    };
    Update {
        left,
        right: Some(right),
        scale,
        swaps_halves: false,
    }
}

fn outputs_and_inputs(weight: &Weight, is_table: bool) -> Option<[usize; 2]> {
    let [rows, columns] = weight.stored_shape().try_into().ok()?;
    Some(match weight.is_transposed() || is_table {
        true => [columns, rows],
        false => [rows, columns],
    })
}

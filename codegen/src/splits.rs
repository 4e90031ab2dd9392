//! The model's hints, written and inferred: which axes are split, and which layers say otherwise.

use std::collections::BTreeMap;
use std::ops::Index;

use shardwright_dsl::Model;
use shardwright_dsl::model::{AxisId, Contents, FieldId, LayerHint, Side, Split};

/// Names a split by its outermost axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SplitId(AxisId);

#[derive(Default)]
pub struct Splits {
    all: BTreeMap<SplitId, Split>,
    /// The split that each axis's own hint puts it in.
    of_axes: BTreeMap<AxisId, SplitId>,
    layers: BTreeMap<FieldId, LayerHint>,
    /// The axes that each layer of an `extern` block needs whole.
    whole: BTreeMap<FieldId, Vec<AxisId>>,
}

impl Splits {
    pub fn written(model: &Model) -> Self {
        let mut splits = Self::default();
        for split in &model.splits {
            splits.hint_axes(split.clone());
        }
        for block in model.reached_blocks() {
            for (index, field) in model[block].fields.iter().enumerate() {
                let id = FieldId(block, index);
                if let Some(hint) = field.hint.clone().filter(|_| field.used) {
                    splits.hint_layer(id, hint);
                }
                if let Contents::Extern(layer) = &field.contents {
                    splits.whole.insert(id, layer.needs_whole.clone());
                }
            }
        }
        splits
    }

    pub fn hint_axes(&mut self, split: Split) {
        let id = SplitId(split.axes[0]);
        for &axis in &split.axes {
            self.all.remove(&SplitId(axis));
            self.of_axes.insert(axis, id);
        }
        self.all.insert(id, split);
    }

    pub fn hint_layer(&mut self, field: FieldId, hint: LayerHint) {
        for &axis in hint
            .axes
            .iter()
            .filter(|axis| !self.of_axes.contains_key(axis))
        {
            self.all.entry(SplitId(axis)).or_insert(Split {
                axes: vec![axis],
                span: hint.span,
            });
        }
        self.layers.insert(field, hint);
    }

    /// In the order in which their axes are declared.
    pub fn iter(&self) -> impl Iterator<Item = (SplitId, &Split)> {
        self.all.iter().map(|(&id, split)| (id, split))
    }

    pub fn of_axis(&self, axis: AxisId) -> Option<SplitId> {
        self.of_axes.get(&axis).copied()
    }

    /// How a value with these axes is split where nothing else decides.
    pub fn of_axes(&self, axes: &[AxisId]) -> Option<SplitId> {
        axes.iter().find_map(|&axis| self.of_axis(axis))
    }

    pub fn has_hint(&self, field: FieldId) -> bool {
        self.layers.contains_key(&field)
    }

    /// How an axis on one side of a field's weight is split.
    pub fn in_field(&self, field: FieldId, side: Side, axis: AxisId) -> Option<SplitId> {
        let split = self.hinted_in_field(field, side, axis);
        let whole = self.whole.get(&field).map_or(&[][..], Vec::as_slice);
        split.filter(|_| self.among(split, whole).is_none())
    }

    fn hinted_in_field(&self, field: FieldId, side: Side, axis: AxisId) -> Option<SplitId> {
        let Some(hint) = self.layers.get(&field) else {
            return self.of_axis(axis);
        };
        let mut named = (hint.axes.iter()).map(|&axis| self.of_axis(axis).unwrap_or(SplitId(axis)));
        named.find(|&split| hint.side == side && self[split].axes.contains(&axis))
    }

    /// Whether only layers ask for it, so that its axis is whole everywhere else.
    pub fn is_for_layers(&self, split: SplitId) -> bool {
        self.of_axis(split.0).is_none()
    }

    /// The split, if it divides any of these axes.
    pub fn among(&self, split: Option<SplitId>, axes: &[AxisId]) -> Option<SplitId> {
        split.filter(|&split| axes.iter().any(|axis| self[split].axes.contains(axis)))
    }
}

impl Index<SplitId> for Splits {
    type Output = Split;

    fn index(&self, split: SplitId) -> &Split {
        &self.all[&split]
    }
}

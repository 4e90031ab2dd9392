//! Applies each primitive's rule to the model's splits, and refuses what cannot be split.

use shardwright_dsl::Diagnostic;
use shardwright_dsl::graph::ValueId;
use shardwright_dsl::model::AxisId;

use super::Shard;
use crate::ir::{Op, Sharding, Statement, Value};
use crate::primitives;

impl Shard<'_, '_> {
    /// The first of the axes that is split, and its split.
    fn first_split(&self, axes: &[AxisId]) -> Option<(AxisId, usize)> {
        axes.iter()
            .find_map(|&axis| Some((axis, self.program.model[axis].split?)))
    }

    fn refuse(&mut self, message: String, axes: &[AxisId]) {
        let model = self.program.model;
        let mut error = Diagnostic::new(self.scope.span, message);
        for &axis in axes {
            if let Some(split) = model[axis].split {
                error = error.related(
                    model.splits[split].span,
                    format!("`{}` is split here", model[axis].name),
                );
            }
        }
        self.errors.push(error);
    }

    /// The sharding of a value that is not a partial sum follows from its axes.
    pub(super) fn sharding(&mut self, value: ValueId) -> Sharding {
        let (model, axes) = (self.program.model, self.program[value].ty.axes.clone());
        let Some((axis, split)) = self.first_split(&axes) else {
            return Sharding::Replicated;
        };
        if let Some(&other) = axes
            .iter()
            .find(|&&other| model[other].split.is_some_and(|other| other != split))
        {
            let (shape, a, b) = (
                model.show_axes(&axes),
                &model[axis].name,
                &model[other].name,
            );
            self.refuse(
                format!("`{shape}` cannot be split along both `{a}` and `{b}`"),
                &[axis, other],
            );
        }
        Sharding::Split(split)
    }

    pub(super) fn gives_partial(&mut self, statement: &Statement) -> bool {
        let (model, rule) = (
            self.program.model,
            primitives::rule(self.program, statement),
        );
        let name = rule.name;
        if let Some((axis, _)) = self.first_split(&rule.needs_whole) {
            self.refuse(
                format!(
                    "{name} needs the whole of `{}` on each rank",
                    model[axis].name
                ),
                &[axis],
            );
        }
        let Some((summed, split)) = self.first_split(&rule.sums_over) else {
            return false;
        };
        if self.covers(name, &rule.sums_over, summed, split)
            && let Some((kept, _)) = self.first_split(&self.program[statement.outputs[0]].ty.axes)
        {
            let (from, to) = (&model[summed].name, &model[kept].name);
            self.refuse(
                format!("{name} cannot go from the split axis `{from}` to the split axis `{to}`"),
                &[summed, kept],
            );
        }
        true
    }

    /// Ranks may hold the same part of an outer axis, so a collective must span its whole split.
    fn covers(&mut self, name: &str, axes: &[AxisId], axis: AxisId, split: usize) -> bool {
        let model = self.program.model;
        let nested = &model.splits[split].axes;
        let covered = nested.iter().all(|axis| axes.contains(axis));
        if !covered {
            let (part, whole) = (&model[axis].name, model.show_axes(nested));
            self.refuse(format!("{name} over `{part}`, which is only part of the split `{whole}`, is not implemented yet"), &[axis]);
        }
        covered
    }

    /// Gives every rank the whole of the value.
    pub(super) fn gather(&mut self, value: ValueId) -> ValueId {
        let axes = self.program[value].ty.axes.clone();
        let Some((axis, split)) = self.first_split(&axes) else {
            return value;
        };
        self.covers("gathering", &axes, axis, split);
        let (name, ty) = ("logits".to_owned(), self.program[value].ty.clone());
        let whole = self.program.add_value(Value {
            name,
            ty,
            sharding: Some(Sharding::Replicated),
        });
        self.insert(Op::AllGather(axis), &[value], &[whole]);
        whole
    }
}

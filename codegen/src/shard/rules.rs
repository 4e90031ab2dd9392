//! Applies each primitive's rule: chooses the split that it runs in, and moves its inputs there.

use std::cmp::Reverse;

use shardwright_dsl::Diagnostic;
use shardwright_dsl::graph::{Element, Op as Written, ValueId};
use shardwright_dsl::model::{AxisId, FieldId, Side};
use shardwright_dsl::primitive::Rule;

use super::{Shard, State};
use crate::ir::{Op, Sharding, Statement};
use crate::rules;
use crate::splits::SplitId;

impl Shard<'_, '_> {
    /// `peers` are values that will be read together with its result.
    pub(super) fn primitive(&mut self, statement: &Statement, peers: &[ValueId]) {
        let rule = rules::rule(self.program, statement);
        let (reads, writes) = self.splits(statement, &rule, peers);
        let inputs = statement
            .inputs
            .iter()
            .map(|&input| self.moved(input, reads))
            .collect();

        let splits = &self.program.splits;
        let [sums, maximises] =
            [&rule.sums_over, &rule.maximises_over].map(|axes| splits.among(reads, axes).is_some());
        let kept = statement
            .outputs
            .iter()
            .map(|&old| splits.among(writes, &self.program[old].ty.axes));
        let kept = Vec::from_iter(statement.outputs.iter().copied().zip(kept));
        let outputs = Vec::from_iter(kept.iter().map(|&(old, kept)| match sums || maximises {
            true => self.fresh(old, Sharding::Partial),
            false => self.fresh(old, Sharding::of(kept)),
        }));
        self.scope.statements.push(Statement {
            inputs,
            outputs: outputs.clone(),
            ..statement.clone()
        });

        for ((old, kept), mut output) in kept.into_iter().zip(outputs) {
            // Only a matmul's sum over all ranks can wait. Scaling a statistic before it is reduced
            // would cost a kernel of its own.
            if maximises
                || sums && (kept.is_some() || rules::weight(self.program, statement).is_none())
            {
                let op = if sums { Op::AllReduce } else { Op::AllMax };
                output = self.derive(op, output, Sharding::of(kept));
            }
            self.scope.states.insert(old, State::One(output));
            let is_weight = matches!(statement.op, Op::Written(Written::Weight(_)));
            let is_cache = self.program[old].ty.element == Element::Cache;
            if kept.is_some_and(|split| self.program.splits.is_for_layers(split))
                && !is_weight
                && !is_cache
            {
                let whole = self.moved(old, None);
                self.scope.states.insert(old, State::One(whole));
            }
        }
    }

    /// The split of a primitive's inputs, and that of its result.
    fn splits(
        &mut self,
        statement: &Statement,
        rule: &Rule,
        peers: &[ValueId],
    ) -> (Option<SplitId>, Option<SplitId>) {
        let result = self.program[statement.outputs[0]].ty.axes.clone();
        let split = match rules::weight(self.program, statement) {
            Some(weight) if rule.weight_has_sides => {
                let from = self.weight_split(weight, Side::From, &rule.sums_over);
                let to = self.weight_split(weight, Side::To, &result);
                if let Some((from, to)) = from.zip(to) {
                    self.refuse(weight, "on both sides", [from, to]);
                }
                return (from.map(|(_, split)| split), to.map(|(_, split)| split));
            }
            Some(weight) => {
                let axes = [&result[..], &rule.sums_over].concat();
                self.weight_split(weight, Side::To, &axes)
                    .map(|(_, split)| split)
            }
            None => {
                let mut operands = [peers, &statement.inputs].concat();
                operands.sort_by_key(|&operand| Reverse(self.program[operand].ty.axes.len()));
                let mut offered = operands
                    .iter()
                    .filter_map(|operand| self.form(self.scope.states[operand]).split());
                offered.find(|&split| self.can_run_in(split, rule, &result))
            }
        };
        (split, split)
    }

    fn can_run_in(&self, split: SplitId, rule: &Rule, result: &[AxisId]) -> bool {
        let divides = |axes| self.program.splits.among(Some(split), axes).is_some();
        // Ranks can compare their maxima only if each has a candidate for every element.
        !(divides(&rule.needs_whole) || divides(&rule.maximises_over) && divides(result))
    }

    /// The first of these axes of a weight that is split, and its split.
    fn weight_split(
        &mut self,
        field: FieldId,
        side: Side,
        axes: &[AxisId],
    ) -> Option<(AxisId, SplitId)> {
        let splits = &self.program.splits;
        let mut split = axes
            .iter()
            .filter_map(|&axis| Some((axis, splits.in_field(field, side, axis)?)));
        let first = split.next()?;
        if let Some(second) = split.find(|other| other.1 != first.1) {
            self.refuse(field, "in two ways", [first, second]);
        }
        Some(first)
    }

    fn refuse(&mut self, field: FieldId, how: &str, hints: [(AxisId, SplitId); 2]) {
        let model = self.program.model;
        let (field, [a, b]) = (&model[field], hints.map(|(axis, _)| &model[axis].name));
        let message = format!(
            "`{}` cannot be split {how}, along `{a}` and along `{b}`",
            field.name
        );
        let mut error = Diagnostic::new(field.span, message);
        for (axis, split) in hints {
            let label = format!("`{}` is split here", model[axis].name);
            error = error.related(self.program.splits[split].span, label);
        }
        let help =
            "choose one with `@shard(tp, axis)` on this declaration, or neither with `@replicated`";
        self.errors.push(error.help(help));
    }

    /// The value, settled, with only its axes in `split` divided. It is gathered at most once.
    pub(super) fn moved(&mut self, value: ValueId, split: Option<SplitId>) -> ValueId {
        let settled = self.settled(value);
        let split = self
            .program
            .splits
            .among(split, &self.program[value].ty.axes);
        if self.program[settled].split() == split {
            return settled;
        }
        if let Some(&known) = self.scope.moved.get(&(settled, split)) {
            return known;
        }
        let moved = match split {
            None => self.derive(Op::AllGather, settled, Sharding::Replicated),
            Some(split) => {
                let whole = self.moved(value, None);
                self.derive(Op::Slice, whole, Sharding::Split(split))
            }
        };
        self.scope.moved.insert((settled, split), moved);
        moved
    }

    /// How a value is split between stages, and when a block is taken by itself.
    pub(super) fn hinted_split(&self, value: ValueId) -> Option<SplitId> {
        self.program.splits.of_axes(&self.program[value].ty.axes)
    }
}

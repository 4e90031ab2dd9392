//! `if` and `for`. Names that they assign become the outputs of their statement.

use super::item::{Item, Layer};
use super::joins::Nesting;
use super::{Checker, Outcome, Reported, every};
use crate::ast;
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind, Term};
use crate::graph::{Body, Element, Loop, Op, Sequence, Statement, Type, ValueId};
use crate::limits;
use crate::model::{FieldId, Place};
use crate::source::Span;

/// An `if` whose arms have been run.
struct Branch {
    condition: Fixed,
    arms: [Body; 2],
    outputs: Vec<ValueId>,
    span: Span,
}

/// A name that a loop assigns to.
struct Carried<'a> {
    /// Its place among the bindings.
    slot: usize,
    name: &'a ast::Name,
    nesting: Nesting,
    /// Its parts before the loop.
    first: Vec<ValueId>,
}

fn empty_body() -> Body {
    Body {
        parameters: Vec::new(),
        statements: Vec::new(),
        results: Vec::new(),
    }
}

impl Checker<'_> {
    /// Calls `run` with 0 for the arm where the condition holds, and with 1 for the other.
    pub(super) fn branch(
        &mut self,
        condition: Fixed,
        span: Span,
        mut run: impl FnMut(&mut Self, usize) -> Outcome<Item>,
    ) -> Outcome<Item> {
        let before = self.frame.bindings.clone();
        let guards = [condition.clone(), condition.clone().not()];
        let mut branch = Branch {
            condition,
            arms: [empty_body(), empty_body()],
            outputs: Vec::new(),
            span,
        };
        let [(a, after_a), (b, after_b)] = [0, 1].map(|n| {
            self.frame.guards.push(guards[n].clone());
            let value = self.within(&mut branch.arms[n].statements, |this| {
                this.descend(span, |this| run(this, n))
            });
            self.frame.guards.pop();
            (
                value,
                std::mem::replace(&mut self.frame.bindings, before.clone()),
            )
        });
        for (n, ((name, a), (_, b))) in after_a.into_iter().zip(after_b).enumerate() {
            let item = self.join(&mut branch, a, b).unwrap_or(Item::Failed);
            if let Item::Tensor(value) = item {
                self.model.values[value.0].name.get_or_insert(name);
            }
            self.frame.bindings[n].1 = item;
        }
        let value = a.and_then(|a| self.join(&mut branch, a, b?));
        let mut statements = branch.arms.iter().flat_map(|arm| &arm.statements);
        if !branch.outputs.is_empty() || statements.any(Statement::gives_output) {
            self.append(
                Op::If(branch.condition),
                Vec::new(),
                branch.outputs,
                branch.arms.into(),
                span,
            )?;
        }
        value
    }

    /// The item that is `a` after the first arm and `b` after the second.
    fn join(&mut self, branch: &mut Branch, a: Item, b: Item) -> Outcome<Item> {
        let span = branch.span;
        match (a, b) {
            (Item::Failed, _) | (_, Item::Failed) => Err(Reported),
            (a, b) if a == b => Ok(a),
            (Item::Fixed(a), Item::Fixed(b)) if a.term == Term::Absent && b.term == a.term => {
                Ok(Item::Fixed(a))
            }
            (Item::Tuple(a), Item::Tuple(b)) if a.len() == b.len() => {
                every(a.into_iter().zip(b).map(|(a, b)| self.join(branch, a, b))).map(Item::Tuple)
            }
            (Item::Joined(a), Item::Joined(b)) if a.len() == b.len() => {
                every(a.into_iter().zip(b).map(|(a, b)| self.join(branch, a, b))).map(Item::Joined)
            }
            (Item::Fixed(a), Item::Fixed(b)) if let Some([a, b]) = unify(&a, &b) => self.bounded(
                Fixed::new(a.kind.clone(), Term::If, [branch.condition.clone(), a, b]),
                span,
            ),
            (Item::Layer(a), Item::Layer(b)) => {
                Ok(Item::Either(branch.condition.clone(), Box::new([a, b])))
            }
            (a, b) => {
                let types = self.type_of(&a).zip(self.type_of(&b));
                let Some((first, second)) = types.filter(|(a, b)| a.axes == b.axes) else {
                    let help = match b {
                        Item::Nothing => {
                            Some("give a value in an `else`, or assign to a name: `x = ..`")
                        }
                        _ => self
                            .is_function(&a)
                            .then_some("call the functions inside the arms"),
                    };
                    let (a, b) = (self.describe(&a), self.describe(&b));
                    let message = format!("one arm of this `if` gives {a}, and the other {b}");
                    let error = Diagnostic::new(span, message);
                    return self.fail(help.into_iter().fold(error, Diagnostic::help));
                };
                let element = if first.element == Element::Wide {
                    first.element
                } else {
                    second.element
                };
                for (arm, item) in branch.arms.iter_mut().zip([a, b]) {
                    arm.results.push(self.within(&mut arm.statements, |this| {
                        let value = this.floats(&item.at(span))?;
                        this.cast(value, element, span)
                    })?);
                }
                let output = self.value(Type { element, ..first });
                branch.outputs.push(output);
                Ok(Item::Tensor(output))
            }
        }
    }

    fn type_of(&self, item: &Item) -> Option<Type> {
        match item {
            Item::Tensor(value) => Some(self.ty(*value)),
            Item::Weight(_, ty) => Some(ty.clone()),
            _ => None,
        }
    }

    pub(super) fn repeat(
        &mut self,
        repeat: &ast::Loop,
        pipeline: Option<Span>,
        span: Span,
    ) -> Outcome<()> {
        let span = Span {
            end: repeat.end.as_ref().unwrap_or(&repeat.over).span.end,
            ..span
        };
        if self.draft.loops == limits::LOOP_DEPTH {
            return self.error(
                span,
                format!("loops are nested more than {} deep", limits::LOOP_DEPTH),
            );
        }
        // The body is checked even if the sequence is wrong.
        let sequence = self.sequence(repeat, pipeline);
        let element = sequence
            .as_ref()
            .map_or(Item::Failed, |(_, element)| element.clone());
        let (mut carried, mut body) = (Vec::<Carried>::new(), empty_body());
        for name in &repeat.assigned {
            let slot = self
                .frame
                .bindings
                .iter()
                .rposition(|(bound, _)| *bound == name.text);
            let is_new = |slot: &usize| carried.iter().all(|other| other.slot != *slot);
            if let Some(slot) = slot
                .filter(is_new)
                .filter(|&slot| self.frame.bindings[slot].1.is_tensor())
            {
                let first = self.frame.bindings[slot].1.clone().at(name.span);
                let one = Carried {
                    slot,
                    name,
                    nesting: Nesting::of(&first.item),
                    first: every(first.parts().iter().map(|part| self.floats(part)))?,
                };
                body.parameters.extend(self.rebind(&one));
                carried.push(one);
            }
        }

        let before = self.frame.bindings.clone();
        let owner = self.frame.owner.take();
        self.bind(&repeat.variable, element);
        self.draft.loops += 1;
        let results = self.within(&mut body.statements, |this| {
            match this.descend(span, |this| this.inner_body(&repeat.body))? {
                Item::Nothing => {}
                other => {
                    let message = format!(
                        "this loop's body gives {}, which is not used",
                        this.describe(&other)
                    );
                    return this.fail(
                        Diagnostic::new(span, message).help("assign it to a name: `x = ...`"),
                    );
                }
            }
            every(carried.iter().map(|one| this.next(one)))
        });
        self.draft.loops -= 1;
        self.frame.owner = owner;
        let after = std::mem::replace(&mut self.frame.bindings, before);
        body.results = results?.concat();

        for (slot, (name, item)) in after
            .into_iter()
            .take(self.frame.bindings.len())
            .enumerate()
        {
            let is_carried = carried.iter().any(|one| one.slot == slot);
            if !is_carried
                && ![&item, &self.frame.bindings[slot].1].contains(&&Item::Failed)
                && item != self.frame.bindings[slot].1
            {
                return self.error(
                    span,
                    format!("a loop can change only tensors, and `{name}` is not one"),
                );
            }
        }
        let inputs = carried.iter().flat_map(|one| &one.first).copied().collect();
        let outputs = carried.iter().flat_map(|one| self.rebind(one)).collect();
        self.append(Op::For(sequence?.0), inputs, outputs, vec![body], span)
    }

    /// Binds a carried name to new values, of the types that it began with.
    fn rebind(&mut self, carried: &Carried) -> Vec<ValueId> {
        let values = Vec::from_iter(
            carried
                .first
                .iter()
                .map(|&first| self.value(self.ty(first))),
        );
        values
            .iter()
            .for_each(|&value| self.name_value(value, carried.name));
        let mut parts = values.iter().copied().map(Item::Tensor);
        self.frame.bindings[carried.slot].1 = carried.nesting.fill(&mut parts);
        values
    }

    /// The loop, and what its variable stands for.
    fn sequence(&mut self, repeat: &ast::Loop, pipeline: Option<Span>) -> Outcome<(Loop, Item)> {
        let variable = self.variable(&repeat.variable.text);
        let over = self.operand(&repeat.over)?;
        let (over, element) = match (&over.item, &repeat.end, pipeline) {
            (_, Some(_), Some(hint)) => {
                return self.error(hint, "`@pipeline` needs a loop over a list of layers");
            }
            (_, Some(end), None) => (
                Sequence::Range(
                    self.fixed(&over, &Kind::Int)?,
                    self.evaluate_fixed(end, &Kind::Int)?,
                ),
                Item::Fixed(Fixed::new(Kind::Int, Term::Variable(variable), [])),
            ),
            (Item::Layers(list), None, _) => {
                self.refuse_experts(list, over.span)?;
                self.mark_used(list);
                self.model
                    .lists
                    .insert(variable, FieldId(list.owner, list.field));
                let place = Place {
                    root: Some(variable),
                    steps: Vec::new(),
                };
                (
                    Sequence::Layers(list.place.clone()),
                    Item::Layer(Layer {
                        place,
                        ..list.clone()
                    }),
                )
            }
            _ => return self.expected("a list of layers, or a range such as `0..n`", &over),
        };
        Ok((
            Loop {
                variable,
                over,
                pipeline,
            },
            element,
        ))
    }

    /// What a carried name holds at the end of an iteration, in the type that it began with.
    fn next(&mut self, carried: &Carried) -> Outcome<Vec<ValueId>> {
        let ast::Name { text, span } = carried.name;
        let last = self.frame.bindings[carried.slot].1.clone().at(*span);
        if last.item != Item::Failed && Nesting::of(&last.item) != carried.nesting {
            return self.error(*span, format!("the loop changes how `{text}` is joined"));
        }
        every(
            last.parts()
                .iter()
                .zip(&carried.first)
                .map(|(part, &first)| {
                    let next = self.floats(part)?;
                    if self.ty(next).axes != self.ty(first).axes {
                        let (first, next) = (self.shape(first), self.shape(next));
                        let message =
                            format!("`{text}` enters the loop as `{first}`, but becomes `{next}`");
                        return self.error(*span, message);
                    }
                    self.cast(next, self.ty(first).element, *span)
                }),
        )
    }
}

/// Converts both to the narrowest kind that holds either.
fn unify(a: &Fixed, b: &Fixed) -> Option<[Fixed; 2]> {
    let mut kind = [Kind::Int, Kind::Float, a.required().kind, b.required().kind]
        .into_iter()
        .filter(|kind| !matches!(kind, Kind::Optional(_)))
        .find(|kind| {
            [a, b]
                .iter()
                .all(|fixed| fixed.term == Term::Absent || fixed.convert(kind).is_some())
        })?;
    if [a, b]
        .iter()
        .any(|fixed| matches!(fixed.kind, Kind::Optional(_)))
    {
        kind = Kind::Optional(Box::new(
            Some(kind).filter(|kind| !matches!(kind, Kind::Bool | Kind::Rope))?,
        ));
    }
    Some([a.convert(&kind)?, b.convert(&kind)?])
}

//! Carries partial and pending sums through calls, branches and loops.

use std::collections::BTreeMap;
use std::mem;

use shardwright_dsl::Diagnostic;
use shardwright_dsl::fixed::Fixed;
use shardwright_dsl::graph::{Op as Written, ValueId};
use shardwright_dsl::model::{FunctionId, Place};

use super::{Form, Scope, Shard, State};
use crate::ir::{self, Body, End, Function, Op, Sharding, Statement};

pub type Uses = BTreeMap<ValueId, usize>;

fn body_uses(body: &Body) -> Uses {
    let mut uses = Uses::new();
    let results = body.results.iter().map(|&result| (result, 1));
    for (value, count) in body
        .statements
        .iter()
        .flat_map(statement_uses)
        .chain(results)
    {
        *uses.entry(value).or_default() += count;
    }
    uses
}

/// Only one arm of an `if` runs, so a value that each arm reads once is read once.
fn statement_uses(statement: &Statement) -> Uses {
    let mut uses = Uses::new();
    for (value, count) in statement.bodies.iter().flat_map(body_uses) {
        let most = uses.entry(value).or_default();
        *most = count.max(*most);
    }
    for &input in &statement.inputs {
        *uses.entry(input).or_default() += 1;
    }
    uses
}

/// An arm of an `if`, with its results not yet in the form that both arms will give.
struct Arm {
    scope: Scope,
    forms: Vec<Form>,
}

impl Shard<'_, '_> {
    pub(super) fn function(
        &mut self,
        id: FunctionId,
        inputs: Vec<Form>,
    ) -> (FunctionId, Vec<Form>) {
        let key = (id, inputs);
        if let Some(known) = self.specialised.get(&key) {
            return known.clone();
        }
        let Function {
            block,
            is_traced,
            body,
        } = &self.functions[&id];
        let scope = Scope {
            uses: body_uses(body),
            span: self.program.model[*block].span,
            ..Scope::default()
        };
        let caller = mem::replace(&mut self.scope, scope);
        let parameters = self.define(&body.parameters, &key.1);
        let forms = self.run(body);
        let results = self.pass(&body.results, &forms);
        let statements = mem::replace(&mut self.scope, caller).statements;

        let new = FunctionId(self.program.functions.len());
        self.program.functions.insert(
            new,
            Function {
                block: *block,
                is_traced: *is_traced,
                body: Body {
                    parameters,
                    statements,
                    results,
                },
            },
        );
        self.specialised.insert(key, (new, forms.clone()));
        (new, forms)
    }

    /// Rewrites the statements, and returns the forms in which they leave the results.
    fn run(&mut self, body: &Body) -> Vec<Form> {
        for (n, statement) in body.statements.iter().enumerate() {
            self.statement(statement, &body.statements[n + 1..]);
        }
        self.forms(&body.results)
    }

    fn forms(&mut self, values: &[ValueId]) -> Vec<Form> {
        let states: Vec<_> = values.iter().map(|&value| self.take(value)).collect();
        states.into_iter().map(|state| self.form(state)).collect()
    }

    /// New values that stand for `values` in these forms: two for each that is pending.
    pub(super) fn define(&mut self, values: &[ValueId], forms: &[Form]) -> Vec<ValueId> {
        let mut defined = Vec::new();
        for (&value, &form) in values.iter().zip(forms) {
            let first = self.fresh(
                value,
                match form {
                    Form::One(sharding) => sharding,
                    Form::Pending(_) => Sharding::of(form.split()),
                },
            );
            defined.push(first);
            let mut state = State::One(first);
            if let Form::Pending(sharding) = form {
                let branch = self.fresh(value, sharding);
                self.program.values[branch.0].name = "branch".into();
                defined.push(branch);
                state = State::Pending {
                    residual: first,
                    branch,
                };
            }
            self.scope.states.insert(value, state);
        }
        defined
    }

    /// What to hand to values that [`Self::define`] made in these forms.
    fn pass(&mut self, values: &[ValueId], forms: &[Form]) -> Vec<ValueId> {
        let mut passed = Vec::new();
        for (&value, &form) in values.iter().zip(forms) {
            let (residual, branch) = self.terms(value);
            match (self.form(self.scope.states[&value]), form) {
                (Form::PARTIAL, Form::PARTIAL) => passed.push(branch),
                (have, Form::Pending(_)) if have == form => passed.extend([residual, branch]),
                (Form::PARTIAL, Form::PENDING_PARTIAL) => {
                    passed.extend([self.zeros(branch, Sharding::Replicated), branch])
                }
                (_, Form::Pending(sharding)) => {
                    let sum = self.moved(value, form.split());
                    passed.extend([sum, self.zeros(sum, sharding)]);
                }
                (_, Form::One(_)) => passed.push(self.moved(value, form.split())),
            }
        }
        passed
    }

    fn zeros(&mut self, like: ValueId, sharding: Sharding) -> ValueId {
        let zeros = self.derive(Op::ZerosLike, like, sharding);
        self.program.values[zeros.0].name = "zeros".into();
        zeros
    }

    /// At most one argument is passed pending, which bounds the versions that a function can have.
    pub(super) fn call(&mut self, statement: &Statement, place: &Place, function: FunctionId) {
        let offered = self.forms(&statement.inputs);
        let mut forms = Vec::from_iter(offered.iter().map(|form| Form::settled(form.split())));
        if let Some(n) = offered
            .iter()
            .position(|form| matches!(form, Form::Pending(_)))
        {
            forms[n] = offered[n];
        }
        let inputs = self.pass(&statement.inputs, &forms);
        let (function, results) = self.function(function, forms);
        let outputs = self.define(&statement.outputs, &results);
        let op = Op::Written(Written::Call(place.clone(), function));
        self.scope.statements.push(Statement {
            op,
            inputs,
            outputs,
            ..statement.clone()
        });
    }

    /// Every rank routes every token, and adds what its own share of the experts makes of it.
    pub(super) fn route(
        &mut self,
        statement: &Statement,
        list: &Place,
        expert: FunctionId,
        picks: &Fixed,
    ) {
        let inputs = Vec::from_iter(
            statement
                .inputs
                .iter()
                .map(|&input| self.moved(input, None)),
        );
        let (expert, results) = self.function(expert, vec![Form::settled(None)]);
        if let Some(split) = results[0].split() {
            let error =
                Diagnostic::new(statement.origin.span, "an expert's result cannot be split");
            let hint = self.program.splits[split].span;
            self.errors.push(error.related(hint, "this splits it"));
        }
        let outputs = self.define(&statement.outputs, &[Form::PARTIAL]);
        self.scope.statements.push(Statement {
            op: Op::Written(Written::Route(list.clone(), expert, picks.clone())),
            inputs,
            outputs,
            ..statement.clone()
        });
    }

    /// Runs `inner` in a nested body, whose work is not there for the statements after it.
    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> T) -> (Scope, T) {
        let Scope {
            uses,
            states,
            moved,
            span,
            ..
        } = &self.scope;
        let scope = Scope {
            uses: uses.clone(),
            states: states.clone(),
            moved: moved.clone(),
            statements: Vec::new(),
            span: *span,
        };
        let outer = mem::replace(&mut self.scope, scope);
        let outcome = inner(self);
        (mem::replace(&mut self.scope, outer), outcome)
    }

    pub(super) fn branch(&mut self, statement: &Statement) {
        for (value, count) in statement_uses(statement) {
            if self.scope.states.contains_key(&value) && self.scope.uses[&value] > count {
                self.settled(value);
            }
        }
        let arms = [0, 1].map(|n| {
            let (scope, forms) = self.nested(|this| this.run(&statement.bodies[n]));
            Arm { scope, forms }
        });
        let join = |(&first, &second): (&Form, &Form)| match (first, &statement.op) {
            _ if first == second => first,
            (_, Op::IfStage(End::First)) if first.split() != second.split() => second,
            // What the first stage begins with goes on into the loop unreduced.
            (Form::PARTIAL, Op::IfStage(End::First)) => Form::PENDING_PARTIAL,
            (_, Op::IfStage(End::First)) => first,
            _ if [first, second].iter().all(|form| form.is_partial()) => Form::PENDING_PARTIAL,
            // Slicing is free, and gathering is not.
            _ => Form::settled(first.split().or(second.split())),
        };
        let forms: Vec<_> = arms[0].forms.iter().zip(&arms[1].forms).map(join).collect();
        let mut bodies = Vec::new();
        for (arm, body) in arms.into_iter().zip(&statement.bodies) {
            let outer = mem::replace(&mut self.scope, arm.scope);
            let results = self.pass(&body.results, &forms);
            bodies.push(ir::body(
                mem::replace(&mut self.scope, outer).statements,
                results,
            ));
        }
        let outputs = self.define(&statement.outputs, &forms);
        self.push_control(statement, Vec::new(), outputs, bodies);
    }

    /// A value is carried in the form in which an iteration leaves it.
    pub(super) fn repeat(&mut self, statement: &Statement) {
        let body = &statement.bodies[0];
        for value in body_uses(body).into_keys() {
            if self.scope.states.contains_key(&value) {
                self.settled(value);
            }
        }
        let offered = self.forms(&statement.inputs);
        let settled = Vec::from_iter(offered.iter().map(|form| Form::settled(form.split())));
        let (_, mut forms) = self.nested(|this| {
            this.define(&body.parameters, &settled);
            this.run(body)
        });
        forms
            .iter_mut()
            .filter(|form| **form == Form::PARTIAL)
            .for_each(|form| *form = Form::settled(None));

        let inputs = self.pass(&statement.inputs, &forms);
        let (scope, (parameters, results)) = self.nested(|this| {
            let parameters = this.define(&body.parameters, &forms);
            this.run(body);
            (parameters, this.pass(&body.results, &forms))
        });
        let outputs = self.define(&statement.outputs, &forms);
        self.push_control(
            statement,
            inputs,
            outputs,
            vec![Body {
                parameters,
                statements: scope.statements,
                results,
            }],
        );
    }

    fn push_control(
        &mut self,
        like: &Statement,
        inputs: Vec<ValueId>,
        outputs: Vec<ValueId>,
        bodies: Vec<Body>,
    ) {
        let (op, origin) = (like.op.clone(), like.origin.clone());
        self.scope.statements.push(Statement {
            op,
            inputs,
            outputs,
            bodies,
            origin,
        });
    }
}

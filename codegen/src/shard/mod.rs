//! Gives each value a sharding type, and inserts the collectives that follow from the types.
//!
//! A partial sum is all-reduced when something needs its value, and only once. Until then it may be
//! added to other partial sums and scaled. `residual + branch` is put off in the same way, even
//! across calls and iterations, so that the all-reduce, the addition and the norm that follows
//! them end up side by side, where they fuse.

mod control;
mod rules;

use std::collections::{BTreeMap, HashMap};
use std::mem;

use shardwright_dsl::graph::{Element, Fusion, Math, Op as Written, ValueId};
use shardwright_dsl::model::FunctionId;
use shardwright_dsl::{Diagnostic, Span};

use crate::ir::{self, Function, Op, Program, Sharding, Statement, Value};

/// How a value of the input program exists in the output program.
#[derive(Clone, Copy)]
enum State {
    One(ValueId),
    /// The sum of the two, not yet computed. Only the branch can be partial.
    Pending {
        residual: ValueId,
        branch: ValueId,
    },
}

/// What must agree about a state where control flow meets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Settled,
    Partial,
    Pending { partial: bool },
}

pub fn run(program: &mut Program, errors: &mut Vec<Diagnostic>) {
    let functions = mem::take(&mut program.functions);
    let entry = program.entry;
    let mut pass = Shard {
        program,
        errors,
        functions: &functions,
        specialised: HashMap::new(),
        scope: Scope::default(),
    };
    program.entry = pass.function(entry, Vec::new()).0;
    program.drop_uncalled_functions();
}

struct Shard<'a, 'm> {
    program: &'a mut Program<'m>,
    errors: &'a mut Vec<Diagnostic>,
    /// The input program's.
    functions: &'a BTreeMap<FunctionId, Function>,
    /// For a function and the forms of its inputs: its new version, and the forms of its results.
    specialised: HashMap<(FunctionId, Vec<Form>), (FunctionId, Vec<Form>)>,
    scope: Scope,
}

/// The body being written.
#[derive(Default)]
struct Scope {
    /// How often each value can be read in one run of the function.
    uses: control::Uses,
    states: HashMap<ValueId, State>,
    statements: Vec<Statement>,
    /// The statement on whose behalf others are being inserted.
    span: Span,
}

impl Shard<'_, '_> {
    fn statement(&mut self, statement: &Statement) {
        self.scope.span = statement.origin.span;
        match &statement.op {
            Op::Written(Written::Call(place, function)) => self.call(statement, place, *function),
            Op::Written(Written::If(_)) | Op::IfStage(_) => self.branch(statement),
            Op::Written(Written::For(_)) => self.repeat(statement),
            Op::Written(Written::Math(math))
                if let Some(state) = self.put_off(*math, statement) =>
            {
                self.scope.states.insert(statement.outputs[0], state);
            }
            Op::Wanted => self.wanted(statement),
            Op::Output => {
                let mut logits = self.settled(statement.inputs[0]);
                // The sampler takes each rank's run of the vocabulary, if no two runs overlap.
                if let Some(Sharding::Split(split)) = self.program[logits].sharding
                    && self.program.model.splits[split].axes.len() > 1
                {
                    logits = self.gather(logits);
                }
                self.insert(Op::Output, &[logits], &[]);
            }
            _ => self.primitive(statement),
        }
    }

    fn primitive(&mut self, statement: &Statement) {
        let inputs = statement
            .inputs
            .iter()
            .map(|&input| self.settled(input))
            .collect();
        let partial = self.gives_partial(statement);
        let outputs: Vec<_> = statement
            .outputs
            .iter()
            .map(|&output| self.fresh(output, partial))
            .collect();
        self.scope.states.extend(
            statement
                .outputs
                .iter()
                .zip(&outputs)
                .map(|(&old, &new)| (old, State::One(new))),
        );
        self.scope.statements.push(Statement {
            inputs,
            outputs,
            ..statement.clone()
        });
        // Scaling a statistic before it is reduced would cost a kernel of its own.
        if let Op::Written(Written::Reduce(..)) = statement.op {
            self.settled(statement.outputs[0]);
        }
    }

    /// The result of an addition or a scaling that need not reduce its operands yet.
    fn put_off(&mut self, math: Math, statement: &Statement) -> Option<State> {
        let (&[a, b], output) = (statement.inputs.as_slice(), statement.outputs[0]) else {
            return None;
        };
        // An all-reduce after it would divide a region that the author wants whole.
        if matches!(statement.origin.fusion, Fusion::Required(..)) {
            return None;
        }
        let [full_a, full_b] =
            [a, b].map(|operand| self.program[operand].ty.axes == self.program[output].ty.axes);
        let forms = [a, b].map(|operand| {
            let state = self.take(operand);
            self.form(state)
        });
        let scales = |partial, full| forms[partial] == Form::Partial && full;
        let operands = match math {
            Math::Add | Math::Subtract if forms == [Form::Partial; 2] && full_a && full_b => {
                [self.terms(a).1, self.terms(b).1]
            }
            Math::Multiply | Math::Divide if scales(0, full_a) => {
                [self.terms(a).1, self.settled(b)]
            }
            Math::Multiply if scales(1, full_b) => [self.settled(a), self.terms(b).1],
            Math::Add
                if full_a
                    && full_b
                    && self.program[output].ty.has_tokens()
                    && statement.origin.fusion.is_allowed() =>
            {
                return Some(self.pending(statement, forms));
            }
            _ => return None,
        };
        let result = self.fresh(output, true);
        self.scope.statements.push(Statement {
            inputs: operands.to_vec(),
            outputs: vec![result],
            ..statement.clone()
        });
        Some(State::One(result))
    }

    fn pending(&mut self, sum: &Statement, forms: [Form; 2]) -> State {
        let (a, b) = (sum.inputs[0], sum.inputs[1]);
        match forms {
            // `x + p + q` is `x + (p + q)`, which takes one all-reduce.
            [Form::Pending { partial: true }, Form::Partial] => self.extend(sum, a, b),
            [Form::Partial, Form::Pending { partial: true }] => self.extend(sum, b, a),
            [Form::Partial, _] => State::Pending {
                residual: self.settled(b),
                branch: self.terms(a).1,
            },
            [_, Form::Partial] => State::Pending {
                residual: self.settled(a),
                branch: self.terms(b).1,
            },
            _ => State::Pending {
                residual: self.settled(a),
                branch: self.settled(b),
            },
        }
    }

    fn extend(&mut self, sum: &Statement, pending: ValueId, partial: ValueId) -> State {
        let ((residual, first), (_, second)) = (self.terms(pending), self.terms(partial));
        let branch = self.fresh(second, true);
        self.program.values[branch.0].name = "branches".into();
        if self.program[first].ty.element == Element::Wide {
            self.program.values[branch.0].ty.element = Element::Wide;
        }
        self.scope.statements.push(Statement {
            inputs: vec![first, second],
            outputs: vec![branch],
            ..sum.clone()
        });
        State::Pending { residual, branch }
    }

    /// Choosing rows commutes with sums, and makes them smaller.
    fn wanted(&mut self, statement: &Statement) {
        let state = self.take(statement.inputs[0]);
        let mut choose = |all| {
            let kept = self.program.value_like(all);
            self.insert(Op::Wanted, &[all], &[kept]);
            kept
        };
        let state = match state {
            State::One(all) => State::One(choose(all)),
            State::Pending { residual, branch } => State::Pending {
                residual: choose(residual),
                branch: choose(branch),
            },
        };
        self.scope.states.insert(statement.outputs[0], state);
    }

    /// The state for a reader that can leave it unsettled. A value that is read more than once is
    /// settled anyway, or each reader would have to reduce it.
    fn take(&mut self, value: ValueId) -> State {
        if self.scope.uses[&value] > 1 {
            self.settled(value);
        }
        self.scope.states[&value]
    }

    /// The residual and the branch, or twice the value itself.
    fn terms(&self, value: ValueId) -> (ValueId, ValueId) {
        match self.scope.states[&value] {
            State::One(only) => (only, only),
            State::Pending { residual, branch } => (residual, branch),
        }
    }

    fn settled(&mut self, value: ValueId) -> ValueId {
        let settled = match self.scope.states[&value] {
            State::One(only) => self.reduced(only),
            State::Pending { residual, branch } => {
                let (branch, sum) = (self.reduced(branch), self.fresh(value, false));
                self.insert(
                    Op::Written(Written::Math(Math::Add)),
                    &[residual, branch],
                    &[sum],
                );
                sum
            }
        };
        self.scope.states.insert(value, State::One(settled));
        settled
    }

    fn reduced(&mut self, value: ValueId) -> ValueId {
        if !self.is_partial(value) {
            return value;
        }
        let sum = self.fresh(value, false);
        self.insert(Op::AllReduce, &[value], &[sum]);
        sum
    }

    fn is_partial(&self, value: ValueId) -> bool {
        self.program[value].sharding == Some(Sharding::Partial)
    }

    fn form(&self, state: State) -> Form {
        match state {
            State::One(only) if self.is_partial(only) => Form::Partial,
            State::One(_) => Form::Settled,
            State::Pending { branch, .. } => Form::Pending {
                partial: self.is_partial(branch),
            },
        }
    }

    /// A value of the output program, with the name and type of `like`.
    fn fresh(&mut self, like: ValueId, partial: bool) -> ValueId {
        let sharding = if partial {
            Sharding::Partial
        } else {
            self.sharding(like)
        };
        self.program.add_value(Value {
            sharding: Some(sharding),
            ..self.program[like].clone()
        })
    }

    fn insert(&mut self, op: Op, inputs: &[ValueId], outputs: &[ValueId]) {
        self.scope
            .statements
            .push(ir::statement(op, inputs, outputs, self.scope.span));
    }
}

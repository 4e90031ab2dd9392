//! Gives each value a sharding type, and inserts the collectives that follow from the types.
//!
//! A partial sum is all-reduced when something needs its value, and only once. Until then it may be
//! added to other partial sums and scaled. `residual + branch` is put off in the same way, even
//! across calls and iterations, so that the all-reduce, the addition and the norm that follows
//! them end up side by side, where they fuse.
//!
//! A split starts at a weight, and passes through each primitive that can run in it. A value is
//! gathered for one that cannot, and a replicated value is sliced where it meets a split one.

mod control;
mod pins;
mod rules;

use std::collections::{BTreeMap, HashMap};
use std::mem;

use shardwright_dsl::graph::{Element, Fusion, Math, Op as Written, Port, ValueId};
use shardwright_dsl::model::FunctionId;
use shardwright_dsl::{Diagnostic, Span};

use crate::ir::{self, Function, Op, Program, Sharding, Statement, Value};
use crate::splits::SplitId;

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
    One(Sharding),
    /// The branch's sharding. The residual is split in the same way.
    Pending(Sharding),
}

impl Form {
    const PARTIAL: Self = Self::One(Sharding::Partial);
    const PENDING_PARTIAL: Self = Self::Pending(Sharding::Partial);

    fn settled(split: Option<SplitId>) -> Self {
        Self::One(Sharding::of(split))
    }

    fn is_partial(self) -> bool {
        [Self::PARTIAL, Self::PENDING_PARTIAL].contains(&self)
    }

    fn split(self) -> Option<SplitId> {
        let (Self::One(sharding) | Self::Pending(sharding)) = self;
        sharding.split()
    }
}

pub fn run(program: &mut Program, errors: &mut Vec<Diagnostic>) {
    let entries = program.entries.clone();
    let pinned = program.pinned_functions();
    let functions = mem::take(&mut program.functions);
    let mut pass = Shard {
        program,
        errors,
        functions: &functions,
        specialised: HashMap::new(),
        scope: Scope::default(),
    };
    pass.program.entries = entries
        .into_iter()
        .map(|id| pass.function(id, Vec::new()).0)
        .collect();
    if !pass.errors.is_empty() {
        return;
    }
    for id in pinned {
        let inputs = functions[&id].body.parameters.iter();
        let forms = inputs
            .map(|&input| Form::settled(pass.hinted_split(input)))
            .collect();
        let (alone, _) = pass.function(id, forms);
        pins::check(pass.program, &pass.program.functions[&alone], pass.errors);
    }
    program.drop_uncalled_functions(&[]);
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
    /// The gathers and slices that have been made of each settled value.
    moved: HashMap<(ValueId, Option<SplitId>), ValueId>,
    statements: Vec<Statement>,
    /// The statement on whose behalf others are being inserted.
    span: Span,
}

impl Shard<'_, '_> {
    fn statement(&mut self, statement: &Statement, later: &[Statement]) {
        self.scope.span = statement.origin.span;
        match &statement.op {
            Op::Written(Written::Call(place, function)) => self.call(statement, place, *function),
            Op::Written(Written::Route(place, function, picks)) => {
                self.route(statement, place, *function, picks);
            }
            Op::Written(Written::If(_)) | Op::IfStage(_) => self.branch(statement),
            Op::Written(Written::For(_)) => self.repeat(statement),
            Op::Written(Written::Math(math))
                if let Some(state) = self.put_off(*math, statement) =>
            {
                self.scope.states.insert(statement.outputs[0], state);
            }
            Op::LogitRows => self.logit_rows(statement),
            op @ Op::Written(Written::Output(Port::Logits)) => {
                // The sampler takes each rank's run of the vocabulary, if no two runs overlap.
                let logits = statement.inputs[0];
                let split = self.form(self.scope.states[&logits]).split();
                let split = split.filter(|&split| self.program.splits[split].axes.len() == 1);
                let logits = self.moved(logits, split);
                self.insert(op.clone(), &[logits], &[]);
            }
            Op::Stage(..) | Op::Send | Op::Receive => self.edge(statement),
            Op::Written(op) if ir::is_packed_port(op) => self.edge(statement),
            op @ Op::Written(Written::Output(_)) => {
                let whole = self.moved(statement.inputs[0], None);
                self.insert(op.clone(), &[whole], &[]);
            }
            // A cache cannot be moved, so it is made in the split of the queries that will read it.
            _ if let [cache] = statement.outputs[..]
                && self.program[cache].ty.element == Element::Cache =>
            {
                let reader = later.iter().find(|reader| reader.inputs.contains(&cache));
                let mut peers = reader.map_or(Vec::new(), |reader| reader.inputs.clone());
                peers.retain(|&peer| peer != cache);
                self.primitive(statement, &peers);
            }
            _ => self.primitive(statement, &[]),
        }
    }

    /// What enters or leaves a stage or a step is split as its axes say, so that both ends agree.
    fn edge(&mut self, statement: &Statement) {
        let inputs =
            (statement.inputs.iter()).map(|&input| self.moved(input, self.hinted_split(input)));
        let inputs = inputs.collect();
        let forms =
            (statement.outputs.iter()).map(|&output| Form::settled(self.hinted_split(output)));
        let outputs = self.define(&statement.outputs, &Vec::from_iter(forms));
        self.scope.statements.push(Statement {
            inputs,
            outputs,
            ..statement.clone()
        });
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
        if forms[0].split() != forms[1].split() {
            return None;
        }
        let scales = |partial, full| forms[partial] == Form::PARTIAL && full;
        let operands = match math {
            Math::Add | Math::Subtract if forms == [Form::PARTIAL; 2] && full_a && full_b => {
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
        let result = self.fresh(output, Sharding::Partial);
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
            [Form::PENDING_PARTIAL, Form::PARTIAL] => self.extend(sum, a, b),
            [Form::PARTIAL, Form::PENDING_PARTIAL] => self.extend(sum, b, a),
            [Form::PARTIAL, _] => State::Pending {
                residual: self.settled(b),
                branch: self.terms(a).1,
            },
            [_, Form::PARTIAL] => State::Pending {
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
        let branch = self.fresh(second, Sharding::Partial);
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
    fn logit_rows(&mut self, statement: &Statement) {
        let state = self.take(statement.inputs[0]);
        let mut choose = |all| {
            let kept = self.program.value_like(all);
            self.insert(Op::LogitRows, &[all], &[kept]);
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
                let sharding = Sharding::of(self.program[residual].split());
                let (branch, sum) = (self.reduced(branch), self.fresh(value, sharding));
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
        match self.program[value].is_partial() {
            true => self.derive(Op::AllReduce, value, Sharding::Replicated),
            false => value,
        }
    }

    fn form(&self, state: State) -> Form {
        let sharding = |value| {
            self.program[value]
                .sharding
                .expect("it is of the output program")
        };
        match state {
            State::One(only) => Form::One(sharding(only)),
            State::Pending { branch, .. } => Form::Pending(sharding(branch)),
        }
    }

    /// A value of the output program, with the name and type of `like`.
    fn fresh(&mut self, like: ValueId, sharding: Sharding) -> ValueId {
        self.program.add_value(Value {
            sharding: Some(sharding),
            ..self.program[like].clone()
        })
    }

    /// Inserts an operation whose result has the name and type of its input.
    fn derive(&mut self, op: Op, input: ValueId, sharding: Sharding) -> ValueId {
        let output = self.fresh(input, sharding);
        self.insert(op, &[input], &[output]);
        output
    }

    fn insert(&mut self, op: Op, inputs: &[ValueId], outputs: &[ValueId]) {
        self.scope
            .statements
            .push(ir::statement(op, inputs, outputs, self.scope.span));
    }
}

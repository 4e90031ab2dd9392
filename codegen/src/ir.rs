//! The program that the passes rewrite: the checked model's graph, with more operations.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use shardwright_dsl::fixed::Fixed;
use shardwright_dsl::graph::{self, Math, Origin, Reduction, Type, ValueId};
use shardwright_dsl::model::{AxisId, BlockId, Contents, FunctionId, Place};
use shardwright_dsl::primitive::{Effect, Setting};
use shardwright_dsl::{Model, Span};

use crate::splits::{SplitId, Splits};

pub type Body = graph::Body<Op>;
pub type Statement = graph::Statement<Op>;

pub struct Program<'m> {
    pub model: &'m Model,
    pub splits: Splits,
    /// The hints that `@shard(auto)` added, with the declarations that they would go before.
    pub inferred: BTreeSet<(Span, String)>,
    pub values: Vec<Value>,
    /// Callees come before their callers.
    pub functions: BTreeMap<FunctionId, Function>,
    /// One for each of the model's.
    pub entries: Vec<FunctionId>,
    pub kernels: Vec<Kernel>,
}

pub struct Function {
    pub block: BlockId,
    /// Whether the author's block gives one tensor, which a trace then shows.
    pub is_traced: bool,
    pub body: Body,
}

#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub ty: Type,
    /// Known from the shard pass on.
    pub sharding: Option<Sharding>,
}

/// What each tensor-parallel rank holds of a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sharding {
    /// All of it, even along hinted axes.
    Replicated,
    /// Its own run of the axes in this split, and the whole of the others.
    Split(SplitId),
    /// One term of a sum, or one candidate for a maximum.
    Partial,
}

impl Sharding {
    pub fn of(split: Option<SplitId>) -> Self {
        split.map_or(Self::Replicated, Self::Split)
    }

    pub fn split(self) -> Option<SplitId> {
        match self {
            Self::Split(split) => Some(split),
            _ => None,
        }
    }
}

impl Value {
    pub fn split(&self) -> Option<SplitId> {
        self.sharding?.split()
    }

    pub fn is_partial(&self) -> bool {
        self.sharding == Some(Sharding::Partial)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// An operation of the language.
    Written(graph::Op),
    /// Keeps the rows whose logits the engine asked for.
    LogitRows,
    /// Finds this rank's run of one of these lists of layers, which the stages share in order.
    Stage(Vec<Place>, usize),
    /// Two bodies, of which the first runs on the stage at this end of the latest list.
    IfStage(End),
    Send,
    Receive,
    ZerosLike,
    AllReduce,
    /// The largest of the ranks' values.
    AllMax,
    AllGather,
    /// This rank's run of a replicated value.
    Slice,
    /// Linear layers of one input, as one matmul.
    Linears(Vec<Place>),
    /// From queries, keys and values to rotated queries and a cache.
    RotateAndCache(Vec<Setting>),
    /// Weighs and adds what a route gave, and a second input that is a partial sum too.
    Mix,
    Fused(Fused),
}

impl Op {
    /// Not counting its bodies or its callee.
    pub fn effect(&self) -> Option<Effect> {
        match self {
            Op::Written(op) => op.effect(),
            Op::AllReduce | Op::AllMax | Op::AllGather | Op::Mix => Some(Effect::Collective),
            Op::Fused(fused) => fused.reduces_first.then_some(Effect::Collective),
            Op::Stage(..) | Op::Send | Op::Receive => Some(Effect::Pipeline),
            Op::RotateAndCache(_) => Some(Effect::State),
            Op::LogitRows | Op::IfStage(_) | Op::ZerosLike | Op::Slice | Op::Linears(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    First,
    Last,
}

/// A call of a kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Fused {
    /// The outputs that are the results of inlined layers, such as norms.
    pub layers: Vec<(usize, Place)>,
    /// An index into [`Program::kernels`].
    pub kernel: usize,
    /// The axes of its reductions.
    pub over: Vec<AxisId>,
    pub scalars: Vec<Fixed>,
    /// Whether the first input is a partial sum, to be all-reduced first.
    pub reduces_first: bool,
    /// For each output, the indices of the inputs that are its terms, if it is a partial sum of them.
    pub terms: Vec<Vec<usize>>,
}

/// The maths of a region, apart from any axes or sizes.
pub struct Kernel {
    pub name: String,
    pub span: Span,
    /// Each refers only to earlier ones.
    pub steps: Vec<Step>,
    /// A name for each step. They need not differ.
    pub names: Vec<String>,
    pub outputs: Vec<(usize, Storage)>,
    pub is_gelu: bool,
    /// Whether it is under `@nofuse`.
    pub stays_apart: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Input(usize),
    Scalar(usize),
    Constant(f32),
    Math(Math, Vec<usize>),
    Reduce(Reduction, usize),
    /// Of values and a count.
    Top([usize; 2]),
}

impl Step {
    pub fn operands(&self) -> &[usize] {
        match self {
            Step::Math(_, operands) => operands,
            Step::Top(operands) => operands,
            Step::Reduce(_, operand) => std::slice::from_ref(operand),
            _ => &[],
        }
    }
}

/// The runtime's `Output`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Element,
    WideElement,
    PerRow,
}

impl<'m> Program<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self {
            model,
            splits: Splits::written(model),
            inferred: BTreeSet::new(),
            values: Vec::new(),
            functions: BTreeMap::new(),
            entries: model.entries.iter().map(|entry| entry.function).collect(),
            kernels: Vec::new(),
        }
    }

    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    /// A new value with the name and type of another.
    pub fn value_like(&mut self, value: ValueId) -> ValueId {
        self.add_value(self[value].clone())
    }

    /// The functions that the engine runs, under the names that it knows them by.
    pub fn named_entries(&self) -> Vec<(&'static str, FunctionId)> {
        let names = self.model.entries.iter().map(|entry| entry.preset.name);
        names.zip(self.entries.iter().copied()).collect()
    }

    pub fn body_of(&mut self, function: FunctionId) -> &mut Body {
        let function = self.functions.get_mut(&function);
        &mut function.expect("it has not been dropped").body
    }

    /// The functions of the blocks that the model uses and that have a `@collectives` hint.
    pub fn pinned_functions(&self) -> Vec<FunctionId> {
        let fields = self.model.blocks.iter().flat_map(|block| &block.fields);
        let held = fields.filter_map(|field| match field.contents {
            Contents::Block { block, .. } if field.used => Some(block),
            _ => None,
        });
        let used = BTreeSet::from_iter(held.chain([self.functions[&self.entries[0]].block]));
        let is_pinned = |block| used.contains(&block) && self.model[block].pin.is_some();
        let pinned = self.functions.iter().filter(|&(&id, function)| {
            is_pinned(function.block) && !self.entries[1..].contains(&id)
        });
        pinned.map(|(&id, _)| id).collect()
    }

    /// Keeps the entries, the `others`, and whatever they call.
    pub fn drop_uncalled_functions(&mut self, others: &[FunctionId]) {
        let mut called = BTreeSet::from_iter(others.iter().chain(&self.entries).copied());
        for (id, function) in self.functions.iter().rev() {
            if called.contains(id) {
                called.extend(function.body.walk().into_iter().filter_map(callee));
            }
        }
        self.functions.retain(|id, _| called.contains(id));
    }
}

impl Index<ValueId> for Program<'_> {
    type Output = Value;

    fn index(&self, value: ValueId) -> &Value {
        &self.values[value.0]
    }
}

pub fn statement(op: Op, inputs: &[ValueId], outputs: &[ValueId], span: Span) -> Statement {
    let origin = Origin {
        span,
        ..Origin::default()
    };
    Statement {
        op,
        inputs: inputs.to_vec(),
        outputs: outputs.to_vec(),
        bodies: Vec::new(),
        origin,
    }
}

pub fn body(statements: Vec<Statement>, results: Vec<ValueId>) -> Body {
    Body {
        parameters: Vec::new(),
        statements,
        results,
    }
}

pub fn callee(statement: &Statement) -> Option<FunctionId> {
    match statement.op {
        Op::Written(graph::Op::Call(_, function) | graph::Op::Route(_, function, _)) => {
            Some(function)
        }
        _ => None,
    }
}

pub fn is_route(statement: &Statement) -> bool {
    matches!(statement.op, Op::Written(graph::Op::Route(..)))
}

/// Every value that the statements read, also in their bodies.
pub fn reads(statements: &[Statement]) -> BTreeSet<ValueId> {
    let all = statements.iter().flat_map(Statement::walk);
    all.flat_map(|inner| {
        inner
            .inputs
            .iter()
            .chain(inner.bodies.iter().flat_map(|body| &body.results))
    })
    .copied()
    .collect()
}

/// The outputs of `before` that `after` reads, in order.
pub fn live_between(before: &[Statement], after: &[Statement]) -> Vec<ValueId> {
    let read = reads(after);
    before
        .iter()
        .flat_map(|statement| &statement.outputs)
        .filter(|value| read.contains(value))
        .copied()
        .collect()
}

/// Makes the statements read each of `new` in place of the same item of `old`.
pub fn replace(statements: &mut [Statement], old: &[ValueId], new: &[ValueId]) {
    let replace_all = |values: &mut [ValueId]| {
        for value in values {
            *value = old
                .iter()
                .position(|other| other == value)
                .map_or(*value, |n| new[n]);
        }
    };
    for statement in statements {
        replace_all(&mut statement.inputs);
        for body in &mut statement.bodies {
            replace(&mut body.statements, old, new);
            replace_all(&mut body.results);
        }
    }
}

/// Whether it is a port whose split the engine expects, and no rule decides.
pub fn is_packed_port(op: &graph::Op) -> bool {
    matches!(op, graph::Op::Input(port) | graph::Op::Output(port) if !matches!(port, graph::Port::Tensor { .. }))
}

//! What a block computes: statements in order, each value assigned once.
//!
//! The containers are generic over the operation, so that the compiler can add its own.

use crate::fixed::{Fixed, Place};
use crate::ids::{AxisId, FunctionId, VariableId};
pub use crate::maths::{Math, Reduction};
use crate::primitive::{Call, Effect, Primitive, Reads};
use crate::source::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

#[derive(Clone, Debug)]
pub struct Value {
    /// What the author called it.
    pub name: Option<String>,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub element: Element,
    pub axes: Vec<AxisId>,
}

impl Type {
    pub fn has_tokens(&self) -> bool {
        self.axes.contains(&AxisId::TOKENS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// A float of the type that the model is run in.
    Narrow,
    /// An f32.
    Wide,
    /// An index into an embedding: a token's id, or its position.
    TokenId,
    /// The keys and values of every token so far.
    Cache,
}

impl Element {
    pub(crate) fn of_floats(is_wide: bool) -> Self {
        if is_wide { Self::Wide } else { Self::Narrow }
    }
}

/// The body of a function, of a loop, or of an arm of an `if`.
#[derive(Clone, Debug)]
pub struct Body<O = Op> {
    pub parameters: Vec<ValueId>,
    pub statements: Vec<Statement<O>>,
    pub results: Vec<ValueId>,
}

impl<O> Body<O> {
    /// Every statement, at any depth.
    pub fn walk(&self) -> Vec<&Statement<O>> {
        self.statements.iter().flat_map(Statement::walk).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Statement<O = Op> {
    pub op: O,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// They may also read any value that is defined before the statement.
    pub bodies: Vec<Body<O>>,
    pub origin: Origin,
}

impl<O> Statement<O> {
    /// This statement, and every one in its bodies.
    pub fn walk(&self) -> Vec<&Statement<O>> {
        [self]
            .into_iter()
            .chain(self.bodies.iter().flat_map(Body::walk))
            .collect()
    }
}

impl Statement {
    pub fn gives_output(&self) -> bool {
        self.walk().iter().any(|it| matches!(it.op, Op::Output(_)))
    }
}

/// Where a statement came from.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// For inlined code, the outermost call.
    pub span: Span,
    /// The function or block that this call inlined.
    pub inlined: Option<String>,
    /// The inlined layer whose result this statement gives.
    pub ends: Option<Place>,
    pub fusion: Fusion,
    /// Whether it is under `@overlap`.
    pub overlaps: bool,
    /// The argument of the innermost `@tune` that it is under.
    pub strategy: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fusion {
    #[default]
    Automatic,
    /// Under the `@fuse` at this place. The number tells apart the copies that inlining makes.
    Required(Span, usize),
    /// Under the `@nofuse` at this place.
    Forbidden(Span),
}

impl Fusion {
    pub fn is_allowed(self) -> bool {
        !matches!(self, Fusion::Forbidden(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// A float without axes. It is made for one use, just before it.
    Scalar(Fixed),
    Weight(Place),
    /// Pointwise. One input has all the result's axes, and the others are broadcast by name.
    Math(Math),
    Reduce(Reduction, Vec<AxisId>),
    Linear(Place),
    Primitive(Call),
    Input(Port),
    Output(Port),
    Call(Place, FunctionId),
    /// From rows and their gates to the weighted sum of so many experts of a list.
    Route(Place, FunctionId, Fixed),
    /// Calls a layer of an `extern` block.
    Extern(Place),
    /// Two bodies, whose results become the outputs.
    If(Fixed),
    /// One body. The inputs are its first parameters, and its results are the next.
    For(Loop),
}

impl Op {
    /// Whether it is pointwise or row maths, an operand of that, or a choice between such.
    pub(crate) fn is_maths(&self) -> bool {
        matches!(
            self,
            Op::Scalar(_) | Op::Weight(_) | Op::Math(_) | Op::Reduce(..) | Op::If(_)
        )
    }

    /// Its call, if it is this primitive.
    pub fn as_call(&self, primitive: &Primitive) -> Option<&Call> {
        match self {
            Op::Primitive(call) if call.primitive == primitive => Some(call),
            _ => None,
        }
    }

    /// Not counting its bodies or its callee.
    pub fn reads(&self) -> Reads {
        match self {
            Op::Scalar(_) | Op::Math(_) | Op::Reduce(..) | Op::Linear(_) => Reads::AnyRow,
            Op::Call(..) | Op::If(_) | Op::For(_) => Reads::AnyRow,
            Op::Input(Port::DraftState) | Op::Output(Port::DraftState) => Reads::Sequence,
            Op::Weight(_) | Op::Input(_) | Op::Output(_) => Reads::OwnRow,
            // Groups of attention DP exchange rows for their experts, so each must have as many.
            Op::Route(..) | Op::Extern(_) => Reads::Sequence,
            Op::Primitive(call) => call.primitive.reads,
        }
    }

    /// Not counting its bodies or its callee.
    pub fn effect(&self) -> Option<Effect> {
        match self {
            Op::Primitive(call) => call.primitive.effect,
            Op::Output(Port::DraftState) => Some(Effect::State),
            Op::Output(_) => Some(Effect::Output),
            Op::Scalar(_)
            | Op::Weight(_)
            | Op::Math(_)
            | Op::Reduce(..)
            | Op::Linear(_)
            | Op::Input(_)
            | Op::Call(..)
            | Op::Route(..)
            | Op::Extern(_)
            | Op::If(_)
            | Op::For(_) => None,
        }
    }
}

/// An input or a result of an entry.
#[derive(Clone, Debug, PartialEq)]
pub enum Port {
    TokenIds,
    Logits,
    /// What an entry hands to the draft that follows it.
    DraftState,
    /// A tensor of the caller's, with the axes of each dimension as the caller holds it.
    Tensor {
        name: String,
        stored: Vec<Vec<AxisId>>,
        /// Every element of an input that the caller leaves out.
        default: Option<Fixed>,
    },
}

impl Port {
    pub fn name(&self) -> &str {
        match self {
            Port::TokenIds => "ids",
            Port::Logits => "logits",
            Port::DraftState => "state",
            Port::Tensor { name, .. } => name,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    pub variable: VariableId,
    pub over: Sequence,
    /// The `@pipeline` hint.
    pub pipeline: Option<Span>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sequence {
    Layers(Place),
    Range(Fixed, Fixed),
}

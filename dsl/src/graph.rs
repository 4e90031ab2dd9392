//! What a block computes: statements in order, each value assigned once.
//!
//! The containers are generic over the operation, so that the compiler can add its own.

use crate::fixed::Fixed;
use crate::model::{AxisId, FunctionId, Place, VariableId};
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
    /// Gives the axes the result's names.
    Relabel,
    /// Each token's position in its sequence, plus an offset.
    Positions(Fixed),
    /// Looks up token ids along this axis of a table.
    Embed(Place, AxisId),
    Linear(Place),
    /// Multiplies by a plain weight, summing over these axes. There is a separate product for each
    /// index of the other axes that the input shares with the weight.
    Product(Place, Vec<AxisId>),
    Rotate(Rotation),
    /// Appends keys and values to their sequences' state.
    Cache,
    /// Causal attention of queries to a cache.
    Attend(Box<Attention>),
    /// Attention of rotary queries, a cache of latents, and plain queries. The layer expands a
    /// latent into keys and values, and the setting is the scale.
    AttendLatent(Place, Option<Fixed>),
    /// Attention of queries to all the keys and values of their sample, with this scale.
    AttendAll(Option<Fixed>),
    /// Rotates its first input by the coordinates in its second.
    RotateAt(Box<Turning>),
    /// Each element's index along an axis, which is the result's or a side of that grid.
    Position(AxisId),
    Zeros,
    /// One index of an axis, or one part of a joined token axis.
    Pick(AxisId, usize),
    /// The tokens of its inputs, one after the other.
    JoinTokens,
    /// Its inputs' rows, side by side.
    Merge,
    Input(Port),
    Output(Port),
    Convolve(Place),
    /// Of `x`, `dt`, `a_log`, `b`, `c` and `d`.
    Scan,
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
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    pub rope: Fixed,
    pub interleaved: Fixed,
    /// How many elements of each head turn, if the rope is not to say.
    pub width: Option<Fixed>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Turning {
    /// How many elements of a head each coordinate turns.
    pub widths: Fixed,
    pub theta: Fixed,
    pub interleaved: Fixed,
}

/// An input or the result of a diffusion model's entry.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    /// The axes of each dimension of the tensor as its caller holds it.
    pub stored: Vec<Vec<AxisId>>,
}

/// Each setting is of an optional kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub scale: Option<Fixed>,
    pub window: Option<Fixed>,
    pub soft_cap: Option<Fixed>,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    Sum,
    Max,
    /// Keeps its axes: 1 for the largest elements, else 0. A second input says how many.
    Top,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Math {
    Add,
    Subtract,
    Multiply,
    Divide,
    Negate,
    /// Changes only the element type.
    Cast,
    /// Comparisons give 1 or 0.
    Less,
    LessOrEqual,
    /// The second operand where the first is not 0, else the third.
    Where,
    Abs,
    Cos,
    Erf,
    Exp,
    Floor,
    Log,
    Max,
    Min,
    Pow,
    Rsqrt,
    Sin,
    Sqrt,
    Tanh,
}

impl Math {
    /// Those that are called by name.
    pub(crate) const FUNCTIONS: [Math; 14] = {
        use Math::*;
        [
            Where, Abs, Cos, Erf, Exp, Floor, Log, Max, Min, Pow, Rsqrt, Sin, Sqrt, Tanh,
        ]
    };

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn parameters(self) -> &'static [&'static str] {
        match self {
            Math::Where => &["condition", "a", "b"],
            Math::Max | Math::Min | Math::Pow => &["a", "b"],
            _ => &["x"],
        }
    }
}

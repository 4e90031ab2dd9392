//! The pointwise and row operations, of which fused kernels are made.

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

//! How a primitive describes itself. Sharding, printing and emission know nothing else of one.

use crate::fixed::{Fixed, Place};
use crate::ids::AxisId;

/// It has no defaults, so that a new primitive must answer each question.
#[derive(Debug)]
pub struct Primitive {
    /// The recorder's method, which takes the operands and then the settings. The IR shows it too.
    pub name: &'static str,
    pub operands: Operands,
    /// What generated code calls a result that has no name, or `None` for the name of its layer.
    pub result: Option<&'static str>,
    pub reads: Reads,
    pub effect: Option<Effect>,
    /// Whether it computes, so that a profile cites its line. The others make or rearrange a tensor.
    pub computes: bool,
    pub rule: fn(&Shapes) -> Rule,
}

impl PartialEq for Primitive {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

#[derive(Debug)]
pub enum Operands {
    Named(&'static [&'static str]),
    /// Any number, which the recorder gets as a slice.
    List,
}

/// What a row of the result depends on, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Reads {
    /// The same row of its operands, even where the rows are those of many experts.
    AnyRow,
    /// The same row, which is a token's.
    OwnRow,
    /// Other rows, or the row's place among them. No row may have been dropped before it.
    EveryRow,
    /// Also the sequences that the rows belong to, which only a packed batch has.
    Sequence,
}

/// Something that an operation does besides giving its outputs. No pass reorders effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Other ranks of the stage must take part.
    Collective,
    /// It talks to another stage, or decides which one this is.
    Pipeline,
    /// It writes the KV cache, or another state of a sequence.
    State,
    Output,
}

/// A sharding rule. Axes that it does not mention pass through: each rank works on its own run of them.
#[derive(Default)]
pub struct Rule {
    /// If these axes are split, the result is a partial sum.
    pub sums_over: Vec<AxisId>,
    /// If these axes are split, the result is the largest of the ranks' results.
    pub maximises_over: Vec<AxisId>,
    /// A value that is split along these axes is gathered first.
    pub needs_whole: Vec<AxisId>,
    /// Whether its weight goes from the summed axes to the result's, which are then different axes
    /// even if they have the same names.
    pub weight_has_sides: bool,
}

impl Rule {
    pub fn needing_whole(axes: impl IntoIterator<Item = AxisId>) -> Self {
        Self {
            needs_whole: axes.into_iter().collect(),
            ..Self::default()
        }
    }

    /// The last axis of the result, and of every operand that is not optional, is the width of a head.
    pub fn whole_heads(shapes: &Shapes) -> Self {
        let named = match shapes.call.primitive.operands {
            Operands::Named(names) => &shapes.operands[..names.len()],
            Operands::List => &shapes.operands,
        };
        Self::needing_whole(
            named
                .iter()
                .chain([&shapes.result])
                .filter_map(|axes| axes.last().copied()),
        )
    }
}

/// One use of a primitive.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub primitive: &'static Primitive,
    pub settings: Vec<Setting>,
}

/// What a call says beside its tensors.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    /// A layer or a weight, whose split decides how the primitive runs.
    Layer(Place),
    /// By name. `None` is an optional one that was left out.
    Value(&'static str, Option<Fixed>),
    /// Rotary settings, and how many elements of a head they turn if that is not theirs to say.
    Rope(Fixed, Option<Fixed>),
    /// An optional tensor by name, with its index among the operands. It comes after those that are named.
    Tensor(&'static str, Option<usize>),
    /// Axes of which only the names matter.
    Over(Vec<AxisId>),
    /// One axis, whole.
    Axis(AxisId),
    /// Axes as this rank holds them in the result.
    Held(Vec<AxisId>),
}

impl Setting {
    /// Appends the tensor to the operands, if it is given.
    pub fn tensor<V: Copy>(name: &'static str, value: Option<V>, operands: &mut Vec<V>) -> Self {
        operands.extend(value);
        Self::Tensor(name, value.map(|_| operands.len() - 1))
    }
}

impl Call {
    pub fn layer(&self) -> Option<&Place> {
        self.settings.iter().find_map(|setting| match setting {
            Setting::Layer(place) => Some(place),
            _ => None,
        })
    }
}

/// The axes of a call's tensors, for its rule.
pub struct Shapes<'a> {
    pub call: &'a Call,
    pub operands: Vec<&'a [AxisId]>,
    pub result: &'a [AxisId],
    /// What its layer's weight takes in, if it has sides.
    pub layer_inputs: Vec<AxisId>,
}

impl Shapes<'_> {
    pub fn of(&self, operand: &str) -> &[AxisId] {
        let place = match self.call.primitive.operands {
            Operands::Named(names) => names.iter().position(|&name| name == operand),
            Operands::List => None,
        };
        self.operands[place.expect("a rule names its own operands")]
    }

    /// The operands', and then the result's.
    pub fn all(&self) -> impl Iterator<Item = &[AxisId]> {
        self.operands.iter().copied().chain([self.result])
    }

    /// Those that its settings name.
    pub fn named_axes(&self) -> Vec<AxisId> {
        let axes = self.call.settings.iter().flat_map(|setting| match setting {
            Setting::Over(axes) => axes.clone(),
            Setting::Axis(axis) => vec![*axis],
            _ => Vec::new(),
        });
        axes.collect()
    }
}

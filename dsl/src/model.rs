//! A checked model: names resolved, axes agreed, generic blocks instantiated, functions inlined.

use std::collections::HashMap;
use std::ops::Index;

pub use crate::dimension::{Dimension, Factor};
use crate::fixed::{Fixed, Kind};
pub use crate::fixed::{Place, Step};
use crate::graph::{Body, Type, Value};
pub use crate::ids::{AxisId, BlockId, FieldId, FunctionId, VariableId};
pub use crate::limits::NESTED_AXES;
use crate::presets::{EntryPreset, Preset};
use crate::source::{Sources, Span};

#[derive(Debug, Default)]
pub struct Model {
    pub name: String,
    pub preset: &'static Preset,
    /// Each `model_type` or `_class_name` in the config of the checkpoints that it runs.
    pub model_types: Vec<String>,
    /// A default uses only the keys before it.
    pub keys: Vec<Key>,
    pub requirements: Vec<Fixed>,
    /// A size uses only the axes before it.
    pub axes: Vec<Axis>,
    /// The last axis of the values in a score function, if there is one.
    pub key_axis: Option<AxisId>,
    pub splits: Vec<Split>,
    /// The `@shard(auto)` hint.
    pub auto: Option<Span>,
    pub blocks: Vec<Block>,
    /// Callees come before their callers.
    pub functions: Vec<Function>,
    /// In the order of the preset's.
    pub entries: Vec<Entry>,
    pub schedule: Option<Schedule>,
    pub values: Vec<Value>,
    pub variables: Vec<String>,
    /// The list of layers that a loop's variable runs over.
    pub lists: HashMap<VariableId, FieldId>,
    pub sources: Sources,
}

/// A function that the runtime calls.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub preset: &'static EntryPreset,
    pub function: FunctionId,
    /// Where it gives its results.
    pub result: Span,
}

/// What the sampling loop's arguments mean for a model.
#[derive(Debug)]
pub struct Schedule {
    /// One for each of [`Self::ARGUMENTS`].
    pub variables: [VariableId; 4],
    pub lengths: Vec<(AxisId, Fixed)>,
    pub last_sigma: Option<Fixed>,
    pub mu: Option<Fixed>,
}

impl Schedule {
    pub const ARGUMENTS: [&str; 4] = ["steps", "height", "width", "frames"];
}

#[derive(Debug)]
pub struct Key {
    pub name: String,
    /// Its places in `config.json`, with dots between nested keys. The first that is present wins.
    pub at: Vec<String>,
    pub kind: Kind,
    /// The strings that it may hold; empty for any.
    pub choices: Vec<String>,
    /// For a rope, its base.
    pub default: Option<Fixed>,
    /// Whether it is a `bool?`, which reads a null as false.
    pub null_is_false: bool,
    pub span: Span,
}

#[derive(Debug)]
pub struct Axis {
    pub name: String,
    /// `None` when the inputs give it.
    pub size: Option<Fixed>,
    pub tokens: Option<Tokens>,
    pub span: Span,
}

/// An axis along the tokens of one sample.
#[derive(Clone, Debug, PartialEq)]
pub struct Tokens {
    pub makeup: Makeup,
    /// Whether it has `@shard(sp)`.
    pub is_split: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Makeup {
    Plain,
    /// So many times as long as another.
    Scaled(AxisId, usize),
    /// A token for each combination of these, the last running fastest.
    Grid(Vec<AxisId>),
    /// The tokens of these, one after the other.
    Joined(Vec<AxisId>),
}

/// Axes that one `@shard(tp)` deals out to the ranks, outermost first.
#[derive(Clone, Debug)]
pub struct Split {
    pub axes: Vec<AxisId>,
    pub span: Span,
}

/// A block with its axis and function arguments filled in.
#[derive(Debug)]
pub struct Block {
    pub name: String,
    /// The names of those arguments, which tell it from the block's other instances.
    pub arguments: Vec<String>,
    /// Its settings come first, in order.
    pub fields: Vec<Field>,
    pub pin: Option<Pin>,
    pub span: Span,
}

/// A `@collectives` hint: how many of each kind a block takes.
#[derive(Clone, Copy, Debug)]
pub struct Pin {
    pub all_reduces: usize,
    pub all_gathers: usize,
    pub span: Span,
}

/// A block's body, for inputs of particular types.
#[derive(Debug)]
pub struct Function {
    pub block: BlockId,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// The names that it may have in the checkpoint, below the block's own.
    pub at: Vec<String>,
    /// It exists only if this holds.
    pub when: Option<Fixed>,
    /// It is a list, with an item for each index.
    pub each: Option<Each>,
    pub contents: Contents,
    pub hint: Option<LayerHint>,
    /// Whether anything needs it. Fields that are used never hold each other in a cycle.
    pub used: bool,
    /// Whether it is a list of experts, which only `route` runs.
    pub routed: bool,
    pub span: Span,
}

/// Overrides the hints on axes for one field: only these axes of this side are split.
/// `@replicated` names none.
#[derive(Clone, Debug)]
pub struct LayerHint {
    pub side: Side,
    pub axes: Vec<AxisId>,
    pub span: Span,
}

/// An embedding goes from its vocabulary to its width, and a plain weight has only `To`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    From,
    To,
}

#[derive(Clone, Debug)]
pub struct Each {
    pub index: VariableId,
    pub start: Fixed,
    pub end: Fixed,
}

#[derive(Clone, Debug)]
pub enum Contents {
    Setting(Kind),
    Weight {
        shape: Vec<Dimension>,
        wide: bool,
    },
    Linear {
        from: Dimension,
        to: Dimension,
        bias: Fixed,
        /// Its weight is stored `[from, to]`.
        transposed: bool,
        /// The tensor that holds it for every expert, where a checkpoint stacks them.
        stacked: Option<String>,
        tie: Option<Box<Tie>>,
    },
    Embedding {
        vocab: AxisId,
        width: Vec<AxisId>,
    },
    CausalConv {
        channels: Dimension,
        taps: Fixed,
        bias: Fixed,
    },
    Conv2d {
        from: Vec<AxisId>,
        to: Vec<AxisId>,
        size: Fixed,
        bias: Fixed,
    },
    Block {
        block: BlockId,
        settings: Vec<Fixed>,
    },
    Extern(Box<Extern>),
}

/// A layer of an `extern` block, which the user implements.
#[derive(Clone, Debug)]
pub struct Extern {
    pub name: String,
    pub axes: Vec<Dimension>,
    pub settings: Vec<Fixed>,
    pub inputs: Vec<(String, Type)>,
    pub results: Vec<Type>,
    /// Given a run of these axes, it gives that run of its result.
    pub passes: Vec<AxisId>,
    /// Given a run of these axes, it gives one term of its result.
    pub sums: Vec<AxisId>,
    /// Its other axes.
    pub needs_whole: Vec<AxisId>,
    pub span: Span,
}

impl Contents {
    /// The axes on one side of its weight. A setting or a block has none, and an `extern` block
    /// those that it can be split along.
    pub fn side(&self, side: Side) -> Dimension {
        match (self, side) {
            (Self::Linear { from, .. }, Side::From) => from.clone(),
            (Self::Linear { to, .. }, Side::To) => to.clone(),
            (Self::Embedding { vocab, .. }, Side::From) => Dimension::of(&[*vocab]),
            (Self::Embedding { width, .. }, Side::To) => Dimension::of(width),
            (Self::CausalConv { channels, .. }, Side::To) => channels.clone(),
            (Self::Conv2d { from, .. }, Side::From) => Dimension::of(from),
            (Self::Conv2d { to, .. }, Side::To) => Dimension::of(to),
            (Self::Weight { shape, .. }, Side::To) => Dimension::product(shape.clone()),
            (Self::Extern(layer), Side::To) => {
                Dimension::of(&[&layer.passes[..], &layer.sums].concat())
            }
            _ => Dimension::default(),
        }
    }

    pub fn is_joined(&self) -> bool {
        self.side(Side::From).is_joined() || self.side(Side::To).is_joined()
    }
}

/// A linear layer's use of an embedding's weight.
#[derive(Clone, Debug)]
pub struct Tie {
    /// An earlier field of the same block.
    pub embedding: usize,
    pub when: Option<Fixed>,
}

impl Model {
    /// The field that a place ends in.
    pub fn field_at(&self, place: &Place) -> FieldId {
        let last = place.steps.iter().rev().find_map(|step| match *step {
            Step::Field(block, index) => Some(FieldId(block, index)),
            _ => None,
        });
        last.or_else(|| Some(self.lists[&place.root?]))
            .expect("a place has a root or a step")
    }

    /// The model's own block, and then each that a used layer leads to. Others have only been checked.
    pub fn reached_blocks(&self) -> Vec<BlockId> {
        let (mut blocks, mut next) = (vec![self.functions[self.entries[0].function.0].block], 0);
        while let Some(&block) = blocks.get(next) {
            for field in self[block].fields.iter().filter(|field| field.used) {
                if let Contents::Block { block, .. } = field.contents
                    && !blocks.contains(&block)
                {
                    blocks.push(block);
                }
            }
            next += 1;
        }
        blocks
    }

    /// The layers of `extern` blocks that the model uses.
    pub fn externs(&self) -> impl Iterator<Item = &Extern> {
        let fields = self
            .reached_blocks()
            .into_iter()
            .flat_map(|block| &self[block].fields);
        fields.filter_map(|field| match &field.contents {
            Contents::Extern(layer) if field.used => Some(&**layer),
            _ => None,
        })
    }

    /// The axes that number a tensor's rows, which come first, and those of a row.
    pub fn rows_and_columns<'a>(&self, axes: &'a [AxisId]) -> (&'a [AxisId], &'a [AxisId]) {
        let rows = axes.iter().take_while(|&&axis| self[axis].size.is_none());
        axes.split_at(rows.count())
    }

    /// The one token axis that a tensor of a dense model may have.
    pub fn token_axis(&self, axes: &[AxisId]) -> Option<AxisId> {
        axes.iter()
            .copied()
            .find(|&axis| self[axis].tokens.is_some())
    }

    /// Axes as `[tokens, hidden]`.
    pub fn show_axes(&self, axes: &[AxisId]) -> String {
        let names: Vec<_> = axes.iter().map(|&axis| self[axis].name.as_str()).collect();
        format!("[{}]", names.join(", "))
    }
}

impl Index<AxisId> for Model {
    type Output = Axis;

    fn index(&self, axis: AxisId) -> &Axis {
        &self.axes[axis.0]
    }
}

impl Index<BlockId> for Model {
    type Output = Block;

    fn index(&self, block: BlockId) -> &Block {
        &self.blocks[block.0]
    }
}

impl Index<FieldId> for Model {
    type Output = Field;

    fn index(&self, FieldId(block, index): FieldId) -> &Field {
        &self[block].fields[index]
    }
}

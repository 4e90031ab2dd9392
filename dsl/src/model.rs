//! A checked model: names resolved, axes agreed, generic blocks instantiated, functions inlined.

use std::ops::Index;

use crate::fixed::{Fixed, Kind};
use crate::graph::{Body, Value};
use crate::source::{Sources, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AxisId(pub usize);

impl AxisId {
    /// The packed tokens of every sequence in a step.
    pub const TOKENS: AxisId = AxisId(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub usize);

/// The variable of a loop or of a list of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VariableId(pub usize);

#[derive(Debug, Default)]
pub struct Model {
    pub name: String,
    /// The `model_type` in the config of the checkpoints that it runs.
    pub model_type: String,
    /// A default uses only the keys before it.
    pub keys: Vec<Key>,
    pub requirements: Vec<Fixed>,
    /// A size uses only the axes before it.
    pub axes: Vec<Axis>,
    pub splits: Vec<Split>,
    pub blocks: Vec<Block>,
    /// Callees come before their callers.
    pub functions: Vec<Function>,
    /// From token ids to logits.
    pub entry: FunctionId,
    pub values: Vec<Value>,
    pub variables: Vec<String>,
    pub sources: Sources,
}

#[derive(Debug)]
pub struct Key {
    pub name: String,
    pub kind: Kind,
    /// The strings that it may hold; empty for any.
    pub choices: Vec<String>,
    pub default: Option<Fixed>,
}

#[derive(Debug)]
pub struct Axis {
    pub name: String,
    /// `None` when the inputs give it.
    pub size: Option<Fixed>,
    /// An index into [`Model::splits`].
    pub split: Option<usize>,
    pub span: Span,
}

/// Axes that one `@shard(tp)` deals out to the ranks, outermost first.
#[derive(Debug)]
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
    /// Its name in the checkpoint, below the block's own.
    pub at: String,
    /// It exists only if this holds.
    pub when: Option<Fixed>,
    /// It is a list, with an item for each index.
    pub each: Option<Each>,
    pub contents: Contents,
    /// Whether anything needs it. Fields that are used never hold each other in a cycle.
    pub used: bool,
    pub span: Span,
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
    /// The axes of each stored dimension.
    Weight {
        shape: Vec<Vec<AxisId>>,
        wide: bool,
    },
    Linear {
        from: Vec<AxisId>,
        to: Vec<AxisId>,
        bias: Fixed,
        tie: Option<Tie>,
    },
    Embedding {
        vocab: AxisId,
        width: Vec<AxisId>,
    },
    Block {
        block: BlockId,
        settings: Vec<Fixed>,
    },
}

/// A linear layer's use of an embedding's weight.
#[derive(Clone, Debug)]
pub struct Tie {
    /// An earlier field of the same block.
    pub embedding: usize,
    pub when: Option<Fixed>,
}

/// A way to a field, from the function's own block or from a loop's layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub root: Option<VariableId>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Field(BlockId, usize),
    Item(Fixed),
}

impl Place {
    pub(crate) fn then(&self, step: Step) -> Place {
        Place {
            root: self.root,
            steps: [self.steps.as_slice(), &[step]].concat(),
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.steps
            .iter()
            .map(|step| {
                if let Step::Item(index) = step {
                    index.size
                } else {
                    0
                }
            })
            .sum()
    }

    pub fn show(&self, model: &Model) -> String {
        let mut text = self
            .root
            .map(|root| model.variables[root.0].clone())
            .unwrap_or_default();
        for step in &self.steps {
            text += &match step {
                Step::Field(block, field) => format!(".{}", model[*block].fields[*field].name),
                Step::Item(index) => format!("[{}]", index.show(model)),
            };
        }
        text.trim_start_matches('.').to_owned()
    }
}

impl Model {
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

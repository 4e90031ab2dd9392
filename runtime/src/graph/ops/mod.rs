//! The operations of a record. Each has a file here, with the recorder methods that add it.

mod attention;
mod causal_conv;
mod collective;
mod combine;
mod concat;
mod conv2d;
mod custom;
mod delta_scan;
mod dense_attention;
mod draft;
mod embed;
mod exchange;
mod input;
mod kv_cache;
mod latent_attention;
mod lookup;
mod matmul;
mod moe;
mod packing;
mod permute;
mod pipeline;
mod pooling;
mod positions;
mod quantize;
mod region;
mod rotary;
mod routing;
mod select_rows;
mod selective_scan;
mod top_keys;

use crate::graph::{BufferId, CacheId, Call, Cost, Record, StepSize};

pub(crate) use self::attention::{Attend, DenseKeys, ExpandedKeys, Keys, LatentKeys, Shaping};
pub use self::attention::{Attention, Mask, Softmax};
pub(crate) use self::causal_conv::CausalConv1d;
pub(crate) use self::combine::Combine;
pub(crate) use self::concat::{Arrange, Stack};
pub(crate) use self::conv2d::{Convolution, Upsample};
pub(crate) use self::custom::Custom;
pub use self::custom::{CustomCall, CustomKernel, CustomOperands, CustomTactic, Sequence};
pub(crate) use self::delta_scan::DeltaScan;
pub(crate) use self::draft::{LoadHidden, SaveHidden};
pub(crate) use self::embed::{Embed, Ids};
pub(crate) use self::exchange::{AllToAll, Exchange};
pub(crate) use self::input::{HostInput, InputSource, Port};
pub use self::kv_cache::Cache;
pub(crate) use self::kv_cache::{CacheShape, GatherKv, KvWrite};
pub(crate) use self::lookup::Lookup;
pub(crate) use self::matmul::Matmul;
pub use self::moe::Routed;
pub(crate) use self::moe::Within;
pub(crate) use self::packing::{PACKED_TILE_ROWS, PackingFact};
pub(crate) use self::permute::Permute;
pub(crate) use self::pipeline::Crossing;
pub use self::pipeline::Stage;
pub(crate) use self::pooling::{AlongTokens, Pooled, ReduceTokens};
pub(crate) use self::positions::{Positions, TokenFact};
pub(crate) use self::quantize::{QuantizeInput, QuantizedInput, QuantizedRows};
pub(crate) use self::region::{FusedStage, Operand, Region, Storage};
pub(crate) use self::rotary::{Angles, Frequencies, RopeTables, Rotary};
pub(crate) use self::routing::{Dispatch, GroupedMatmul, Routing};
pub(crate) use self::select_rows::SelectRows;
pub(crate) use self::selective_scan::SelectiveScan;
pub(crate) use self::top_keys::TopKeys;

/// What passes, `plan` and the back ends may know of any operation. No method has a default, so a new
/// operation cannot be taken for a harmless one.
pub(crate) trait Operation {
    fn reads(&self) -> Vec<BufferId>;
    fn writes(&self) -> Vec<BufferId>;
    fn effect(&self) -> Effect;
    fn cost(&self, record: &Record, step: StepSize) -> Cost;
    fn calls(&self, record: &Record) -> Vec<Call>;
}

/// What an operation touches beside its buffers and weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    ReadsCache(CacheId),
    /// The same positions with the same values, however often it runs.
    WritesCache(CacheId),
    /// It uses what outlasts the step, such as a recurrent state.
    State,
    /// Other ranks wait for it.
    Communication,
}

impl Effect {
    /// Whether the operation may be dropped if nothing reads its results.
    pub fn is_removable(self) -> bool {
        match self {
            Self::None | Self::ReadsCache(_) => true,
            Self::WritesCache(_) | Self::State | Self::Communication => false,
        }
    }

    /// Whether one rank may run the operation again, as tuning does.
    pub fn is_repeatable(self) -> bool {
        match self {
            Self::None | Self::ReadsCache(_) | Self::WritesCache(_) => true,
            Self::State | Self::Communication => false,
        }
    }
}

/// Defines `Op` and `with_op!` from one list. `$d` is a dollar sign, for the inner macro's use.
macro_rules! ops {
    ($d:tt $($variant:ident($op:ty),)*) => {
        /// Every `out` is a whole, dense buffer. The inputs of matmuls and of attention have the run's
        /// type; the `out` of a matmul may be f32.
        #[derive(Clone, Debug)]
        pub(crate) enum Op {
            $($variant($op),)*
        }

        /// Evaluates `body` with the operation's own struct. This is how a back end calls its trait, so
        /// an operation that it lacks does not compile.
        macro_rules! with_op {
            ($d op:expr, |$d inner:ident| $d body:expr) => {
                match $d op {
                    $(Op::$variant($d inner) => $d body,)*
                }
            };
        }
        pub(crate) use with_op;
    };
}

ops! { $
    Embed(Embed),
    Matmul(Matmul),
    Quantize(QuantizeInput),
    Permute(Permute),
    Dispatch(Dispatch),
    Experts(GroupedMatmul),
    Fused(Region),
    Rotary(Rotary),
    KvWrite(KvWrite),
    GatherKv(GatherKv),
    Attend(Attend),
    CausalConv1d(CausalConv1d),
    SelectiveScan(SelectiveScan),
    DeltaScan(DeltaScan),
    TopKeys(TopKeys),
    Convolution(Convolution),
    Upsample(Upsample),
    ReduceTokens(ReduceTokens),
    Positions(Positions),
    Lookup(Lookup),
    SaveHidden(SaveHidden),
    LoadHidden(LoadHidden),
    SelectRows(SelectRows),
    Custom(Custom),
    Arrange(Arrange),
    Stack(Stack),
    HostInput(HostInput),
    Exchange(Exchange),
    AllToAll(AllToAll),
}

impl Op {
    pub fn reads(&self) -> Vec<BufferId> {
        with_op!(self, |op| op.reads())
    }

    pub fn writes(&self) -> Vec<BufferId> {
        with_op!(self, |op| op.writes())
    }

    pub fn effect(&self) -> Effect {
        with_op!(self, |op| op.effect())
    }

    pub fn cost(&self, record: &Record, step: StepSize) -> Cost {
        with_op!(self, |op| op.cost(record, step))
    }

    pub fn calls(&self, record: &Record) -> Vec<Call> {
        with_op!(self, |op| op.calls(record))
    }
}

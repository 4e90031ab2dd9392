//! The primitives that a model calls by name. A file has all that the compiler knows of one: its
//! parameters, the check of their axes, and the [`Primitive`](crate::primitive::Primitive) that it becomes.

mod attention;
mod delta_scan;
mod latent_attention;
mod lookup;
mod matmul;
mod pooling;
mod positions;
mod rope;
mod route;
mod selective_scan;
mod shapes;
mod top_keys;
mod upsample;

pub use attention::CACHE;
pub use rope::ROTATE;

pub use crate::check::EMBED;
use crate::check::Function;

pub(crate) static FUNCTIONS: &[Function] = &[
    attention::CAUSAL,
    attention::BIDIRECTIONAL,
    delta_scan::FUNCTION,
    latent_attention::FUNCTION,
    lookup::FUNCTION,
    lookup::TENSOR,
    matmul::FUNCTION,
    pooling::RUNNING_SUM,
    pooling::MOST_TOKENS,
    positions::OF_TOKENS,
    positions::ALONG_AXIS,
    rope::BY_POSITION,
    rope::BY_COORDINATES,
    route::FUNCTION,
    selective_scan::FUNCTION,
    shapes::ZEROS,
    shapes::UNSTACK,
    top_keys::FUNCTION,
    upsample::FUNCTION,
];

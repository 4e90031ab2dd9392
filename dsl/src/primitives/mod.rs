//! The primitives that a model calls by name. A file has all that the compiler knows of one: its
//! parameters, the check of their axes, and the [`Primitive`](crate::primitive::Primitive) that it becomes.

mod attention;
mod latent_attention;
mod matmul;
mod positions;
mod rope;
mod route;
mod selective_scan;
mod shapes;

pub use attention::CACHE;
pub use rope::ROTATE;

pub use crate::check::EMBED;
use crate::check::Function;

pub(crate) static FUNCTIONS: &[Function] = &[
    attention::CAUSAL,
    attention::BIDIRECTIONAL,
    latent_attention::FUNCTION,
    matmul::FUNCTION,
    positions::OF_TOKENS,
    positions::ALONG_AXIS,
    rope::BY_POSITION,
    rope::BY_COORDINATES,
    route::FUNCTION,
    selective_scan::FUNCTION,
    shapes::ZEROS,
    shapes::UNSTACK,
];

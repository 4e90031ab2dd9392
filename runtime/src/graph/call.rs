//! What an operation is called in `plan`, in a profile and in a printed record.

use std::fmt;

use serde::Serialize;

use super::weight_buffer::WeightBuffer;
use crate::core::{Layout, Tiled};
use crate::graph::quantization::Quantized;

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Call {
    /// The linear layers that run as one matmul.
    #[serde(rename = "product")]
    Matmul {
        layers: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        quantized: Option<Packing>,
    },
    /// The same layers of the experts that tokens chose.
    Experts {
        layers: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        quantized: Option<Packing>,
    },
    /// Quantises the input of a matmul.
    Quantize {
        format: String,
        /// Whether the launch also stores it unquantised, as for a router.
        keeps_input: bool,
    },
    /// A fused region, and the `.model` line that it comes from.
    Region {
        name: &'static str,
        origin: &'static str,
    },
    /// `bytes` is the size of the whole sum, of all that is gathered, or of what the rank sends.
    Exchange {
        collective: Collective,
        bytes: usize,
        /// Whether it is between the groups of attention DP or of sp, and not within one.
        across_groups: bool,
    },
    /// Any operation that has only a name to show.
    #[serde(untagged)]
    Named { kind: &'static str },
}

impl Call {
    pub(crate) fn named(kind: &'static str) -> Self {
        Self::Named { kind }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Matmul { layers, .. } => f.write_str(&layers.join(" | ")),
            Self::Experts { layers, .. } => write!(f, "experts' {}", layers.join(" | ")),
            Self::Quantize { format, .. } => write!(f, "quantize to {format}"),
            Self::Exchange {
                collective,
                across_groups,
                ..
            } => {
                let among = if *across_groups { " across groups" } else { "" };
                write!(f, "{collective}{among}")
            }
            Self::Region { name, .. } | Self::Named { kind: name } => f.write_str(name),
        }
    }
}

/// How a rank holds quantised weights.
#[derive(Debug, PartialEq, Serialize)]
pub struct Packing {
    pub format: String,
    /// What is done with a slice that does not fall on the format's blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slower_path: Option<String>,
}

impl Packing {
    pub(crate) fn of(weight_buffer: &WeightBuffer) -> Option<Self> {
        let Quantized { scheme, layout, .. } = weight_buffer.quantized?;
        let format = scheme.format;
        let repeated = |rows, columns| format!("scales repeated for blocks of {rows} x {columns}");
        let slower_path = match layout {
            None => Some(format!("expanded to {} while loading", weight_buffer.dtype)),
            Some(Layout::Packed(packed)) => (packed.block_rows < format.block_rows())
                .then(|| repeated(packed.block_rows, format.block_columns())),
            Some(Layout::Tiled(tiled)) if tiled.width > weight_buffer.width => Some(format!(
                "groups padded from {} columns to {}",
                weight_buffer.width, tiled.width
            )),
            Some(Layout::Tiled(tiled)) => (tiled.block_columns
                < format.block_columns().min(Tiled::COLUMNS))
            .then(|| repeated(1, tiled.block_columns)),
        };
        Some(Self {
            format: format.to_string(),
            slower_path,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Send,
    Receive,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

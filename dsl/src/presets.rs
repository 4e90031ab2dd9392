//! The kinds of model. Each is only a way of batching, and the entries that the runtime will call.

use crate::graph::Port;

#[derive(Debug)]
pub struct Preset {
    /// As on the `model` line.
    pub name: &'static str,
    pub batching: Batching,
    /// Every model has the first.
    pub entries: &'static [EntryPreset],
    /// How to write them.
    pub(crate) help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Batching {
    /// Along `tokens` lie the new tokens of all the sequences in a step, which the engine schedules.
    Packed,
    /// Along `batch` lie samples, each with its own token axes, which a runner takes whole.
    Dense,
    /// The same to a model, but with one token axis. A runner packs samples of any lengths along it.
    Ragged,
}

#[derive(Debug)]
pub struct EntryPreset {
    pub name: &'static str,
    pub ports: Ports,
}

#[derive(Debug)]
pub enum Ports {
    /// Its parameters and its results stand for these, in order.
    Fixed {
        inputs: &'static [Port],
        results: &'static [Port],
    },
    /// It declares the names and shapes of its tensors.
    Declared {
        result: &'static str,
        /// The inputs that the runtime gives it.
        given: &'static [Given],
        has_schedule: bool,
    },
}

#[derive(Debug)]
pub enum Given {
    /// With the axes of the result.
    LikeResult(&'static str),
    /// `[batch, text]`, for the model's one token axis.
    TokenIds(&'static str),
    /// An f32 for each sample.
    Scalar {
        name: &'static str,
        is_required: bool,
    },
}

const fn giving_a_sample(name: &'static str) -> EntryPreset {
    let ports = Ports::Declared {
        result: "sample",
        given: &[],
        has_schedule: false,
    };
    EntryPreset { name, ports }
}

pub static PRESETS: [Preset; 4] = [
    Preset {
        name: "causal_lm",
        batching: Batching::Packed,
        entries: &[
            // The model's own block. It gives a state only if there is a draft.
            EntryPreset {
                name: "forward",
                ports: Ports::Fixed {
                    inputs: &[Port::TokenIds],
                    results: &[Port::Logits, Port::DraftState],
                },
            },
            EntryPreset {
                name: "draft",
                ports: Ports::Fixed {
                    inputs: &[Port::TokenIds, Port::DraftState],
                    results: &[Port::Logits, Port::DraftState],
                },
            },
        ],
        help: "write `entry draft(next_ids: [tokens], state: [tokens, hidden]) { .. }`",
    },
    Preset {
        name: "diffusion",
        batching: Batching::Dense,
        entries: &[
            giving_a_sample("forward"),
            EntryPreset {
                name: "velocity",
                ports: Ports::Declared {
                    result: "sample",
                    given: &[
                        Given::LikeResult("latents"),
                        Given::Scalar {
                            name: "timestep",
                            is_required: true,
                        },
                        Given::Scalar {
                            name: "guidance",
                            is_required: false,
                        },
                    ],
                    has_schedule: true,
                },
            },
        ],
        help: "a `diffusion` model has an `entry forward`, and for `denoise` an `entry velocity`",
    },
    Preset {
        name: "encoder",
        batching: Batching::Ragged,
        entries: &[EntryPreset {
            name: "forward",
            ports: Ports::Declared {
                result: "last_hidden_state",
                given: &[Given::TokenIds("input_ids")],
                has_schedule: false,
            },
        }],
        help: "write `entry forward(input_ids: [batch, text]) -> [batch, text, hidden] { .. }`",
    },
    Preset {
        name: "vae",
        batching: Batching::Dense,
        entries: &[giving_a_sample("forward"), giving_a_sample("decode")],
        help: "a `vae` model has an `entry forward`, and for a pipeline an `entry decode`",
    },
];

impl Preset {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        PRESETS.iter().find(|preset| preset.name == name)
    }
}

/// For a file that names no model.
impl Default for &'static Preset {
    fn default() -> Self {
        &PRESETS[0]
    }
}

impl Batching {
    /// The name of every tensor's first axis.
    pub fn axis(self) -> &'static str {
        match self {
            Self::Packed => "tokens",
            Self::Dense | Self::Ragged => "batch",
        }
    }
}

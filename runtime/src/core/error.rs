use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of anything in shardwright that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The message always names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing or damaged, or holds something that is not implemented.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// The model cannot be built with these sizes or this mapping.
    #[error("{0}")]
    Model(String),
    /// A prompt, a sampling setting or an option is out of range.
    #[error("{0}")]
    Request(String),
    /// A download failed.
    #[error("{0}")]
    Hub(String),
    /// A library is missing, memory ran out, or the device failed.
    #[error("{0}")]
    Device(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File {
            path: path.to_owned(),
            cause: cause.to_string(),
        }
    }

    /// A model's sizes come from its config, so that is the file to name when they do not work.
    pub(crate) fn sized_by(self, config: &Path) -> Self {
        match self {
            Self::Model(cause) => Self::file(config, cause),
            other => other,
        }
    }
}

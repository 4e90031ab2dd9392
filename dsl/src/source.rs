//! The text of a model's files, and places in it.

use std::ops::Range;
use std::path::{Path, PathBuf};

/// A range of bytes in one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub(crate) file: usize,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
    pub(crate) fn to(self, last: Span) -> Span {
        Span {
            end: last.end,
            ..self
        }
    }

    pub(crate) fn contains(self, other: Span) -> bool {
        self.file == other.file && self.start <= other.start && other.end <= self.end
    }

    #[doc(hidden)]
    pub fn is_in_library(self) -> bool {
        self.file == Sources::LIBRARY
    }

    /// Whether it is in the file that was named, rather than in one that this imports.
    #[doc(hidden)]
    pub fn is_in_own_file(self) -> bool {
        self.file == Sources::OWN
    }
}

#[derive(Clone, Debug)]
pub(crate) struct File {
    pub path: PathBuf,
    pub text: String,
}

/// Every file that was read for one model.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub(crate) files: Vec<File>,
}

impl Sources {
    /// The standard library is always read first.
    pub(crate) const LIBRARY: usize = 0;
    pub(crate) const OWN: usize = 1;

    pub(crate) fn add(&mut self, path: &Path, text: &str) -> usize {
        let text = text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        self.files.push(File {
            path: path.to_owned(),
            text,
        });
        self.files.len() - 1
    }

    pub(crate) fn find(&self, path: &Path) -> Option<usize> {
        self.files.iter().position(|file| file.path == path)
    }

    /// The model's own file, then its imports.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files
            .iter()
            .skip(Self::OWN)
            .map(|file| file.path.as_path())
    }

    /// A place's file, that file's text without carriage returns, and its bytes in that text.
    #[doc(hidden)]
    pub fn locate(&self, span: Span) -> (&Path, &str, Range<usize>) {
        let file = &self.files[span.file];
        (&file.path, &file.text, span.start..span.end)
    }

    /// A place as `llama.model:33`. It leaves out the folder, so that output is the same anywhere.
    pub fn cite(&self, span: Span) -> String {
        let file = &self.files[span.file];
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        let line = file.text[..span.start].matches('\n').count() + 1;
        format!("{}:{line}", name.escape_debug())
    }
}

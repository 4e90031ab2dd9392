//! Errors and warnings in a model, and how they are shown.

use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::limits;
use crate::source::{Sources, Span};

/// One mistake in a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Diagnostic {
    pub message: String,
    /// `None` if the model's own file could not be read.
    pub span: Option<Span>,
    pub label: String,
    pub related: Vec<(Span, String)>,
    pub help: Option<String>,
    /// Whether the model compiles in spite of it.
    pub is_warning: bool,
}

impl Diagnostic {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self {
            span: Some(span),
            ..Self::unplaced(message)
        }
    }

    pub fn warning(span: Span, message: impl Into<String>) -> Self {
        Self {
            is_warning: true,
            ..Self::new(span, message)
        }
    }

    pub(crate) fn unplaced(message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            message,
            span: None,
            label: String::new(),
            related: Vec::new(),
            help: None,
            is_warning: false,
        }
    }

    /// For a mistake that was found in the part of a file that starts at `offset`.
    pub(crate) fn moved(mut self, offset: usize) -> Self {
        let related = self.related.iter_mut().map(|(span, _)| span);
        for span in self.span.iter_mut().chain(related) {
            span.start += offset;
            span.end += offset;
        }
        self
    }

    /// Adds words under the place of the mistake.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self {
            label: label.into(),
            ..self
        }
    }

    /// Points at another place that explains the mistake.
    pub fn related(mut self, span: Span, label: impl Into<String>) -> Self {
        self.related.push((span, label.into()));
        self
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self {
            help: Some(help.into()),
            ..self
        }
    }

    /// Suggests the candidate that `name` is most likely a misspelling of, if there is one.
    pub(crate) fn suggest<'a>(self, name: &str, among: impl IntoIterator<Item = &'a str>) -> Self {
        let lowered = name.to_lowercase();
        let nearest = among
            .into_iter()
            .filter(|candidate| candidate.len().abs_diff(name.len()) <= name.len().div_ceil(3))
            .map(|candidate| {
                (
                    strsim::osa_distance(&lowered, &candidate.to_lowercase()),
                    candidate,
                )
            })
            .filter(|&(distance, _)| distance <= name.len().div_ceil(3) && distance < name.len())
            .min();
        match nearest {
            Some((_, candidate)) => self.help(format!("did you mean `{candidate}`?")),
            None => self,
        }
    }

    fn report<'a>(&'a self, sources: &'a Sources) -> Group<'a> {
        let primary = self
            .span
            .map(|span| (AnnotationKind::Primary, span, &self.label));
        let related = self
            .related
            .iter()
            .map(|(span, text)| (AnnotationKind::Context, *span, text));
        let mut snippets: Vec<(usize, Vec<_>)> = Vec::new();
        for (kind, span, label) in primary.into_iter().chain(related) {
            let label = Some(label).filter(|label| !label.is_empty());
            let mark = kind.span(span.start..span.end).label(label);
            match snippets.iter_mut().find(|(file, _)| *file == span.file) {
                Some((_, marks)) => marks.push(mark),
                None => snippets.push((span.file, vec![mark])),
            }
        }
        let snippets = snippets.into_iter().map(|(file, marks)| {
            let file = &sources.files[file];
            Snippet::source(&file.text)
                .path(file.path.to_string_lossy())
                .annotations(marks)
        });
        let level = match self.is_warning {
            true => Level::WARNING,
            false => Level::ERROR,
        };
        Group::with_title(level.primary_title(&self.message))
            .elements(snippets)
            .elements(self.help.iter().map(|help| Level::HELP.message(help)))
    }
}

/// Everything that is wrong with a model. It displays with source excerpts, as rustc's errors do.
#[derive(Clone, Debug)]
pub struct Diagnostics {
    sources: Sources,
    errors: Vec<Diagnostic>,
}

impl Diagnostics {
    pub fn new(sources: Sources, mut errors: Vec<Diagnostic>) -> Self {
        // Generic code is checked once for each use, and may fail in the same way each time.
        errors.sort_by(|a, b| (a.span, &a.message).cmp(&(b.span, &b.message)));
        errors.dedup_by(|a, b| (a.span, &a.message) == (b.span, &b.message));
        errors.truncate(limits::ERRORS);
        Self { sources, errors }
    }

    /// The files that were read before the errors stopped the compiler.
    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// In the order of the source.
    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.errors.iter()
    }

    /// Each as text that starts with `error: ` or `warning: `, in the order of the source.
    pub fn render(&self, colour: bool) -> Vec<String> {
        let renderer = if colour {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        self.errors
            .iter()
            .map(|error| renderer.render(&[error.report(&self.sources)]))
            .collect()
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.render(false).join("\n\n"))
    }
}

impl std::error::Error for Diagnostics {}

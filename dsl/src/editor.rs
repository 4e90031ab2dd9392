//! What an editor asks about one file: where a name is declared, and which values it stands for.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use crate::graph::{Statement, ValueId};
use crate::model::{BlockId, FieldId, Function, Model};
use crate::parse::outline::{Global, Mention, Source};
use crate::source::{Sources, Span};
use crate::{Diagnostics, check, limits, load};

/// A file, which need not name a model, and its imports.
pub struct Document {
    pub checked: Result<Model, Diagnostics>,
}

/// A name, at one place in a document.
pub struct Name {
    pub span: Span,
    /// `None` if it is built in, or unknown.
    pub declaration: Option<Span>,
    /// The layers or weights that it declares or refers to, in each instance of its block.
    pub fields: Vec<FieldId>,
    /// Whether the values are what calling it gives.
    pub is_called: bool,
    /// Its value, or the parts of a joined one, for each way in which its block is used.
    pub values: Vec<Vec<ValueId>>,
}

impl Model {
    /// False for a document without a `model` line, which cannot be compiled.
    pub fn has_entry(&self) -> bool {
        !self.name.is_empty()
    }
}

impl Document {
    pub fn open(path: &Path, read: impl Fn(&Path) -> io::Result<String> + Sync) -> Self {
        Self {
            checked: crate::load_and_check(path, &read, check::part::check),
        }
    }

    pub fn sources(&self) -> &Sources {
        match &self.checked {
            Ok(model) => &model.sources,
            Err(errors) => errors.sources(),
        }
    }

    /// The text in which offsets count. It has no byte-order mark, and `\n` for `\r\n`.
    pub fn text(&self) -> &str {
        let file = self.sources().files.get(Sources::OWN);
        file.map_or("", |file| &file.text)
    }

    /// The name that holds an offset or ends at it, in the document or in one of its imports.
    pub fn name_at(&self, path: &Path, offset: usize) -> Option<Name> {
        crate::with_stack(|| {
            let file = self.sources().find(path)?;
            let outline = self.sources().outline(file)?;
            let mut mentions = outline.mentions.iter();
            let mention = mentions.find(|at| (at.span.start..=at.span.end).contains(&offset))?;
            let declaration = (mention.local)
                .or_else(|| self.global(file, mention.name))
                .or_else(|| self.global(Sources::LIBRARY, mention.name));
            let model = self.checked.as_ref().ok();
            Some(Name {
                span: mention.span,
                declaration,
                fields: (model.zip(mention.local))
                    .map_or(Vec::new(), |(model, local)| fields(model, local)),
                is_called: matches!(mention.source, Some(Source::Call(_))),
                values: model.map_or(Vec::new(), |model| {
                    let each = model.functions.iter();
                    let each = each.map(|function| values(model, function, mention));
                    each.filter(|parts| !parts.is_empty()).collect()
                }),
            })
        })
    }

    /// Follows a top-level name through the imports, which may be in a cycle.
    fn global(&self, mut file: usize, name: &str) -> Option<Span> {
        let sources = self.sources();
        for _ in 0..limits::FILES {
            let path = match sources.outline(file)?.globals.get(name)? {
                Global::Here(span) => return Some(*span),
                Global::Imported(parts) => {
                    load::imported_path(&sources.files[file].path, parts.iter().copied())
                }
            };
            file = sources.find(&path)?;
        }
        None
    }
}

fn fields(model: &Model, declaration: Span) -> Vec<FieldId> {
    let blocks = model.blocks.iter().enumerate();
    let ids =
        blocks.flat_map(|(n, block)| (0..block.fields.len()).map(move |i| FieldId(BlockId(n), i)));
    // The span of a choice of layers runs on from its name.
    ids.filter(|&id| model[id].span.to(declaration) == declaration)
        .collect()
}

fn values(model: &Model, function: &Function, mention: &Mention) -> Vec<ValueId> {
    let named = |values: &[ValueId]| {
        let has_name =
            |value: &ValueId| model.values[value.0].name.as_deref() == Some(mention.name);
        Vec::from_iter(values.iter().copied().filter(has_name))
    };
    match mention.source {
        Some(Source::Parameter) if mention.item.contains(model[function.block].span) => {
            named(&function.body.parameters)
        }
        Some(Source::Call(call)) => results(function, |span| {
            span.start == call.start && call.contains(span)
        }),
        Some(Source::Only(statement)) => results(function, |span| statement.contains(span)),
        Some(Source::Among(statement)) => {
            named(&results(function, |span| statement.contains(span)))
        }
        _ => Vec::new(),
    }
}

/// What the statements from some part of the source make, and do not use up themselves.
fn results(function: &Function, is_from: impl Fn(Span) -> bool) -> Vec<ValueId> {
    let mut statements = function.body.walk();
    statements.retain(|statement| is_from(statement.origin.span));
    let mut used = HashSet::<&ValueId>::new();
    for Statement { inputs, bodies, .. } in &statements {
        used.extend(inputs);
        let inner = bodies.iter().flat_map(|body| body.walk());
        used.extend(inner.flat_map(|statement| &statement.outputs));
    }
    let made = statements.iter().flat_map(|statement| &statement.outputs);
    made.filter(|value| !used.contains(value))
        .copied()
        .collect()
}

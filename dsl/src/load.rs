//! Reads and parses a model's file, its imports and the standard library.

use std::io;
use std::path::{Path, PathBuf};

use crate::diagnostic::Diagnostic;
use crate::source::{Sources, Span};
use crate::{ast, limits, parse};

const LIBRARY: &str = include_str!("../std/std.model");

pub type Resolver<'a> = &'a (dyn Fn(&Path) -> io::Result<String> + Sync);

/// A parsed file.
pub struct Module {
    pub file: usize,
    pub syntax: ast::File,
    /// The file that each of its imports names.
    pub imports: Vec<usize>,
}

/// Returns the standard library first, the model's own file last, and each file after its imports.
pub fn load(
    path: &Path,
    read: Resolver,
    sources: &mut Sources,
) -> Result<Vec<Module>, Vec<Diagnostic>> {
    let mut loader = Loader {
        read,
        sources,
        modules: Vec::new(),
        open: Vec::new(),
        errors: Vec::new(),
    };
    loader.parse(Path::new("<std>"), LIBRARY);
    loader.read(path, None);
    if loader.errors.is_empty() {
        Ok(loader.modules)
    } else {
        Err(loader.errors)
    }
}

/// The file that `import a.b.{..}` in `from` names.
pub fn imported_path<'a>(from: &Path, parts: impl IntoIterator<Item = &'a str>) -> PathBuf {
    let relative = PathBuf::from_iter(parts);
    from.with_file_name(relative).with_extension("model")
}

pub fn too_large(path: &Path) -> String {
    let limit = limits::FILE_BYTES / 1024;
    format!("`{}` is larger than {limit} KiB", path.display())
}

struct Loader<'a> {
    read: Resolver<'a>,
    sources: &'a mut Sources,
    modules: Vec<Module>,
    /// The files whose imports are being read.
    open: Vec<usize>,
    errors: Vec<Diagnostic>,
}

impl Loader<'_> {
    fn read(&mut self, path: &Path, import: Option<Span>) -> Option<usize> {
        let shown = path.display();
        let message = match self.sources.find(path) {
            Some(file) if self.open.contains(&file) => {
                format!("`{shown}` imports itself through this import")
            }
            Some(file) => return Some(file),
            None if self.sources.files.len() > limits::FILES => {
                format!("a model has at most {} files", limits::FILES)
            }
            None => match (self.read)(path) {
                Ok(text) if text.len() <= limits::FILE_BYTES => {
                    return Some(self.parse(path, &text));
                }
                Ok(_) => too_large(path),
                Err(error) => format!("cannot read `{shown}`: {error}"),
            },
        };
        self.errors.push(Diagnostic {
            span: import,
            ..Diagnostic::unplaced(message)
        });
        None
    }

    fn parse(&mut self, path: &Path, text: &str) -> usize {
        let file = self.sources.add(path, text);
        match parse::recover::parse_all(file, &self.sources.files[file].text) {
            Ok(syntax) => {
                self.open.push(file);
                let imports = syntax
                    .imports
                    .iter()
                    .filter_map(|import| self.import(path, import))
                    .collect();
                self.open.pop();
                self.modules.push(Module {
                    file,
                    syntax,
                    imports,
                });
            }
            Err(errors) => self.errors.extend(errors),
        }
        file
    }

    fn import(&mut self, from: &Path, import: &ast::Import) -> Option<usize> {
        let parts = import.path.iter().map(|part| part.text.as_str());
        let span = import.path.iter().map(|part| part.span).reduce(Span::to);
        self.read(&imported_path(from, parts), span)
    }
}

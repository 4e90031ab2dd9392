//! What a name means, and why one that cannot be found is missing.

use super::item::Item;
use super::{Checker, Outcome, Reported};
use crate::ast::{Body, Expr, ExprForm, Name, StatementForm};
use crate::diagnostic::Diagnostic;
use crate::source::Sources;

/// What the place of a name calls for, which narrows the suggestions.
#[derive(Clone, Copy)]
pub enum Sought {
    Value,
    Axis,
    Block,
    Callee,
}

/// What people bring from PyTorch, Python and Rust, and how the language says it.
const FOREIGN: [(&str, &str); 14] = [
    (
        "scaled_dot_product_attention",
        "attention is `causal_attention(q, k, v)`, or `attention(q, k, v)` outside a `causal_lm`",
    ),
    (
        "apply_rotary_pos_emb",
        "rotary positions are `rotate(x, rope)`",
    ),
    (
        "arange position_ids",
        "each token's position is `position(tokens)`",
    ),
    ("cat concat join", "`a | b` joins tensors"),
    (
        "chunk split",
        "declare a joined axis, as in `Linear[hidden -> inner | inner]`, and write `let a, b = ..`",
    ),
    (
        "flatten permute reshape transpose view",
        "axes go by name: declare a layer with the ones you need, as in `Linear[hidden -> heads, dim]`",
    ),
    ("einsum matmul", "a matmul with a weight is `linear(x, w)`"),
    (
        "Conv1D",
        "this is `Linear[from -> to](bias: true, transposed: true)`",
    ),
    (
        "Dropout dropout",
        "dropout does nothing at inference, so leave it out",
    ),
    (
        "gather scatter topk",
        "`lookup(table, axis, index)` reads by index; `top(x, axis, k)` is 1 for the largest elements, and 0 for the rest",
    ),
    ("ModuleList", "a list of layers is `[Block; count]`"),
    (
        "batch seq seq_len",
        "the one axis `tokens` holds every sequence of a batch",
    ),
    ("null", "an absent value is `none`"),
    ("return", "the last expression of a body is its result"),
];

impl Checker<'_> {
    /// What a name means at the top level of a file.
    pub(super) fn global(&self, file: usize, name: &str) -> Option<Item> {
        let mut files = [file, Sources::LIBRARY].into_iter();
        let defined = files.find_map(|file| self.globals.get(&file)?.get(name));
        defined
            .map(|(item, _)| item.clone())
            .or_else(|| match (name, self.batching) {
                ("batch" | "tokens", Some(batching)) if name != batching.axis() => None,
                ("batch", _) => self.builtin("tokens"),
                _ => self.builtin(name),
            })
    }

    pub(super) fn lookup(&mut self, name: &Name, sought: Sought) -> Outcome<Item> {
        let local = self
            .frame
            .bindings
            .iter()
            .rfind(|(bound, _)| *bound == name.text);
        let found = local.map(|(_, item)| item.clone());
        match found.or_else(|| self.global(self.frame.file, &name.text)) {
            Some(Item::Failed) => Err(Reported),
            Some(item) => Ok(item),
            None => self.fail(self.unknown(name, sought)),
        }
    }

    fn unknown(&self, name: &Name, sought: Sought) -> Diagnostic {
        let text = name.text.as_str();
        let error = Diagnostic::new(name.span, format!("cannot find `{text}`"));
        let is_among = |words: &str| words.split(' ').any(|word| word == text);
        let local = self
            .calls
            .last()
            .and_then(|&(n, _)| declaration(&self.definitions[n].body, text));
        let files = self.globals.values();
        let elsewhere = files.filter_map(|names| Some(names.get(text)?.1)).min();
        if let Some(local) = local.filter(|local| local.span > name.span) {
            error
                .related(local.span, "it is declared only here")
                .help("move the declaration up")
        } else if let Some(local) = local.filter(|_| self.draft.entry.is_some()) {
            let help =
                "an `entry` runs by itself, so it sees its block's layers but not its tensors";
            error.related(local.span, "it is declared here").help(help)
        } else if let Some(local) = local {
            let help = "a name lasts from the end of its declaration to the end of its braces";
            error.related(local.span, "it is declared here").help(help)
        } else if let Some(later) = self.upcoming.iter().find(|later| later.text == text) {
            let help =
                "a default uses only the keys above it, and a size only keys and the axes above it";
            error
                .related(later.span, "it is declared only here")
                .help(help)
        } else if let Some(span) = elsewhere {
            let help = "a file sees only its own names, and those that it imports";
            error.related(span, "another file declares it").help(help)
        } else if is_among("tokens seq seq_len") && self.is_dense() {
            error.help("only a `causal_lm` has `tokens`; this model has `batch`, and declares its token axes: `axis text`")
        } else if let Some((_, help)) = FOREIGN.iter().find(|(words, _)| is_among(words)) {
            error.help(*help)
        } else {
            self.misspelt(error, text, sought)
        }
    }

    fn misspelt(&self, error: Diagnostic, text: &str, sought: Sought) -> Diagnostic {
        let builtins = self.builtins();
        let files = [self.frame.file, Sources::LIBRARY].map(|file| self.globals.get(&file));
        let globals = files
            .into_iter()
            .flatten()
            .flatten()
            .map(|(name, (item, _))| (name, item));
        let others = self
            .frame
            .bindings
            .iter()
            .chain(&builtins)
            .map(|(name, item)| (name, item));
        let fitting = globals
            .chain(others)
            .filter(|(_, item)| self.fits(item, sought));
        let mut known = Vec::from_iter(fitting.map(|(name, _)| name.as_str()));
        if let Sought::Value = sought {
            known.extend(["true", "false"]);
        }
        let error = match sought {
            // An undeclared `head_dim` is likelier to be a key than to mean the axis `dim`.
            Sought::Value if self.calls.is_empty() => {
                let help =
                    format!("to read it from `config.json`, write `config {{ {text}: int }}`");
                let is_key = |name: &&str| {
                    matches!(self.global(self.frame.file, name), Some(Item::Fixed(_)))
                };
                let keys = Vec::from_iter(known.iter().copied().filter(is_key));
                return suggest(error.help(help), text, &keys).suggest(text, known);
            }
            Sought::Axis => error.help(format!("declare it with `axis {text} = ..`")),
            Sought::Block => {
                error.help(format!("define `block {text}(..) {{ .. }}`, or import it"))
            }
            Sought::Value | Sought::Callee => error,
        };
        suggest(error, text, &known)
    }

    fn fits(&self, item: &Item, sought: Sought) -> bool {
        let is_block = match item {
            Item::Definition(n, _) => self.definitions[*n].is_block,
            other => matches!(other, Item::Builtin(builtin) if builtin.is_layer()),
        };
        match (sought, item) {
            (_, Item::Failed) => true,
            (Sought::Value, _) => !is_block,
            (Sought::Axis, _) => matches!(item, Item::Axes(_)),
            (Sought::Block, _) => is_block,
            (Sought::Callee, _) => {
                self.is_function(item) || matches!(item, Item::Layer(_) | Item::Either(..))
            }
        }
    }
}

/// Suggests a near spelling, or else a name with more or fewer words: `rms_norm_eps` for `eps`.
pub fn suggest(error: Diagnostic, name: &str, known: &[&str]) -> Diagnostic {
    let has_words = |long: &str, short: &str| {
        short.len() > 2
            && short
                .split('_')
                .all(|word| long.split('_').any(|other| other == word))
    };
    let relatives = known
        .iter()
        .filter(|other| has_words(other, name) || has_words(name, other));
    let error = match relatives.min_by_key(|other| (other.len().abs_diff(name.len()), **other)) {
        Some(other) => error.help(format!("did you mean `{other}`?")),
        None => error,
    };
    error.suggest(name, known.iter().copied())
}

/// The first place in a body that declares a name.
fn declaration<'a>(body: &'a Body, text: &str) -> Option<&'a Name> {
    let is_it = |name: &&Name| name.text == text;
    body.statements
        .iter()
        .find_map(|statement| match &statement.form {
            StatementForm::Layer { fields, .. } | StatementForm::Weight { fields, .. } => {
                fields.iter().map(|field| &field.name).find(is_it)
            }
            StatementForm::Let(names, _) => names.iter().find(is_it),
            StatementForm::Axis(name, _) => Some(name).filter(is_it),
            StatementForm::Prefix(_, inner) => declaration(inner, text),
            StatementForm::For(repeat) => declaration(&repeat.body, text),
            StatementForm::Value(Expr {
                form: ExprForm::If(_, then, otherwise),
                ..
            }) => declaration(then, text).or_else(|| declaration(otherwise.as_ref()?, text)),
            StatementForm::Assign(..) | StatementForm::Value(_) | StatementForm::Entry(_) => None,
        })
}

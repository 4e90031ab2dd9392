//! The names in a file, and what each refers to. This needs no types, so it also covers code that
//! is never run, and files that have mistakes other than in their syntax.

use std::collections::HashMap;
use std::rc::Rc;

use super::{Pair, Rule, all, find};
use crate::source::{Sources, Span};

#[derive(Default)]
pub struct Outline<'a> {
    pub globals: HashMap<&'a str, Global<'a>>,
    pub locals: Vec<Local<'a>>,
    /// Every name that is declared or used.
    pub mentions: Vec<Mention<'a>>,
    pub hints: Vec<Hint<'a>>,
}

#[derive(Clone)]
pub enum Global<'a> {
    Here(Span),
    /// From the file with this path.
    Imported(Rc<[&'a str]>),
}

pub struct Local<'a> {
    pub name: &'a str,
    pub span: Span,
    pub item: Span,
    /// The keyword that declares it, or nothing for a parameter or an index.
    pub keyword: &'static str,
    pub is_read: bool,
    /// Where it got its value, as the walk goes on.
    source: Option<Source>,
}

pub struct Mention<'a> {
    pub name: &'a str,
    pub span: Span,
    /// The top-level item that holds it.
    pub item: Span,
    /// The declaration, unless that is at the top level of some file.
    pub local: Option<Span>,
    pub source: Option<Source>,
}

/// What made the value that a name stands for.
#[derive(Clone, Copy)]
pub enum Source {
    Parameter,
    /// A `let` or an assignment with one name.
    Only(Span),
    /// One with several names, or a branch or loop that assigns to it.
    Among(Span),
    /// The name is being called.
    Call(Span),
}

pub struct Hint<'a> {
    pub name: &'a str,
    pub span: Span,
    pub item: Span,
}

impl Sources {
    /// The names in one of the files, if it parses.
    pub(crate) fn outline(&self, file: usize) -> Option<Outline<'_>> {
        let tree = super::recover::tree(file, &self.files.get(file)?.text)?;
        Some(outline(file, tree))
    }
}

fn outline(file: usize, tree: Pair<'_>) -> Outline<'_> {
    let mut walker = Walker::default();
    for item in all(&tree, Rule::item) {
        walker.item.file = file;
        walker.item = walker.span(&item);
        walker.scoped(|walker| walker.children(&item, &[]));
    }
    walker.outline
}

#[derive(Default)]
struct Walker<'a> {
    outline: Outline<'a>,
    item: Span,
    /// The locals in scope: in order, and for each name.
    scope: Vec<usize>,
    visible: HashMap<&'a str, Vec<usize>>,
    /// Each local that has been assigned to, and its source before that.
    assigned: Vec<(usize, Option<Source>)>,
}

/// The names at any depth in the children that come before the first `:` or `=`.
fn declared<'a>(pair: &Pair<'a>) -> Vec<Pair<'a>> {
    let inside = pair.clone().into_inner().flatten();
    let head = inside
        .take_while(|inner| !matches!(inner.as_rule(), Rule::colon | Rule::equals | Rule::values));
    head.filter(|inner| inner.as_rule() == Rule::name).collect()
}

impl<'a> Walker<'a> {
    fn walk(&mut self, pair: &Pair<'a>) {
        let name = find(pair, Rule::name);
        match pair.as_rule() {
            Rule::name => self.read(pair, None),
            Rule::path if let Some(name) = name => {
                let call = find(pair, Rule::arguments).map(|_| Source::Call(self.span(pair)));
                self.read(&name, call);
                self.children(pair, &[Rule::name]);
            }
            Rule::kind | Rule::label => {}
            Rule::hint => self.hint(pair),
            Rule::header => name.iter().for_each(|name| self.read(name, None)),
            Rule::import => {
                let path: Rc<[_]> = all(pair, Rule::name).map(|part| part.as_str()).collect();
                for name in all(pair, Rule::names).flat_map(|names| declared(&names)) {
                    self.define(&name, Global::Imported(path.clone()));
                }
            }
            Rule::keys => {
                for name in declared(pair) {
                    self.define(&name, Global::Here(self.span(&name)));
                }
                all(pair, Rule::expression).for_each(|default| self.walk(&default));
            }
            Rule::axis_size | Rule::block | Rule::external | Rule::function
                if let Some(name) = name =>
            {
                self.define(&name, Global::Here(self.span(&name)));
                self.children(pair, &[Rule::name]);
            }
            Rule::generics => self.declare(pair, "", None),
            Rule::parameter => {
                self.children(pair, &[Rule::name]);
                self.declare(pair, "", Some(Source::Parameter));
            }
            Rule::layer => self.fields(pair, "layer"),
            Rule::weight => self.fields(pair, "weight"),
            Rule::local_axis => {
                self.children(pair, &[Rule::name]);
                self.declare(pair, "axis", None);
            }
            Rule::entry => self.scoped(|this| this.children(pair, &[Rule::name])),
            Rule::binding => {
                self.children(pair, &[Rule::names]);
                self.declare(pair, "let", Some(self.source(pair)));
            }
            Rule::assignment => self.assignment(pair),
            Rule::prefix => all(pair, Rule::body).for_each(|body| self.children(&body, &[])),
            Rule::body => self.scoped(|this| this.children(pair, &[])),
            Rule::choice | Rule::guard => self.control(pair, |this| this.children(pair, &[])),
            Rule::repeat | Rule::layer_list => self.control(pair, |this| this.repeat(pair)),
            _ => self.children(pair, &[]),
        }
    }

    fn children(&mut self, pair: &Pair<'a>, except: &[Rule]) {
        for child in pair.clone().into_inner() {
            if !except.contains(&child.as_rule()) {
                self.walk(&child);
            }
        }
    }

    fn span(&self, pair: &Pair) -> Span {
        Span {
            file: self.item.file,
            start: pair.as_span().start(),
            end: pair.as_span().end(),
        }
    }

    fn hint(&mut self, pair: &Pair<'a>) {
        let name = pair.clone().into_inner().next().expect("a hint has a name");
        let last = find(pair, Rule::close_paren).unwrap_or_else(|| name.clone());
        self.outline.hints.push(Hint {
            name: name.as_str(),
            span: self.span(pair).to(self.span(&last)),
            item: self.item,
        });
    }

    fn fields(&mut self, pair: &Pair<'a>, keyword: &'static str) {
        // A guard with arms is the next statement, which sees the fields.
        let next = find(pair, Rule::guard).filter(|guard| find(guard, Rule::arms).is_some());
        match next {
            Some(_) => self.children(pair, &[Rule::fields, Rule::guard]),
            None => self.children(pair, &[Rule::fields]),
        }
        self.declare(pair, keyword, None);
        next.iter().for_each(|next| self.walk(next));
    }

    fn source(&self, statement: &Pair) -> Source {
        match declared(statement).len() {
            1 => Source::Only(self.span(statement)),
            _ => Source::Among(self.span(statement)),
        }
    }

    fn assignment(&mut self, pair: &Pair<'a>) {
        self.children(pair, &[Rule::names]);
        let source = self.source(pair);
        for name in declared(pair) {
            self.assign(&name, source);
            self.mention(&name, self.lookup(&name), None);
        }
    }

    fn assign(&mut self, name: &Pair, source: Source) {
        if let Some(local) = self.lookup(name) {
            let before = self.outline.locals[local].source.replace(source);
            self.assigned.push((local, before));
        }
    }

    fn repeat(&mut self, pair: &Pair<'a>) {
        all(pair, Rule::range).for_each(|range| self.walk(&range));
        // What the loop assigns to holds the last iteration's result when the next begins.
        let inside = pair.clone().into_inner().flatten();
        let assignments = inside.filter(|inner| inner.as_rule() == Rule::assignment);
        for name in assignments.flat_map(|assignment| declared(&assignment)) {
            self.assign(&name, Source::Among(self.span(pair)));
        }
        self.scoped(|this| {
            all(pair, Rule::name).for_each(|index| this.bind(&index, "", None));
            this.children(pair, &[Rule::name, Rule::range]);
        });
    }

    /// What `inner` declares ends with it, and the next arm does not see what it assigns.
    fn scoped(&mut self, inner: impl FnOnce(&mut Self)) {
        let (scope, assigned) = (self.scope.len(), self.assigned.len());
        inner(self);
        for local in self.scope.split_off(scope) {
            let name = self.outline.locals[local].name;
            self.visible.entry(name).or_default().pop();
        }
        for &(local, before) in self.assigned[assigned..].iter().rev() {
            self.outline.locals[local].source = before;
        }
    }

    /// After a branch or a loop, whatever it assigns to is its result.
    fn control(&mut self, pair: &Pair, inner: impl FnOnce(&mut Self)) {
        let (assigned, source) = (self.assigned.len(), Source::Among(self.span(pair)));
        inner(self);
        for &(local, _) in &self.assigned[assigned..] {
            self.outline.locals[local].source = Some(source);
        }
    }

    fn define(&mut self, name: &Pair<'a>, global: Global<'a>) {
        self.outline.globals.entry(name.as_str()).or_insert(global);
        self.mention(name, None, None);
    }

    fn declare(&mut self, pair: &Pair<'a>, keyword: &'static str, source: Option<Source>) {
        for name in declared(pair) {
            self.bind(&name, keyword, source);
        }
    }

    fn bind(&mut self, name: &Pair<'a>, keyword: &'static str, source: Option<Source>) {
        let local = self.outline.locals.len();
        self.outline.locals.push(Local {
            name: name.as_str(),
            span: self.span(name),
            item: self.item,
            keyword,
            is_read: false,
            source,
        });
        self.scope.push(local);
        self.visible.entry(name.as_str()).or_default().push(local);
        self.mention(name, Some(local), None);
    }

    fn lookup(&self, name: &Pair) -> Option<usize> {
        self.visible.get(name.as_str())?.last().copied()
    }

    fn read(&mut self, name: &Pair<'a>, call: Option<Source>) {
        let local = self.lookup(name);
        if let Some(local) = local {
            self.outline.locals[local].is_read = true;
        }
        self.mention(name, local, call);
    }

    fn mention(&mut self, name: &Pair<'a>, local: Option<usize>, call: Option<Source>) {
        let local = local.map(|local| &self.outline.locals[local]);
        self.outline.mentions.push(Mention {
            name: name.as_str(),
            span: self.span(name),
            item: self.item,
            local: local.map(|local| local.span),
            source: call.or(local.and_then(|local| local.source)),
        });
    }
}

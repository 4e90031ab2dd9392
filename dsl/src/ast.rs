//! A file as it was written.

use crate::fixed::{Literal, Operator};
use crate::source::Span;

/// An identifier, or the contents of a string.
#[derive(Clone, Debug)]
pub struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub struct File {
    pub headers: Vec<Header>,
    pub imports: Vec<Import>,
    pub config: Vec<ConfigItem>,
    /// From the first `config in "name"`.
    pub section: Option<Name>,
    pub axes: Vec<AxisItem>,
    pub definitions: Vec<Definition>,
}

/// `model Name: task for "model_type" | "another"`
#[derive(Debug)]
pub struct Header {
    pub hints: Vec<Hint>,
    pub name: Name,
    pub task: Name,
    pub model_types: Vec<Name>,
}

#[derive(Debug)]
pub struct Import {
    pub path: Vec<Name>,
    pub names: Vec<Name>,
}

#[derive(Debug)]
pub struct Hint {
    pub name: Name,
    pub arguments: Vec<HintArgument>,
    pub span: Span,
}

/// `name`, or `name: number`.
#[derive(Debug)]
pub struct HintArgument {
    pub name: Name,
    pub number: Option<Name>,
}

#[derive(Debug)]
pub enum ConfigItem {
    Keys {
        keys: Vec<Key>,
        kind: Kind,
        default: Option<Expr>,
        /// From `config in "name"`.
        section: Option<Name>,
    },
    Require(Expr),
}

#[derive(Debug)]
pub struct Key {
    pub name: Name,
    /// Where `config.json` may hold it, if not under its name.
    pub at: Vec<Name>,
}

/// The type of a config key or of a parameter that is no tensor.
#[derive(Clone, Debug)]
pub struct Kind {
    pub form: KindForm,
    pub optional: bool,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum KindForm {
    Named(Name),
    Choices(Vec<String>),
    /// The one value that the model implements.
    Only(Literal),
    List(Box<Kind>),
}

/// Axes that are declared together, outermost first.
#[derive(Debug)]
pub struct AxisItem {
    pub hints: Vec<Hint>,
    pub axes: Vec<(Name, Option<Expr>)>,
}

/// A `block`, an `extern block` or an `fn`.
#[derive(Debug)]
pub struct Definition {
    pub is_block: bool,
    pub hints: Vec<Hint>,
    pub name: Name,
    pub generics: Vec<Name>,
    /// What a block is given when it is declared as a layer.
    pub settings: Vec<Parameter>,
    /// What it is given when it is called.
    pub inputs: Vec<Parameter>,
    /// The results of an `extern` block, whose body is empty.
    pub external: Option<Vec<Shape>>,
    pub body: Body,
}

#[derive(Debug)]
pub struct Parameter {
    pub name: Name,
    pub annotation: Option<Annotation>,
    pub default: Option<Expr>,
}

#[derive(Clone, Debug)]
pub enum Annotation {
    Shape(Shape),
    Kind(Kind),
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub wide: bool,
    /// Whether it starts with `..`.
    pub open: bool,
    pub axes: Vec<AxisExpr>,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum AxisExpr {
    Named(Name),
    Product(Vec<AxisExpr>),
    Join(Vec<AxisExpr>),
    /// `out: hidden`, which lets a hint tell the two sides of a layer apart.
    Labelled(Name, Box<AxisExpr>),
}

#[derive(Debug)]
pub struct Body {
    pub statements: Vec<Statement>,
    pub span: Span,
}

#[derive(Debug)]
pub struct Statement {
    pub hints: Vec<Hint>,
    pub form: StatementForm,
    pub span: Span,
}

#[derive(Debug)]
pub enum StatementForm {
    Layer {
        fields: Vec<Field>,
        layer: Box<LayerType>,
        tie: Option<Name>,
        guard: Option<Expr>,
    },
    Weight {
        fields: Vec<Field>,
        shape: Shape,
        guard: Option<Expr>,
    },
    Prefix(Vec<Name>, Body),
    Axis(Name, AxisExpr),
    Entry(Entry),
    Let(Vec<Name>, Expr),
    Assign(Vec<Name>, Expr),
    For(Loop),
    Value(Expr),
}

/// Another way into the model's own block, with the same layers.
#[derive(Debug)]
pub struct Entry {
    pub name: Name,
    pub inputs: Vec<Parameter>,
    /// How a dense model's result is stored.
    pub result: Option<Shape>,
    pub body: Body,
}

#[derive(Debug)]
pub struct Field {
    pub name: Name,
    pub at: Vec<Name>,
}

#[derive(Debug)]
pub enum LayerType {
    One(Instance),
    List {
        item: Box<Instance>,
        index: Option<Name>,
        start: Option<Expr>,
        end: Expr,
    },
    Choice(Expr, Box<[Instance; 2]>),
}

/// `Name[axes -> axes](arguments)`
#[derive(Debug)]
pub struct Instance {
    pub name: Name,
    pub axes: Vec<AxisExpr>,
    pub to: Option<Vec<AxisExpr>>,
    pub arguments: Vec<Argument>,
    pub span: Span,
}

#[derive(Debug)]
pub struct Loop {
    pub variable: Name,
    /// A list of layers, or the start of a range.
    pub over: Expr,
    pub end: Option<Expr>,
    pub body: Body,
    /// Every name that the body assigns to, at any depth.
    pub assigned: Vec<Name>,
}

#[derive(Debug)]
pub struct Argument {
    pub label: Option<Name>,
    pub value: Expr,
}

#[derive(Debug)]
pub struct Expr {
    pub form: ExprForm,
    pub span: Span,
}

#[derive(Debug)]
pub enum ExprForm {
    Literal(Literal),
    Name(Name),
    Tuple(Vec<Expr>),
    List(Vec<Expr>),
    /// An item of a list, or a function with its axes.
    Subscript(Box<Expr>, Box<Expr>),
    Call(Box<Expr>, Vec<Argument>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Binary(Operator, Box<Expr>, Box<Expr>),
    Join(Vec<Expr>),
    Widen(Box<Expr>),
    Relabel(Box<Expr>, Shape),
    If(Box<Expr>, Body, Option<Body>),
    Hinted(Vec<Hint>, Box<Expr>),
}

//! Fixed values and places as Rust expressions. Integer arithmetic is checked, since a config may
//! hold anything.

use std::collections::HashMap;

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use shardwright_dsl::fixed::{Fixed, Kind, Literal, Operator, Term};
use shardwright_dsl::graph::Math;
use shardwright_dsl::model::{Place, Step, VariableId};

use super::{Emitter, ident};

/// Where an expression stands, which decides how it reaches keys, axes and settings.
#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    Config,
    Axes,
    /// In the attributes that load a block.
    Load,
    Forward,
}

pub struct Scope<'a> {
    pub emitter: &'a Emitter<'a>,
    pub site: Site,
    pub variables: HashMap<VariableId, Ident>,
}

// Precedences around those of the binary operators.
const LOOSEST: u8 = 0;
const CAST: u8 = 6;
const PREFIX: u8 = 7;
const ATOM: u8 = 8;

pub fn rust_type(kind: &Kind) -> String {
    match kind {
        Kind::Int => "i64".into(),
        Kind::Float => "f64".into(),
        Kind::Bool => "bool".into(),
        Kind::Text => "String".into(),
        Kind::Rope => "Rope".into(),
        Kind::Optional(kind) => format!("Option<{}>", rust_type(kind)),
        Kind::List(kind) => format!("Vec<{}>", rust_type(kind)),
    }
}

fn is_borrowed(kind: &Kind) -> bool {
    matches!(kind, Kind::Text | Kind::List(_))
}

pub fn tokens(text: &str) -> TokenStream {
    text.parse().expect("generated text is Rust")
}

impl<'a> Scope<'a> {
    pub fn new(emitter: &'a Emitter, site: Site) -> Self {
        Self {
            emitter,
            site,
            variables: HashMap::new(),
        }
    }

    /// A string is a `&str`, a rope or a list is a place or a reference, and an optional borrows.
    pub fn value(&self, fixed: &Fixed) -> TokenStream {
        self.tight(fixed, LOOSEST)
    }

    /// A value of the type that [`rust_type`] gives.
    pub fn owned(&self, fixed: &Fixed) -> TokenStream {
        let value = self.tight(fixed, ATOM);
        match (&fixed.kind, &fixed.term) {
            (_, Term::List | Term::Absent) => value,
            (Kind::Text, _) => quote!(#value.to_owned()),
            (Kind::Rope, _) => quote!(#value.clone()),
            (Kind::List(_), _) => quote!(#value.to_vec()),
            (Kind::Optional(inner), _) if **inner == Kind::Text => {
                quote!(#value.map(str::to_owned))
            }
            (Kind::Optional(inner), _) if is_borrowed(inner) => quote!(#value.map(<[_]>::to_vec)),
            _ => self.value(fixed),
        }
    }

    /// As [`Self::value`], but a rope is a `&Rope` and a list a slice.
    pub fn borrowed(&self, fixed: &Fixed) -> TokenStream {
        let value = self.value(fixed);
        match (&fixed.kind, &fixed.term) {
            (_, Term::If | Term::Unwrap) => value,
            (Kind::Rope, _) => quote!(&#value),
            (Kind::List(_), _) => quote!(#value.as_slice()),
            _ => value,
        }
    }

    pub fn as_f32(&self, fixed: &Fixed) -> TokenStream {
        if let Term::Literal(Literal::Float(value)) = fixed.term {
            return tokens(&format!("{:?}", value as f32).replace("inf", "f32::INFINITY"));
        }
        let value = self.tight(
            if fixed.term == Term::ToFloat {
                &fixed.operands[0]
            } else {
                fixed
            },
            CAST,
        );
        quote!(#value as f32)
    }

    /// In parentheses, if it binds less tightly than `precedence`.
    pub fn tight(&self, fixed: &Fixed, precedence: u8) -> TokenStream {
        let (value, own) = self.expression(fixed);
        if own < precedence {
            quote!((#value))
        } else {
            value
        }
    }

    pub fn receiver(&self, fixed: &Fixed) -> TokenStream {
        self.tight(fixed, ATOM)
    }

    fn expression(&self, fixed: &Fixed) -> (TokenStream, u8) {
        let Emitter {
            model, keys, axes, ..
        } = self.emitter;
        let operand = |n: usize, precedence| self.tight(&fixed.operands[n], precedence);
        let (first, shown) = (|| operand(0, ATOM), || fixed.show(model));
        let stored = |place: TokenStream| {
            let value = match &fixed.kind {
                Kind::Text => quote!(#place.as_str()),
                Kind::Optional(inner) if is_borrowed(inner) => quote!(#place.as_deref()),
                _ => place,
            };
            (value, ATOM)
        };
        let atom = match &fixed.term {
            Term::Literal(literal) => return self::literal(literal),
            Term::Key(key) => {
                let key = &keys[*key];
                return stored(if self.site == Site::Config {
                    quote!(#key)
                } else {
                    quote!(config.#key)
                });
            }
            Term::Setting(place) => return stored(self.place(place).0),
            Term::Variable(variable) => self.variables[variable].to_token_stream(),
            Term::Size(axis) => {
                let axis = &axes[axis.0];
                if self.site == Site::Axes {
                    quote!(#axis.size())
                } else {
                    quote!(axes.#axis.size())
                }
            }
            Term::Binary(operator) if fixed.kind == Kind::Int => {
                let name = match operator {
                    Operator::Add => "add",
                    Operator::Subtract => "sub",
                    Operator::Multiply => "mul",
                    Operator::Divide => "div",
                    _ => "rem",
                };
                let (method, a, b, shown) = (
                    format_ident!("checked_{name}"),
                    operand(0, LOOSEST),
                    operand(1, LOOSEST),
                    shown(),
                );
                quote!(checked(i64::#method(#a, #b), #shown)?)
            }
            Term::Binary(operator) => {
                let precedence = operator.precedence();
                // Rust reads `x as f64 < y` as the start of a generic type.
                let left = if *operator == Operator::Less {
                    PREFIX
                } else {
                    precedence + u8::from(operator.compares())
                };
                let (a, symbol, b) = (
                    operand(0, left),
                    tokens(operator.symbol()),
                    operand(1, precedence + 1),
                );
                return (quote!(#a #symbol #b), precedence);
            }
            Term::Math(math) => return self.math(*math, fixed),
            Term::Not if fixed.operands[0].term == Term::IsPresent => {
                let optional = self.receiver(&fixed.operands[0].operands[0]);
                quote!(#optional.is_none())
            }
            Term::Not => {
                let inner = operand(0, PREFIX);
                return (quote!(!#inner), PREFIX);
            }
            Term::ToFloat => {
                let inner = operand(0, CAST);
                return (quote!(#inner as f64), CAST);
            }
            Term::ToInt => {
                let inner = operand(0, CAST);
                return (quote!(#inner as i64), CAST);
            }
            // A list that an arm writes out would not outlive it.
            Term::If if writes_list(fixed) => {
                let (condition, [a, b]) = (
                    self.value(&fixed.operands[0]),
                    [1, 2].map(|n| self.owned(&fixed.operands[n])),
                );
                let view = match fixed.kind {
                    Kind::Optional(_) => quote!(as_deref),
                    _ => quote!(as_slice),
                };
                quote!((if #condition { #a } else { #b }).#view())
            }
            Term::If => {
                let [condition, a, b] = [0, 1, 2].map(|n| self.borrowed(&fixed.operands[n]));
                return (quote!(if #condition { #a } else { #b }), LOOSEST);
            }
            Term::Absent => quote!(None),
            Term::Present => {
                let inner = self.borrowed(&fixed.operands[0]);
                quote!(Some(#inner))
            }
            Term::IsPresent => {
                let optional = first();
                quote!(#optional.is_some())
            }
            Term::Unwrap => or_missing(first(), &shown()),
            Term::List => {
                let items = fixed.operands.iter().map(|item| self.owned(item));
                quote!(Vec::from([#(#items),*]))
            }
            Term::Item => {
                let item = self.item(first(), &fixed.operands[1], &shown());
                return if fixed.kind == Kind::Text {
                    stored(item)
                } else {
                    (quote!(*#item), PREFIX)
                };
            }
            Term::Contains => {
                let (list, item) = (first(), self.owned(&fixed.operands[1]));
                match self.expression(&fixed.operands[1]).1 {
                    PREFIX.. => quote!(#list.contains(&#item)),
                    _ => quote!(#list.contains(&(#item))),
                }
            }
            Term::Length => {
                let list = first();
                return (quote!(#list.len() as i64), CAST);
            }
        };
        (atom, ATOM)
    }

    fn math(&self, math: Math, fixed: &Fixed) -> (TokenStream, u8) {
        let operands = fixed.operands.iter().map(|operand| self.value(operand));
        let number = ident(&rust_type(&fixed.kind));
        let call = match (math, &fixed.kind) {
            (Math::Negate, Kind::Int) => {
                let shown = fixed.show(self.emitter.model);
                quote!(checked(i64::checked_neg(#(#operands)*), #shown)?)
            }
            (Math::Negate, _) => {
                let inner = self.tight(&fixed.operands[0], ATOM);
                return (quote!(-#inner), PREFIX);
            }
            (Math::Erf, _) => {
                let inner = self.as_f32(&fixed.operands[0]);
                quote!(f64::from(erf(#inner)))
            }
            (Math::Rsqrt, _) => quote!(f64::sqrt(#(#operands)*).recip()),
            _ => {
                let function = ident(&super::kernels::rust_function(math));
                quote!(#number::#function(#(#operands),*))
            }
        };
        (call, ATOM)
    }

    /// A reference to an item. A negative index wraps to one that is out of range.
    fn item(&self, list: TokenStream, index: &Fixed, shown: &str) -> TokenStream {
        let (position, cast) = (self.value(index), self.tight(index, CAST));
        let item = match index.term {
            Term::Literal(Literal::Int(0)) => quote!(#list.first()),
            Term::Literal(Literal::Int(1..=0x7fff_ffff)) => quote!(#list.get(#position)),
            Term::Literal(_) => quote!(#list.get(usize::MAX)),
            _ => quote!(#list.get(#cast as usize)),
        };
        or_missing(item, shown)
    }

    /// The expression, and whether it is already a reference.
    pub fn place(&self, place: &Place) -> (TokenStream, bool) {
        let Emitter { model, blocks, .. } = self.emitter;
        if let (Site::Load, Some(&Step::Field(block, field))) = (self.site, place.steps.last()) {
            return (blocks[&block].fields[field].to_token_stream(), false);
        }
        let mut path = (
            place
                .root
                .map_or(quote!(self), |root| self.variables[&root].to_token_stream()),
            true,
        );
        for step in &place.steps {
            let (parent, _) = path;
            path = match *step {
                Step::Item(ref index) => (self.item(parent, index, &place.show(model)), true),
                Step::Part(part) => {
                    let part = proc_macro2::Literal::usize_unsuffixed(part);
                    (quote!(#parent[#part]), false)
                }
                Step::Field(block, index) => {
                    let (name, field) =
                        (&blocks[&block].fields[index], &model[block].fields[index]);
                    match field.when {
                        Some(_) => (
                            or_missing(quote!(#parent.#name.as_ref()), &field.name),
                            true,
                        ),
                        None => (quote!(#parent.#name), false),
                    }
                }
            };
        }
        path
    }

    pub fn reference(&self, place: &Place) -> TokenStream {
        match self.place(place) {
            (reference, true) => reference,
            (place, false) => quote!(&#place),
        }
    }
}

fn or_missing(optional: TokenStream, what: &str) -> TokenStream {
    quote!(#optional.ok_or_else(|| missing(#what))?)
}

fn literal(literal: &Literal) -> (TokenStream, u8) {
    let text = match *literal {
        Literal::Text(ref text) => return (quote!(#text), ATOM),
        Literal::Bool(value) => value.to_string(),
        // Where nothing else gives an integer a type, Rust takes it to be an `i32`.
        Literal::Int(value) if i32::try_from(value).is_err() => format!("{value}_i64"),
        Literal::Int(value) => value.to_string(),
        Literal::Float(value) => format!("{value:?}").replace("inf", "f64::INFINITY"),
    };
    (
        tokens(&text),
        if text.starts_with('-') { PREFIX } else { ATOM },
    )
}

/// Whether its value may be a list that is written out.
fn writes_list(fixed: &Fixed) -> bool {
    match fixed.term {
        Term::If => fixed.operands[1..].iter().any(writes_list),
        Term::Present => writes_list(&fixed.operands[0]),
        ref term => *term == Term::List,
    }
}

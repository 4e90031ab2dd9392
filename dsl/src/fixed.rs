//! Values that are fixed once a checkpoint is loaded: config keys, sizes, and arithmetic on them.

use std::fmt;
use std::sync::Arc;

use crate::ids::{AxisId, BlockId, VariableId};
use crate::maths::Math;

#[derive(Clone, Debug, PartialEq)]
pub enum Literal {
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(String),
}

/// The type of a fixed value.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Int,
    Float,
    Bool,
    Text,
    Rope,
    Optional(Box<Kind>),
    List(Box<Kind>),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Kind::Int => f.write_str("int"),
            Kind::Float => f.write_str("float"),
            Kind::Bool => f.write_str("bool"),
            Kind::Text => f.write_str("string"),
            Kind::Rope => f.write_str("Rope"),
            Kind::Optional(kind) => write!(f, "{kind}?"),
            Kind::List(kind) => write!(f, "[{kind}]"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Operator {
    pub(crate) fn parse(symbol: &str) -> Option<Self> {
        use Operator::*;
        let logic = [
            Or,
            And,
            Equal,
            NotEqual,
            Less,
            LessOrEqual,
            Greater,
            GreaterOrEqual,
        ];
        let mut all = logic
            .into_iter()
            .chain([Add, Subtract, Multiply, Divide, Remainder]);
        all.find(|operator| operator.symbol() == symbol)
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Or => "||",
            Self::And => "&&",
            Self::Equal => "==",
            Self::NotEqual => "!=",
            Self::Less => "<",
            Self::LessOrEqual => "<=",
            Self::Greater => ">",
            Self::GreaterOrEqual => ">=",
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::Remainder => "%",
        }
    }

    /// Higher binds tighter.
    pub fn precedence(self) -> u8 {
        match self {
            Self::Or => 1,
            Self::And => 2,
            Self::Add | Self::Subtract => 4,
            Self::Multiply | Self::Divide | Self::Remainder => 5,
            _ => 3,
        }
    }

    pub fn compares(self) -> bool {
        self.precedence() == Self::Equal.precedence()
    }
}

/// A typed expression whose value is known at load time. Every conversion in it is explicit.
#[derive(Clone, Debug, PartialEq)]
pub struct Fixed {
    pub kind: Kind,
    pub term: Term,
    pub operands: Arc<[Fixed]>,
    /// Terms in the expression when it is written out.
    pub(crate) size: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Literal(Literal),
    /// An index into the model's keys.
    Key(usize),
    /// A block's setting.
    Setting(Place),
    Variable(VariableId),
    Size(AxisId),
    Binary(Operator),
    Math(Math),
    Not,
    ToFloat,
    /// Rounds towards zero.
    ToInt,
    /// The condition, then the two arms.
    If,
    Absent,
    Present,
    IsPresent,
    /// The value of an optional, or an error if it is absent.
    Unwrap,
    List,
    Item,
    Length,
    /// Of a list and an item.
    Contains,
}

impl Fixed {
    pub(crate) fn new(kind: Kind, term: Term, operands: impl Into<Arc<[Fixed]>>) -> Self {
        let operands = operands.into();
        let inside = match &term {
            Term::Setting(place) => place.size(),
            _ => operands.iter().map(|operand| operand.size).sum(),
        };
        Self {
            kind,
            term,
            operands,
            size: inside + 1,
        }
    }

    /// Its value, if it is `true` or `false` whatever the config says.
    pub(crate) fn as_bool(&self) -> Option<bool> {
        match self.term {
            Term::Literal(Literal::Bool(value)) => Some(value),
            _ => None,
        }
    }

    /// Whether this optional has a value.
    pub(crate) fn is_present(&self) -> Self {
        match self.term {
            Term::Absent => Literal::Bool(false).into(),
            _ => Self::new(Kind::Bool, Term::IsPresent, [self.clone()]),
        }
    }

    pub(crate) fn not(self) -> Self {
        use Operator::*;
        if let Some(value) = self.as_bool() {
            return Literal::Bool(!value).into();
        }
        let opposites = [
            (Equal, NotEqual),
            (Less, GreaterOrEqual),
            (Greater, LessOrEqual),
        ];
        let mut opposites = opposites.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        match opposites.find(|&(operator, _)| self.term == Term::Binary(operator)) {
            // A float may be NaN, for which neither comparison holds.
            Some((_, opposite)) if self.operands[0].kind != Kind::Float => Self {
                term: Term::Binary(opposite),
                ..self
            },
            _ if self.term == Term::Not => self.operands[0].clone(),
            _ => Self::new(Kind::Bool, Term::Not, [self]),
        }
    }

    /// The value of an optional, which fails the load if it is absent. Any other stays as it is.
    pub(crate) fn required(&self) -> Self {
        match &self.kind {
            Kind::Optional(inner) => self.convert(inner).unwrap_or_else(|| self.clone()),
            _ => self.clone(),
        }
    }

    /// Converts as the language does without being asked: an int to a float, a value to an optional
    /// and back.
    pub(crate) fn convert(&self, to: &Kind) -> Option<Self> {
        let wrap = |term, inner: Fixed| Some(Self::new(to.clone(), term, [inner]));
        match (&self.kind, to, &self.term) {
            (from, ..) if from == to => Some(self.clone()),
            (_, Kind::Optional(_), Term::Absent) => Some(Self::new(to.clone(), Term::Absent, [])),
            (_, _, Term::Absent) => None,
            (_, Kind::Float, Term::Literal(Literal::Int(n))) => {
                Some(Literal::Float(*n as f64).into())
            }
            (_, Kind::List(item), Term::List) => {
                let items =
                    Option::<Vec<_>>::from_iter(self.operands.iter().map(|it| it.convert(item)));
                Some(Self::new(to.clone(), Term::List, items?))
            }
            (Kind::Int, Kind::Float, _) => wrap(Term::ToFloat, self.clone()),
            (Kind::Optional(_), Kind::Optional(inner), _) => {
                let test = self.is_present();
                let arms = [
                    wrap(Term::Present, self.convert(inner)?)?,
                    Self::new(to.clone(), Term::Absent, []),
                ];
                Some(Self::new(
                    to.clone(),
                    Term::If,
                    [[test].as_slice(), &arms].concat(),
                ))
            }
            (Kind::Optional(inner), ..) => {
                Self::new(*inner.clone(), Term::Unwrap, [self.clone()]).convert(to)
            }
            (_, Kind::Optional(inner), _) => wrap(Term::Present, self.convert(inner)?),
            _ => None,
        }
    }

    pub(crate) fn mentions(&self, is_sought: fn(&Term) -> bool) -> bool {
        is_sought(&self.term) || self.operands.iter().any(|it| it.mentions(is_sought))
    }
}

impl From<Literal> for Fixed {
    fn from(literal: Literal) -> Self {
        let kind = match literal {
            Literal::Int(_) => Kind::Int,
            Literal::Float(_) => Kind::Float,
            Literal::Bool(_) => Kind::Bool,
            Literal::Text(_) => Kind::Text,
        };
        Self::new(kind, Term::Literal(literal), [])
    }
}

/// A way to a field, from the function's own block or from a loop's layer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub root: Option<VariableId>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Field(BlockId, usize),
    Item(Fixed),
    /// A part of a joined weight. A linear layer has one for each part of `from`, for each of `to`.
    Part(usize),
}

impl Place {
    pub(crate) fn then(&self, step: Step) -> Place {
        Place {
            root: self.root,
            steps: [self.steps.as_slice(), &[step]].concat(),
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.steps
            .iter()
            .map(|step| {
                if let Step::Item(index) = step {
                    index.size
                } else {
                    0
                }
            })
            .sum()
    }
}

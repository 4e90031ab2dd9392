//! Text to syntax tree: the items and statements of a file.

mod errors;
mod expression;
pub mod outline;
pub mod recover;
pub mod roles;

use pest::Parser as _;

use crate::ast::*;
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::source::Span;

#[derive(pest_derive::Parser)]
#[grammar = "grammar.pest"]
struct Grammar;

type Pair<'a> = pest::iterators::Pair<'a, Rule>;
type Parsed<T> = Result<T, Box<Diagnostic>>;

pub fn parse(file: usize, text: &str) -> Parsed<File> {
    errors::check_nesting(file, text)?;
    let mut pairs = Grammar::parse(Rule::file, text).map_err(|e| errors::explain(file, text, e))?;
    let parser = Parser { file };
    let is_long =
        |pair: &Pair| pair.as_rule() == Rule::name && pair.as_str().len() > limits::NAME_BYTES;
    if let Some(name) = pairs.clone().flatten().find(is_long) {
        return parser.fail(
            &name,
            format!("a name has at most {} letters", limits::NAME_BYTES),
        );
    }
    parser.file(&pairs.next().expect("a file was matched"))
}

fn all<'a>(pair: &Pair<'a>, rule: Rule) -> impl Iterator<Item = Pair<'a>> + use<'a> {
    pair.clone()
        .into_inner()
        .filter(move |child| child.as_rule() == rule)
}

fn find<'a>(pair: &Pair<'a>, rule: Rule) -> Option<Pair<'a>> {
    all(pair, rule).next()
}

/// A child that the grammar requires.
fn get<'a>(pair: &Pair<'a>, rule: Rule) -> Pair<'a> {
    find(pair, rule).unwrap_or_else(|| unreachable!("{:?} has a {rule:?}", pair.as_rule()))
}

/// The child that follows the hints.
fn subject<'a>(pair: &Pair<'a>) -> Pair<'a> {
    let mut children = pair.clone().into_inner();
    children
        .find(|child| child.as_rule() != Rule::hint)
        .expect("hints are about something")
}

struct Parser {
    file: usize,
}

impl Parser {
    /// Pest counts the blanks and comments after a rule that ends in something optional, so the
    /// span stops at the last token instead.
    fn span(&self, pair: &Pair) -> Span {
        let mut last = pair.clone();
        while let Some(child) = last.clone().into_inner().next_back() {
            last = child;
        }
        Span {
            file: self.file,
            start: pair.as_span().start(),
            end: last.as_span().end(),
        }
    }

    fn fail<T>(&self, pair: &Pair, message: impl Into<String>) -> Parsed<T> {
        Err(Diagnostic::new(self.span(pair), message).into())
    }

    fn name(&self, pair: &Pair) -> Name {
        Name {
            text: pair.as_str().to_owned(),
            span: self.span(pair),
        }
    }

    fn first_name(&self, pair: &Pair) -> Name {
        self.name(&get(pair, Rule::name))
    }

    fn names(&self, pair: &Pair) -> Vec<Name> {
        let names = all(pair, Rule::names).flat_map(|names| all(&names, Rule::name));
        names.map(|name| self.name(&name)).collect()
    }

    fn string(&self, pair: &Pair) -> Name {
        let quoted = pair.as_str();
        let mut letters = quoted[1..quoted.len() - 1].chars();
        let mut text = String::new();
        while let Some(letter) = letters.next() {
            text.extend(if letter == '\\' {
                letters.next()
            } else {
                Some(letter)
            });
        }
        Name {
            text,
            span: self.span(pair),
        }
    }

    /// The strings of a child `"a" | "b"`, if there is one.
    fn choices(&self, pair: &Pair) -> Vec<Name> {
        let strings = all(pair, Rule::choices).flat_map(|choices| all(&choices, Rule::string));
        strings.map(|string| self.string(&string)).collect()
    }

    fn hints(&self, pair: &Pair) -> Vec<Hint> {
        let argument = |argument: Pair| HintArgument {
            name: self.first_name(&argument),
            number: find(&argument, Rule::number).map(|number| self.name(&number)),
        };
        let hint = |hint: Pair| Hint {
            name: self.name(&subject(&hint)),
            arguments: all(&hint, Rule::hint_argument).map(argument).collect(),
            span: self.span(&hint),
        };
        all(pair, Rule::hint).map(hint).collect()
    }

    fn file(&self, pair: &Pair) -> Parsed<File> {
        let mut file = File::default();
        for item in all(pair, Rule::item) {
            let (hints, item) = (self.hints(&item), subject(&item));
            let mut names = all(&item, Rule::name).map(|name| self.name(&name));
            match item.as_rule() {
                Rule::header => file.headers.push(Header {
                    hints,
                    name: names.next().expect("a header has a name"),
                    task: names.next().expect("a header has a task"),
                    model_types: self.choices(&item),
                }),
                Rule::import => file.imports.push(Import {
                    path: names.collect(),
                    names: self.names(&item),
                }),
                Rule::config => {
                    let section = find(&item, Rule::string).map(|name| self.string(&name));
                    self.config(&item, &section, &mut file.config)?;
                    file.section = file.section.or(section);
                }
                Rule::axis => {
                    let sized = |axis| Ok((self.first_name(&axis), self.optional(&axis)?));
                    let axes = all(&item, Rule::axis_size)
                        .map(sized)
                        .collect::<Parsed<_>>()?;
                    file.axes.push(AxisItem { hints, axes });
                }
                _ => file.definitions.push(self.definition(hints, &item)?),
            }
        }
        Ok(file)
    }

    fn config(
        &self,
        pair: &Pair,
        section: &Option<Name>,
        items: &mut Vec<ConfigItem>,
    ) -> Parsed<()> {
        for item in pair.clone().into_inner() {
            match item.as_rule() {
                Rule::requirement => items.push(ConfigItem::Require(
                    self.expression(&get(&item, Rule::expression))?,
                )),
                Rule::keys => items.push(ConfigItem::Keys {
                    keys: all(&item, Rule::key).map(|key| self.key(&key)).collect(),
                    kind: self.kind(&get(&item, Rule::kind))?,
                    default: self.optional(&item)?,
                    section: section.clone(),
                }),
                _ => {}
            }
        }
        Ok(())
    }

    fn key(&self, pair: &Pair) -> Key {
        Key {
            name: self.first_name(pair),
            at: self.choices(pair),
        }
    }

    fn kind(&self, pair: &Pair) -> Parsed<Kind> {
        let inner = subject(pair);
        let form = match inner.as_rule() {
            Rule::name => KindForm::Named(self.name(&inner)),
            Rule::choices => {
                KindForm::Choices(self.choices(pair).into_iter().map(|it| it.text).collect())
            }
            Rule::list_kind => KindForm::List(Box::new(self.kind(&get(&inner, Rule::kind))?)),
            _ => KindForm::Only(self.literal(&inner)?),
        };
        Ok(Kind {
            form,
            optional: find(pair, Rule::optional).is_some(),
            span: self.span(pair),
        })
    }

    fn definition(&self, hints: Vec<Hint>, pair: &Pair) -> Parsed<Definition> {
        let is_block = pair.as_rule() != Rule::function;
        let lists = all(pair, Rule::parameters).map(|list| self.parameters(&list, is_block));
        let mut lists = lists.collect::<Parsed<Vec<_>>>()?;
        let body = match find(pair, Rule::body) {
            Some(body) => self.body(&body)?,
            None => Body {
                statements: Vec::new(),
                span: self.span(&get(pair, Rule::shape)),
            },
        };
        Ok(Definition {
            is_block,
            hints,
            name: self.first_name(pair),
            generics: all(pair, Rule::generics)
                .flat_map(|list| self.names(&list))
                .collect(),
            inputs: lists.pop().unwrap_or_default(),
            settings: lists.pop().unwrap_or_default(),
            external: (pair.as_rule() == Rule::external)
                .then(|| all(pair, Rule::shape).map(|it| self.shape(&it)).collect()),
            body,
        })
    }

    /// With `shared`, `a, b: int` gives both names the type.
    fn parameters(&self, pair: &Pair, shared: bool) -> Parsed<Vec<Parameter>> {
        let mut parameters: Vec<Parameter> = Vec::new();
        for parameter in all(pair, Rule::parameter) {
            let annotation = match (find(&parameter, Rule::shape), find(&parameter, Rule::kind)) {
                (Some(shape), _) => Some(Annotation::Shape(self.shape(&shape))),
                (_, Some(kind)) => Some(Annotation::Kind(self.kind(&kind)?)),
                _ => None,
            };
            if shared && annotation.is_some() {
                let bare = parameters
                    .iter_mut()
                    .rev()
                    .take_while(|p| p.annotation.is_none() && p.default.is_none());
                bare.for_each(|earlier| earlier.annotation = annotation.clone());
            }
            parameters.push(Parameter {
                name: self.first_name(&parameter),
                annotation,
                default: self.optional(&parameter)?,
            });
        }
        Ok(parameters)
    }

    fn shape(&self, pair: &Pair) -> Shape {
        Shape {
            wide: find(pair, Rule::kw_f32).is_some(),
            open: find(pair, Rule::rest).is_some(),
            axes: all(pair, Rule::axis_list)
                .flat_map(|list| self.axis_list(&list))
                .collect(),
            span: self.span(pair),
        }
    }

    fn axis_list(&self, pair: &Pair) -> Vec<AxisExpr> {
        all(pair, Rule::axis_join)
            .map(|join| self.axis_join(&join))
            .collect()
    }

    fn axis_join(&self, pair: &Pair) -> AxisExpr {
        let parts = Vec::from_iter(all(pair, Rule::axis_term).map(|term| self.axis_term(&term)));
        <[AxisExpr; 1]>::try_from(parts).map_or_else(AxisExpr::Join, |[only]| only)
    }

    fn axis_term(&self, pair: &Pair) -> AxisExpr {
        let axes = match find(pair, Rule::axis_list) {
            Some(list) => AxisExpr::Product(self.axis_list(&list)),
            None => AxisExpr::Named(self.first_name(pair)),
        };
        match find(pair, Rule::label) {
            Some(label) => AxisExpr::Labelled(self.first_name(&label), Box::new(axes)),
            None => axes,
        }
    }

    fn body(&self, pair: &Pair) -> Parsed<Body> {
        let mut statements = Vec::new();
        for statement in all(pair, Rule::statement) {
            let inner = subject(&statement);
            let (mut guard, mut next) = (None, None);
            if let Some(pair) = find(&inner, Rule::guard) {
                match find(&pair, Rule::arms) {
                    Some(_) => next = Some(self.choice(&pair)?),
                    None => guard = Some(self.expression(&get(&pair, Rule::condition))?),
                }
            }
            let form = self.statement(&inner, guard)?;
            statements.push(Statement {
                hints: self.hints(&statement),
                form,
                span: self.span(&inner),
            });
            statements.extend(next.map(Statement::from));
        }
        Ok(Body {
            statements,
            span: self.span(pair),
        })
    }

    fn statement(&self, pair: &Pair, guard: Option<Expr>) -> Parsed<StatementForm> {
        let values = || self.values(&get(pair, Rule::values));
        Ok(match pair.as_rule() {
            Rule::layer => StatementForm::Layer {
                fields: self.fields(pair),
                layer: Box::new(self.layer_type(&subject(&get(pair, Rule::layer_type)))?),
                tie: find(pair, Rule::tie).map(|tie| self.first_name(&tie)),
                guard,
            },
            Rule::weight => {
                let shape = self.shape(&get(pair, Rule::shape));
                StatementForm::Weight {
                    fields: self.fields(pair),
                    shape,
                    guard,
                }
            }
            Rule::prefix => {
                StatementForm::Prefix(self.choices(pair), self.body(&get(pair, Rule::body))?)
            }
            Rule::local_axis => StatementForm::Axis(
                self.first_name(pair),
                self.axis_join(&get(pair, Rule::axis_join)),
            ),
            Rule::entry => StatementForm::Entry(Entry {
                name: self.first_name(pair),
                inputs: self.parameters(&get(pair, Rule::parameters), true)?,
                result: find(pair, Rule::shape).map(|result| self.shape(&result)),
                body: self.body(&get(pair, Rule::body))?,
            }),
            Rule::binding => StatementForm::Let(self.names(pair), values()?),
            Rule::assignment => StatementForm::Assign(self.names(pair), values()?),
            Rule::repeat => {
                let (over, end) = self.range(&get(pair, Rule::range))?;
                let inside = pair.clone().into_inner().flatten();
                let assignments = inside.filter(|inner| inner.as_rule() == Rule::assignment);
                StatementForm::For(Loop {
                    variable: self.first_name(pair),
                    over,
                    end,
                    body: self.body(&get(pair, Rule::body))?,
                    assigned: assignments
                        .flat_map(|assignment| self.names(&assignment))
                        .collect(),
                })
            }
            _ => StatementForm::Value(self.values(pair)?),
        })
    }

    fn range(&self, pair: &Pair) -> Parsed<(Expr, Option<Expr>)> {
        let end = all(pair, Rule::condition)
            .nth(1)
            .map(|end| self.expression(&end));
        Ok((
            self.expression(&get(pair, Rule::condition))?,
            end.transpose()?,
        ))
    }

    fn fields(&self, pair: &Pair) -> Vec<Field> {
        let field = |field: Pair| Field {
            name: self.first_name(&field),
            at: self.choices(&field),
        };
        all(&get(pair, Rule::fields), Rule::field)
            .map(field)
            .collect()
    }

    fn layer_type(&self, pair: &Pair) -> Parsed<LayerType> {
        let instance =
            |n| self.instance(&all(pair, Rule::instance).nth(n).expect("it was matched"));
        Ok(match pair.as_rule() {
            Rule::layer_choice => LayerType::Choice(
                self.expression(&get(pair, Rule::condition))?,
                Box::new([instance(0)?, instance(1)?]),
            ),
            Rule::layer_list => {
                let (start, end) = match find(pair, Rule::range) {
                    Some(range) => match self.range(&range)? {
                        (start, Some(end)) => (Some(start), end),
                        _ => return self.fail(&range, "expected a range, such as `0..n`"),
                    },
                    None => (None, self.expression(&get(pair, Rule::expression))?),
                };
                let index = find(pair, Rule::name).map(|name| self.name(&name));
                LayerType::List {
                    item: Box::new(instance(0)?),
                    index,
                    start,
                    end,
                }
            }
            _ => LayerType::One(self.instance(pair)?),
        })
    }

    fn instance(&self, pair: &Pair) -> Parsed<Instance> {
        let lists = all(pair, Rule::axis_arguments).flat_map(|axes| all(&axes, Rule::axis_list));
        let mut lists = lists.map(|list| self.axis_list(&list));
        let arguments = find(pair, Rule::arguments).map(|list| self.arguments(&list));
        Ok(Instance {
            name: self.first_name(pair),
            axes: lists.next().unwrap_or_default(),
            to: lists.next(),
            arguments: arguments.transpose()?.unwrap_or_default(),
            span: self.span(pair),
        })
    }
}

impl From<Expr> for Statement {
    fn from(value: Expr) -> Self {
        Statement {
            hints: Vec::new(),
            span: value.span,
            form: StatementForm::Value(value),
        }
    }
}

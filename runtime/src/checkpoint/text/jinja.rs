//! The dialect of Jinja in which transformers renders chat templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

/// Instructions that one rendering may take. Templates come with downloads, and must not hang.
const FUEL: u64 = 2_000_000;

const NAME: &str = "chat template";

pub(super) struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut syntax = SyntaxConfig::builder();
        let mut environment = Environment::new();
        environment.set_syntax(syntax.trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Templates ask this of `tools`, and in Python `None` is not iterable.
        environment.add_test("iterable", |value: &Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        environment.add_test("sequence", |value: &Value| {
            matches!(
                value.kind(),
                ValueKind::String | ValueKind::Seq | ValueKind::Map
            )
        });
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(failure(message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
        });
        let source = replace_generation_blocks(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// A `generation` block marks text for training. Otherwise it only opens a scope, as `with` does.
fn replace_generation_blocks(source: &str) -> String {
    let mut pieces = source.split("{%");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |replaced, piece| {
        let tag = piece.split("%}").next().unwrap_or_default();
        match tag.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => {
                replaced + "{%" + &piece.replacen("generation", "with", 1)
            }
            _ => replaced + "{%" + piece,
        }
    })
}

/// Python's `json.dumps`, whose spacing is part of what a model was trained on.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?;
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(failure("`separators` must be a pair")),
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let style = JsonStyle {
        indent,
        comma,
        colon,
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")? == Some(true),
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

/// Very large and very small floats have an exponent of at least two digits.
fn python_number(value: &Value) -> String {
    let float = f64::try_from(value.clone())
        .ok()
        .filter(|_| !value.is_integer());
    let scientific = float.map_or(String::new(), |float| format!("{float:e}"));
    match scientific
        .split_once('e')
        .map(|(digits, exponent)| (digits, exponent.parse::<i32>()))
    {
        Some((digits, Ok(exponent @ (..-4 | 16..)))) => format!("{digits}e{exponent:+03}"),
        _ => value.to_string(),
    }
}

struct JsonStyle {
    indent: Option<u8>,
    comma: String,
    colon: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl JsonStyle {
    const MAX_DEPTH: usize = 64;

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > Self::MAX_DEPTH {
            return Err(failure("the value is nested too deeply for JSON"));
        }
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => python_number(value),
            ValueKind::String => self.string(value),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                format!("[{}]", self.join(items, depth)?)
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(self.string(key) + &self.colon + &item)
                });
                format!("{{{}}}", self.join(entries, depth)?)
            }
            kind => return Err(failure(format!("{kind} cannot be written as JSON"))),
        })
    }

    fn join(
        &self,
        items: impl Iterator<Item = Result<String, Error>>,
        depth: usize,
    ) -> Result<String, Error> {
        let items = items.collect::<Result<Vec<_>, _>>()?;
        let Some(indent) = self.indent.filter(|_| !items.is_empty()) else {
            return Ok(items.join(&self.comma));
        };
        let new_line = |depth: usize| format!("\n{}", " ".repeat(usize::from(indent) * depth));
        let separator = self.comma.clone() + &new_line(depth + 1);
        Ok(new_line(depth + 1) + &items.join(&separator) + &new_line(depth))
    }

    fn string(&self, value: &Value) -> String {
        let json = serde_json::Value::from(value.to_string()).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(escape).collect()
    }
}

#[cfg(test)]
mod tests {
    use minijinja::context;

    use super::*;

    fn render(source: &str, variables: Value) -> Result<String, Error> {
        Template::new(source)?.render(variables)
    }

    /// The expected texts are those of transformers 5.27.
    #[test]
    fn renders_as_transformers_does() {
        for (source, expected) in [
            ("  {% if true %}\r\na\r\n  {% endif %}\nb\n", "a\nb"),
            (
                "{{ 'a b'.split()[1].startswith('b') }} {{ none }}",
                "True None",
            ),
            (
                "{{ '<a>'.lstrip('<') }}{{ missing }}{{ 'abc'[::-1] }}",
                "a>cba",
            ),
            ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
            (
                "{% for n in [1, 2, 3] %}{{ n }}{% break %}{% endfor %}",
                "1",
            ),
            ("{{ none is iterable }}", "False"),
            ("{{ strftime_now('%d %b %Y') | length }}", "11"),
            (
                "{{ {'b': [1, 2.0, none], 'a': '<é\n'} | tojson }}",
                r#"{"b": [1, 2.0, null], "a": "<é\n"}"#,
            ),
            (
                "{{ [0.00001, 0.0001, 1.5e16, 10 ** 16] | tojson }}",
                "[1e-05, 0.0001, 1.5e+16, 10000000000000000]",
            ),
            (
                "{% if 'a' is sequence and {} is sequence and 1 is not sequence %}yes{% endif %}",
                "yes",
            ),
            (
                "{{ {'b': [true], 'a': {}} | tojson(indent=2, sort_keys=true) }}",
                "{\n  \"a\": {},\n  \"b\": [\n    true\n  ]\n}",
            ),
            (
                "{{ ['é', '😀'] | tojson(ensure_ascii=true, separators=(',', ':')) }}",
                r#"["\u00e9","\ud83d\ude00"]"#,
            ),
        ] {
            assert_eq!(render(source, context! {}).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn failures_give_their_cause_and_line() {
        for (source, expected) in [
            ("\n{{ raise_exception('No!') }}", "No! (in chat template:2)"),
            ("\n\n{% if %}", "(in chat template:3)"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "out of fuel",
            ),
        ] {
            let error = render(source, context! {}).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}

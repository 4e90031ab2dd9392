//! The skeleton's config keys, and its axes, which explain the tensors' sizes by those keys.

use std::fmt;

use serde_json::Value;
use shardwright_runtime::ConfigFile;

use super::names::{declared, identifier, unique};

/// `Rope` reads these.
const ROTARY: [&str; 2] = ["rope_", "rotary"];
/// Where several keys have one value, those that contain an earlier of these explain it first.
const LIKELY: [&str; 6] = [
    "hidden_size",
    "embd",
    "d_model",
    "vocab",
    "intermediate",
    "position",
];
const MOST_KEYS: usize = 200;
const MOST_LETTERS: usize = 60;

struct Key {
    name: String,
    stored: String,
    value: Value,
}

pub struct Keys {
    keys: Vec<Key>,
    has_rope: bool,
    is_nested: bool,
    /// Each with its size and the expression for it.
    axes: Vec<(String, usize, String)>,
    /// The names of keys and axes.
    pub taken: Vec<String>,
}

impl Keys {
    pub fn new(config: &ConfigFile) -> shardwright::Result<Self> {
        let text = config.text()?;
        let entries = text.entries().filter(|(_, value)| value != "null");
        let mut all = Self {
            keys: Vec::new(),
            has_rope: false,
            is_nested: config
                .entries()
                .any(|(key, value)| key == "text_config" && value != "null"),
            axes: Vec::new(),
            taken: vec!["rope".into()],
        };
        for (stored, json) in entries.take(MOST_KEYS) {
            if ROTARY.iter().any(|part| stored.contains(part)) {
                all.has_rope = true;
            } else if ConfigFile::may_matter(stored) {
                all.keys.push(Key {
                    name: unique(identifier(stored), &mut all.taken),
                    stored: stored.to_owned(),
                    value: json.parse().unwrap_or_default(),
                });
            }
        }
        all.keys.sort_by_key(|key| key.name.clone());
        Ok(all)
    }

    /// The name of an axis of this size.
    pub fn axis(&mut self, size: usize) -> String {
        self.axis_by(size, &LIKELY)
    }

    /// The rows of a table, which are another axis than its columns even if they are as many.
    pub fn rows(&mut self, size: usize) -> String {
        self.axis_by(size, &["vocab", "position", "ctx"])
    }

    /// That of the residual stream, if a key gives it away.
    pub fn hidden(&mut self) -> Option<String> {
        let size = LIKELY[..3].iter().find_map(|part| self.size_of(part))?;
        Some(self.axis(size))
    }

    fn axis_by(&mut self, size: usize, likely: &[&str]) -> String {
        let (name, expression) = match self.key_for(size, likely) {
            Some(key) => (
                key.trim_end_matches("_size")
                    .trim_start_matches("n_")
                    .to_owned(),
                key,
            ),
            None => (
                format!("width_{size}"),
                self.explain(size).unwrap_or(size.to_string()),
            ),
        };
        if let Some((name, ..)) = self.axes.iter().find(|axis| axis.2 == expression) {
            return name.clone();
        }
        let name = if self.taken.contains(&name) {
            format!("{name}_axis")
        } else {
            identifier(&name)
        };
        let name = unique(name, &mut self.taken);
        self.axes.push((name.clone(), size, expression));
        name
    }

    /// The length of a list, by the key that has it.
    pub fn count(&self, len: usize) -> String {
        self.key_for(len, &["num_hidden_layers", "layer", "expert"])
            .unwrap_or(len.to_string())
    }

    pub fn eps(&self) -> &str {
        let is_eps = |key: &&Key| key.name.contains("eps") && key.value.is_f64();
        self.keys
            .iter()
            .find(is_eps)
            .map_or("1e-5", |key| &key.name)
    }

    /// The value of the first key whose name has this in it.
    pub fn size_of(&self, part: &str) -> Option<usize> {
        self.sizes()
            .find(|(name, _)| name.contains(part))
            .map(|(_, size)| size)
    }

    fn sizes(&self) -> impl Iterator<Item = (&str, usize)> + Clone {
        let sizes = self
            .keys
            .iter()
            .filter(|key| !key.stored.contains('.'))
            .filter_map(|key| Some((key.name.as_str(), key.value.as_u64()?)));
        sizes
            .filter(|(_, size)| (1..1 << 31).contains(size))
            .map(|(name, size)| (name, size as usize))
    }

    fn key_for(&self, size: usize, likely: &[&str]) -> Option<String> {
        let order = |name: &&str| {
            likely
                .iter()
                .position(|part| name.contains(part))
                .unwrap_or(usize::MAX)
        };
        let equal = self.sizes().filter(|key| key.1 == size).map(|key| key.0);
        equal.min_by_key(order).map(str::to_owned)
    }

    /// A size as some heads, or as a small multiple of a key.
    fn explain(&self, size: usize) -> Option<String> {
        let heads = self.sizes().filter(|(name, _)| name.contains("head"));
        let pairs = || {
            heads
                .clone()
                .flat_map(|a| heads.clone().map(move |b| (a, b)))
                .filter(|(a, b)| a != b)
        };
        let widths = || {
            LIKELY
                .iter()
                .flat_map(|part| self.sizes().filter(move |key| key.0.contains(part)))
        };
        let of_heads = pairs()
            .find(|(a, b)| a.1 * b.1 == size)
            .map(|(a, b)| format!("{} * {}", a.0, b.0));
        let of_width = || {
            let mut triples = widths()
                .take(1)
                .flat_map(|width| pairs().map(move |pair| (width, pair)));
            let (width, (all, some)) = triples
                .find(|(width, (all, some))| all.1 > some.1 && width.1 / all.1 * some.1 == size)?;
            Some(format!("{} / {} * {}", width.0, all.0, some.0))
        };
        let multiple = || {
            let mut multiples = widths().flat_map(|key| [2, 3, 4, 6].map(|times| (times, key)));
            multiples
                .find(|(times, key)| times * key.1 == size)
                .map(|(times, key)| format!("{times} * {}", key.0))
        };
        of_heads.or_else(of_width).or_else(multiple)
    }
}

fn kind(value: &Value) -> Option<String> {
    Some(match value {
        Value::Bool(_) => "bool".into(),
        Value::Number(number) if number.is_i64() => "int".into(),
        Value::Number(_) => "float".into(),
        Value::String(_) => "string".into(),
        Value::Array(items) if !items.first()?.is_array() => {
            let first = kind(&items[0])?;
            items
                .iter()
                .all(|item| kind(item).as_ref() == Some(&first))
                .then(|| format!("[{first}]"))?
        }
        _ => return None,
    })
}

impl fmt::Display for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "config {}{{",
            if self.is_nested {
                r#"in "text_config?" "#
            } else {
                ""
            }
        )?;
        for Key {
            name,
            stored,
            value,
        } in &self.keys
        {
            let shown = String::from_iter(value.to_string().chars().take(MOST_LETTERS));
            match kind(value).filter(|_| !stored.contains('.')) {
                Some(kind) => writeln!(f, "    {}: {kind} // {shown}", declared(name, stored))?,
                None => writeln!(f, "    // {name}: {shown}")?,
            }
        }
        if self.has_rope {
            writeln!(f, "    rope: Rope")?;
        }
        writeln!(f, "}}\n")?;
        self.axes.iter().try_for_each(|(name, size, expression)| {
            writeln!(f, "axis {name} = {expression} // {size}")
        })
    }
}

//! Typed access to the JSON files that Python writes.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::files::{is_present, read_text};
use super::tensors::Tensors;
use crate::core::{Error, Result};

const TEXT_CONFIG: &str = "text_config";

/// A key that contains one of these has no bearing on the maths.
const UNRELATED: [&str; 23] = [
    "_class_name",
    "_diffusers_version",
    "_name_or_path",
    "_token_id",
    "architectures",
    "auto_map",
    "aux_loss",
    "dropout",
    "dtype",
    "id2label",
    "initializer",
    "is_decoder",
    "jitter",
    "label2id",
    "model_type",
    "num_labels",
    "output_router",
    "pdrop",
    "pretraining_tp",
    "summary_",
    "task_specific",
    "transformers_",
    "use_cache",
];

/// A JSON file of settings, such as `config.json`. A key that holds `null` has no value.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    path: PathBuf,
    /// The keys that lead to `entries`, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
    /// The keys that anything has asked for, with their prefixes. Clones and sections share it.
    asked: Arc<Mutex<HashSet<String>>>,
    /// Those that the key `tensor:NAME` asks about. Random weights have every one.
    pub(super) tensors: Option<Arc<Tensors>>,
}

impl ConfigFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    pub(crate) fn open_if_present(path: &Path) -> Result<Option<Self>> {
        is_present(path).then(|| Self::open(path)).transpose()
    }

    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self> {
        match serde_json::from_str(&wrap_non_finite_numbers(text)) {
            Ok(Value::Object(entries)) => Ok(Self {
                entries,
                ..Self::empty(path)
            }),
            Ok(other) => Err(Error::file(
                path,
                format!("the file holds {}, expected an object", describe(&other)),
            )),
            Err(cause) => Err(Error::file(path, format!("invalid JSON: {cause}"))),
        }
    }

    /// Each key, with its value as JSON. The file's order makes no difference.
    #[doc(hidden)]
    pub fn entries(&self) -> impl Iterator<Item = (&str, String)> {
        let sorted = |mut value: Value| {
            value.sort_all_objects();
            value.to_string()
        };
        let entries = self
            .entries
            .iter()
            .map(|(key, value)| (key.as_str(), sorted(value.clone())));
        BTreeMap::from_iter(entries).into_iter()
    }

    pub(crate) fn is_from_diffusers(&self) -> bool {
        self.json("model_type").is_none() && self.json("_class_name").is_some()
    }

    /// Where the file lies.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The value of `key`, if there is one. A value of another type is an error. `a.b` is the key
    /// `b` of the object under `a`. `a?.b` is the same, or `b` where there is no `a`. `*.b` is the `b`
    /// that all objects here agree on.
    pub fn get<T: ConfigValue>(&self, key: &str) -> Result<Option<T>> {
        match key.split_once('.').filter(|_| self.json(key).is_none()) {
            None => T::read(self, key),
            Some((outer, rest)) => self.section(outer)?.map_or(Ok(None), |it| it.get(rest)),
        }
    }

    /// The first of `keys` that is there, with its value.
    #[doc(hidden)]
    pub fn first<'k, T: ConfigValue>(&self, keys: &[&'k str]) -> Result<Option<(&'k str, T)>> {
        let found = |&key: &&'k str| Ok(self.get(key)?.map(|value| (key, value)));
        keys.iter()
            .find_map(|key| found(key).transpose())
            .transpose()
    }

    /// Whether one of `keys` is there, and holds `null`.
    #[doc(hidden)]
    pub fn is_null(&self, keys: &[&str]) -> bool {
        keys.iter()
            .any(|key| match (self.entries.get(*key), key.split_once('.')) {
                (Some(value), _) => value.is_null(),
                (None, Some((outer, rest))) => {
                    matches!(self.section(outer), Ok(Some(inner)) if inner.is_null(&[rest]))
                }
                (None, None) => false,
            })
    }

    /// The error for a `key` that is absent, as are its `aliases`.
    #[doc(hidden)]
    pub fn missing(&self, key: &str, aliases: &[&str]) -> Error {
        let others = aliases.iter().map(|alias| {
            format!(
                ", and so is `{}`",
                alias.rsplit("?.").next().unwrap_or(alias)
            )
        });
        self.error_at(key, &format!("is missing{}", String::from_iter(others)))
    }

    /// The value of `key`, which must be there.
    pub fn require<T: ConfigValue>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key, &[]))
    }

    /// Refuses a `value` of `key` that the model does not implement.
    #[doc(hidden)]
    pub fn one_of(&self, key: &str, value: &str, allowed: &[&str]) -> Result<()> {
        if allowed.contains(&value) {
            return Ok(());
        }
        let allowed: Vec<_> = allowed.iter().map(|name| format!("{name:?}")).collect();
        let allowed = allowed.join(" or ");
        Err(self.error_at(
            key,
            &format!("is {value:?}, which is not implemented; expected {allowed}"),
        ))
    }

    /// Refuses a config that breaks one of the model's requirements.
    #[doc(hidden)]
    pub fn ensure(&self, holds: bool, requirement: &str) -> Result<()> {
        if holds {
            return Ok(());
        }
        Err(Error::file(
            &self.path,
            format!("the model requires `{requirement}`"),
        ))
    }

    /// The object under `key`. As in transformers, a `rope_scaling` that says anything replaces all
    /// of `rope_parameters`.
    pub(crate) fn section(&self, key: &str) -> Result<Option<Self>> {
        if let Some(key) = key.strip_suffix('?') {
            return Ok(self.section(key)?.or_else(|| Some(self.clone())));
        }
        let key = match key {
            "*" => return self.common_section(),
            "rope_parameters" if self.is_set("rope_scaling") => "rope_scaling",
            _ => key,
        };
        self.object(key)
    }

    /// The first of the objects here, if the others equal it.
    fn common_section(&self) -> Result<Option<Self>> {
        let Some((first, value)) = self.entries.iter().next() else {
            return Ok(None);
        };
        match self.keys().find(|key| self.entries[*key] != *value) {
            Some(odd) => Err(self.mismatch(odd, &format!("the same as `{}{first}`", self.prefix))),
            None => self.object(first),
        }
    }

    /// With the other's keys in place of its own.
    pub(crate) fn updated(mut self, other: Self) -> Self {
        self.entries.extend(other.entries);
        self
    }

    /// The settings of the text model, which a multimodal checkpoint nests.
    #[doc(hidden)]
    pub fn text(&self) -> Result<Self> {
        Ok(self.object(TEXT_CONFIG)?.unwrap_or_else(|| self.clone()))
    }

    /// The text model's keys that nothing has asked for, and that may change what it computes.
    pub(crate) fn unread_keys(&self) -> Result<Vec<String>> {
        let text = self.text()?;
        let asked = self.asked.lock().expect("nothing panics under this lock");
        let is_set = |value: &Value| !matches!(value, Value::Null | Value::Object(_));
        let keys = text
            .entries
            .iter()
            .filter(|(key, value)| is_set(value) && Self::may_matter(key));
        Ok(keys
            .map(|(key, _)| format!("{}{key}", text.prefix))
            .filter(|key| !asked.contains(key))
            .collect())
    }

    /// False for a key that is known to have no bearing on the maths.
    #[doc(hidden)]
    pub fn may_matter(key: &str) -> bool {
        !UNRELATED.iter().any(|part| key.contains(part))
    }

    pub(crate) fn object(&self, key: &str) -> Result<Option<Self>> {
        match self.json(key) {
            None => Ok(None),
            Some(Value::Object(entries)) => Ok(Some(Self {
                path: self.path.clone(),
                prefix: format!("{}{key}.", self.prefix),
                entries: entries.clone(),
                asked: self.asked.clone(),
                tensors: None,
            })),
            Some(_) => Err(self.mismatch(key, "an object")),
        }
    }

    /// Whether Python takes the value for true: it is not null, false, zero or empty.
    pub(crate) fn is_set(&self, key: &str) -> bool {
        match self.json(key) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(value)) => *value,
            Some(Value::Number(number)) => number.as_f64() != Some(0.0),
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(entries)) => !entries.is_empty(),
        }
    }

    /// The value of `key` as any type that serde reads, which `wanted` describes.
    pub(crate) fn decode<T: DeserializeOwned>(&self, key: &str, wanted: &str) -> Result<Option<T>> {
        let decode = |value| T::deserialize(value).map_err(|_| self.mismatch(key, wanted));
        self.json(key).map(decode).transpose()
    }

    /// The items of a list, or a value that stands by itself.
    pub(crate) fn one_or_many<T: DeserializeOwned>(&self, key: &str, each: &str) -> Result<Vec<T>> {
        let wanted = format!("{each} or a list of them");
        Ok(match self.json(key) {
            Some(Value::Array(_)) => self.decode(key, &wanted)?.unwrap_or_default(),
            _ => Vec::from_iter(self.decode(key, &wanted)?),
        })
    }

    /// A file with no keys, for one that is absent.
    pub(crate) fn empty(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            prefix: String::new(),
            entries: Map::new(),
            asked: Arc::default(),
            tensors: None,
        }
    }

    /// The keys that start with `prefix`, without it.
    pub(crate) fn under(&self, prefix: &str) -> Self {
        let own = |(key, value): (&String, &Value)| {
            Some((key.strip_prefix(prefix)?.into(), value.clone()))
        };
        Self {
            path: self.path.clone(),
            prefix: format!("{}{prefix}", self.prefix),
            entries: self.entries.iter().filter_map(own).collect(),
            asked: self.asked.clone(),
            tensors: None,
        }
    }

    /// In the file's order.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(crate) fn json(&self, key: &str) -> Option<&Value> {
        if let Some(name) = key.strip_prefix("tensor:") {
            let is_stored = self
                .tensors
                .as_ref()
                .is_none_or(|it| it.by_name.contains_key(name));
            return is_stored.then_some(&Value::Bool(true));
        }
        self.asked
            .lock()
            .expect("nothing panics under this lock")
            .insert(format!("{}{key}", self.prefix));
        self.entries.get(key).filter(|value| !value.is_null())
    }

    /// The error for a `key` that holds something other than what is `wanted`.
    pub(crate) fn mismatch(&self, key: &str, wanted: &str) -> Error {
        let found = describe(self.json(key).unwrap_or(&Value::Null));
        self.error_at(key, &format!("is {found}, expected {wanted}"))
    }

    pub(crate) fn error_at(&self, key: &str, complaint: &str) -> Error {
        if let Some((outer, rest)) = key.split_once("?.")
            && let Ok(Some(inner)) = self.section(&format!("{outer}?"))
        {
            return inner.error_at(rest, complaint);
        }
        Error::file(&self.path, format!("`{}{key}` {complaint}", self.prefix))
    }
}

/// What a config can hold: `i64`, `f64`, `bool`, `String`, lists of those, and [`crate::Rope`].
#[diagnostic::on_unimplemented(
    message = "a config cannot hold a `{Self}`",
    note = "a key is an `i64`, `f64`, `bool`, `String`, a `Vec` of those, or `Rope`"
)]
pub trait ConfigValue: Sized {
    #[doc(hidden)]
    fn read(config: &ConfigFile, key: &str) -> Result<Option<Self>>;
}

/// A [`ConfigValue`] that lies under a single key.
pub trait FromJson: Sized {
    /// A string that asks for the default.
    const DEFAULT: Option<&str> = None;

    fn wanted() -> String;
    fn from_json(value: &Value) -> Option<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: FromJson> ConfigValue for T {
    fn read(config: &ConfigFile, key: &str) -> Result<Option<Self>> {
        let convert = |value| T::from_json(value).ok_or_else(|| config.mismatch(key, &T::wanted()));
        let is_given = |value: &&Value| T::DEFAULT.is_none_or(|word| *value != word);
        config.json(key).filter(is_given).map(convert).transpose()
    }
}

impl FromJson for i64 {
    const DEFAULT: Option<&str> = Some("auto");

    fn wanted() -> String {
        "an integer of at most 32 bits".into()
    }

    // No real size needs more, and the product of two sizes then cannot overflow.
    fn from_json(value: &Value) -> Option<Self> {
        value.as_i64().filter(|&n| i32::try_from(n).is_ok())
    }
}

impl FromJson for f64 {
    fn wanted() -> String {
        "a number".into()
    }

    fn from_json(value: &Value) -> Option<Self> {
        value
            .as_f64()
            .or_else(|| value.get(FLOAT_TAG)?.as_str()?.parse().ok())
    }
}

impl FromJson for bool {
    fn wanted() -> String {
        "true or false".into()
    }

    fn from_json(value: &Value) -> Option<Self> {
        value.as_bool()
    }
}

impl FromJson for String {
    fn wanted() -> String {
        "a string".into()
    }

    fn from_json(value: &Value) -> Option<Self> {
        value.as_str().map(str::to_owned)
    }
}

impl<T: FromJson> FromJson for Vec<T> {
    fn wanted() -> String {
        format!("a list, each item {}", T::wanted())
    }

    /// As in Python, a string is a list of its letters.
    fn from_json(value: &Value) -> Option<Self> {
        if let Some(text) = value.as_str().filter(|text| !text.is_empty()) {
            let message = |message: char| T::from_json(&message.to_string().into());
            return text.chars().map(message).collect();
        }
        value.as_array()?.iter().map(T::from_json).collect()
    }
}

/// transformers 5 writes a number that JSON lacks as `{"__float__": "Infinity"}`.
const FLOAT_TAG: &str = "__float__";

/// Gives Python's bare `Infinity` and `NaN` their tagged spelling. Line numbers stay as they were.
fn wrap_non_finite_numbers(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut words = ["Infinity", "-Infinity", "NaN"].into_iter();
        if !in_string && let Some(word) = words.find(|word| rest.starts_with(word)) {
            json += &format!(r#"{{"{FLOAT_TAG}":"{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        json.push(next);
        rest = &rest[next.len_utf8()..];
    }
    json
}

/// A value as a message shows it, cut short if it is long.
fn describe(value: &Value) -> String {
    let text = value.get(FLOAT_TAG).and_then(Value::as_str);
    let text = text.map_or_else(|| value.to_string(), str::to_owned);
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ConfigFile> {
        ConfigFile::parse(Path::new("config.json"), text)
    }

    fn complaint<T: ConfigValue>(value: &str) -> String {
        let config = parse(&format!(r#"{{"key": {value}}}"#)).unwrap();
        config.require::<T>("key").err().unwrap().to_string()
    }

    #[test]
    fn reads_each_type() {
        let config = parse(r#"{"n": 3, "x": 1e-5, "b": true, "s": "a", "l": [1, 2], "z": null}"#);
        let config = config.unwrap();
        assert_eq!(config.require::<i64>("n").unwrap(), 3);
        assert_eq!(config.require::<f64>("n").unwrap(), 3.0);
        assert_eq!(config.require::<f64>("x").unwrap(), 1e-5);
        assert!(config.require::<bool>("b").unwrap());
        assert_eq!(config.require::<String>("s").unwrap(), "a");
        assert_eq!(config.require::<Vec<i64>>("l").unwrap(), [1, 2]);
        assert_eq!(config.get::<i64>("z").unwrap(), None);
        assert_eq!(config.get::<i64>("absent").unwrap(), None);
    }

    #[test]
    fn keys_nest_and_the_first_that_is_present_wins() {
        #[derive(Debug, crate::generated::Config)]
        #[config(runtime = crate)]
        struct Settings {
            #[config(key = "text.norm.eps", alias = "eps", alias = "a.b")]
            eps: f64,
            #[config(alias = "text.act", default = "silu".into(), one_of("silu", "gelu"))]
            act: String,
        }
        let load = |text| Settings::load(&parse(text).unwrap());
        for (text, eps) in [
            (r#"{"text": {"norm": {"eps": 1}}, "eps": 2}"#, 1.0),
            (r#"{"text": {"norm": null}, "eps": 2, "a": {"b": 3}}"#, 2.0),
            (r#"{"eps": null, "a": {"b": 3}}"#, 3.0),
            (r#"{"a.b": 4}"#, 4.0),
        ] {
            let settings = load(text).unwrap();
            assert_eq!((settings.eps, &*settings.act), (eps, "silu"), "{text}");
        }
        for (text, complaint) in [
            ("{}", "`text.norm.eps` is missing, and so is `eps`, and so"),
            (r#"{"a": {"b": true}}"#, "`a.b` is true, expected a number"),
            (r#"{"text": {"norm": 1}}"#, "`text.norm` is 1, expected an"),
            (r#"{"eps": 1, "text": {"act": ""}}"#, r#"`text.act` is """#),
        ] {
            let error = load(text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn both_spellings_of_infinity_load() {
        let text = r#"{"s": "\\\" Infinity \\", "nan": NaN,
            "limits": [-Infinity, Infinity, {"__float__": "Infinity"}]}"#;
        let config = parse(text).unwrap();
        let limits: Vec<f64> = config.require("limits").unwrap();
        assert_eq!(limits, [f64::NEG_INFINITY, f64::INFINITY, f64::INFINITY]);
        assert!(config.require::<f64>("nan").unwrap().is_nan());
        assert_eq!(config.require::<String>("s").unwrap(), r#"\" Infinity \"#);
    }

    #[test]
    fn a_syntax_error_names_file_and_line() {
        let error = parse("{\n\"a\": Infinity,\n\"b\" 1}").unwrap_err();
        assert_eq!(
            error.to_string(),
            "config.json: invalid JSON: expected `:` at line 3 column 5"
        );
        let error = parse("[1]").unwrap_err().to_string();
        assert!(error.contains("holds [1], expected an object"), "{error}");
    }

    #[test]
    fn a_wrong_value_names_key_found_and_wanted() {
        assert_eq!(
            complaint::<bool>(r#""yes""#),
            r#"config.json: `key` is "yes", expected true or false"#
        );
        assert_eq!(complaint::<f64>("null"), "config.json: `key` is missing");
        for value in ["1.5", "4294967296", "Infinity"] {
            let expected = format!("is {value}, expected an integer");
            assert!(complaint::<i64>(value).contains(&expected));
        }
        assert!(complaint::<Vec<f64>>("[1, true]").ends_with("each item a number"));
    }

    #[test]
    fn refuses_what_a_model_does_not_implement() {
        let config = parse("{}").unwrap();
        config.one_of("act", "silu", &["silu"]).unwrap();
        config.ensure(true, "a > b").unwrap();
        let error = config.one_of("act", "relu", &["silu", "gelu"]).unwrap_err();
        assert_eq!(
            error.to_string(),
            r#"config.json: `act` is "relu", which is not implemented; expected "silu" or "gelu""#
        );
        let error = config.ensure(false, "a > b").unwrap_err();
        assert_eq!(error.to_string(), "config.json: the model requires `a > b`");
    }
}

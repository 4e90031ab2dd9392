//! The fields of a JSON object, taken one by one. What nobody takes is refused, so that none is silently ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

pub struct Fields {
    map: Map<String, Value>,
    /// Of the object within the request.
    path: String,
    /// Which of the server's keys came with the request.
    pub api_key: Option<usize>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let map = serde_json::from_slice(body)
            .map_err(|cause| ApiError::bad(format!("the body is no JSON object: {cause}")))?;
        Ok(Self {
            map,
            path: String::new(),
            api_key: None,
        })
    }

    pub fn of(value: Value, path: String) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self {
                map,
                path,
                api_key: None,
            }),
            _ => Err(ApiError::at(&path, "must be an object")),
        }
    }

    pub fn path_of(&self, name: &str) -> String {
        match &*self.path {
            "" => name.into(),
            path => format!("{path}.{name}"),
        }
    }

    pub fn error(&self, name: &str, complaint: impl AsRef<str>) -> ApiError {
        ApiError::at(&self.path_of(name), complaint)
    }

    /// A null is as good as no field.
    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let taken = self.value(name).map(serde_json::from_value).transpose();
        taken.map_err(|cause| self.error(name, format!("is wrong: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .ok_or_else(|| self.error(name, "is missing"))
    }

    pub fn flag(&mut self, name: &str, usual: bool) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(usual))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(number) if !range.contains(&number) => Err(self.error(
                name,
                format!(
                    "must be from {} to {}, not {number}",
                    range.start(),
                    range.end()
                ),
            )),
            number => Ok(number),
        }
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.value(name)
            .map(|value| Self::of(value, self.path_of(name)))
            .transpose()
    }

    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let values: Vec<Value> = self.take(name)?.unwrap_or_default();
        let of = |(index, value)| Self::of(value, format!("{}[{index}]", self.path_of(name)));
        values.into_iter().enumerate().map(of).collect()
    }

    /// For fields that change no answer.
    pub fn ignore(&mut self, names: &[&str]) {
        self.map.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// For a field that we lack, and the value with which it does nothing.
    pub fn ignore_if(&mut self, name: &str, neutral: impl Into<Value>) {
        let neutral = neutral.into();
        let is_neutral = |value: &Value| {
            *value == neutral || value.is_number() && value.as_f64() == neutral.as_f64()
        };
        self.map
            .retain(|key, value| key != name || !is_neutral(value));
    }

    pub fn finish(self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self
                .error(name, "is not supported")
                .code("unsupported_parameter")),
            None => Ok(()),
        }
    }
}

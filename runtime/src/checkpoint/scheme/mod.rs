//! What a checkpoint's configs say about its quantisation, layer by layer.

mod compressed_tensors;
mod makers;

use std::collections::BTreeMap;
use std::path::Path;

use fancy_regex::Regex;
use itertools::Itertools;
use serde_json::Value;

use super::config::ConfigFile;
use super::files::QUANTIZATION_CONFIG;
use crate::core::{Error, Format, Result};

const IMPLEMENTED: &str =
    "FP8, ModelOpt's NVFP4, MXFP4, AWQ, GPTQ and compressed-tensors' packed integers are";

/// A layer's own name decides first, and then the first pattern that matches it. `None` leaves it unquantised.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scheme {
    named: BTreeMap<String, Option<LayerScheme>>,
    patterns: Vec<(Regex, Option<LayerScheme>)>,
    /// For any other layer.
    usual: Option<LayerScheme>,
    /// Each that any layer has, once.
    all: Vec<LayerScheme>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LayerScheme {
    pub format: Format,
    /// `None` if only weights are quantised.
    pub inputs: Option<InputScale>,
    pub container: Container,
    /// Whether a group's columns are scattered. Where there are tensors, those say that instead.
    pub has_act_order: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InputScale {
    /// The checkpoint has it.
    Static,
    /// It follows from each token, or each block of one.
    Dynamic,
}

/// Which tensors hold a quantised weight, and in what order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Container {
    /// Under the weight's own name, in its own order.
    Weight,
    /// gpt-oss's.
    Blocks,
    Awq,
    /// The first version stores each zero point less one.
    Gptq {
        is_v1: bool,
    },
    /// compressed-tensors'.
    PackQuantized,
}

impl LayerScheme {
    /// The group of each column, for random weights in act-order.
    pub fn scattered_groups(self, columns: usize) -> Option<Vec<u32>> {
        let groups = columns.div_ceil(self.format.block_columns());
        self.has_act_order.then(|| {
            (0..columns)
                .map(|column| (column % groups) as u32)
                .collect()
        })
    }

    fn of_floats(format: Format, inputs: Option<InputScale>) -> Self {
        Self {
            format,
            inputs,
            container: Container::Weight,
            has_act_order: false,
        }
    }

    fn weights_only(format: Format, container: Container) -> Self {
        Self {
            container,
            ..Self::of_floats(format, None)
        }
    }
}

impl Scheme {
    pub fn of_conversion() -> Self {
        let usual = LayerScheme::of_floats(Format::FP8, Some(InputScale::Dynamic));
        Self {
            all: vec![usual],
            ..Self::uniform(usual)
        }
    }

    fn uniform(usual: LayerScheme) -> Self {
        Self {
            usual: Some(usual),
            ..Self::default()
        }
    }

    /// ModelOpt may describe a `folder` in a file of its own.
    pub(super) fn read(config: &ConfigFile, folder: Option<&Path>) -> Result<Option<Self>> {
        let own =
            folder.map(|folder| ConfigFile::open_if_present(&folder.join(QUANTIZATION_CONFIG)));
        let mut scheme = if let Some(own) = own.transpose()?.flatten() {
            makers::model_opt(&own.section("quantization")?.unwrap_or(own))?
        } else if let Some(section) = Self::section_of(config)? {
            match section.get::<String>("quant_method")?.as_deref() {
                Some("fp8") => makers::fp8(&section),
                Some("mxfp4") => makers::mxfp4(&section),
                Some("awq") => makers::awq(&section),
                Some("gptq") => makers::gptq(&section),
                Some("compressed-tensors") => compressed_tensors::read(&section),
                Some("modelopt") => makers::model_opt(&section),
                None if section.json("quant_algo").is_some() => makers::model_opt(&section),
                Some(other) => Err(refusal(&section, "quant_method", other)),
                None => Err(section.missing("quant_method", &[])),
            }?
        } else {
            return Ok(None);
        };
        let patterns = scheme.patterns.iter().map(|(_, layer)| layer);
        let all = [&scheme.usual]
            .into_iter()
            .chain(patterns)
            .chain(scheme.named.values());
        scheme.all = all.flatten().copied().unique().collect();
        Ok(Some(scheme).filter(|scheme| !scheme.all.is_empty()))
    }

    /// As in transformers, that of the text model serves if the whole has none.
    fn section_of(config: &ConfigFile) -> Result<Option<ConfigFile>> {
        match config.section("quantization_config")? {
            None => config.text()?.section("quantization_config"),
            own => Ok(own),
        }
    }

    pub fn formats(&self) -> impl Iterator<Item = Format> {
        self.all.iter().map(|layer| layer.format)
    }

    /// As in `fp8 and int4`.
    pub fn name(&self) -> String {
        self.formats()
            .map(|format| format.to_string())
            .unique()
            .join(" and ")
    }

    /// That of the layer with this weight, going by names alone.
    pub fn of_weight(&self, tensor: &str) -> Option<LayerScheme> {
        let layer = tensor.strip_suffix(".weight").unwrap_or(tensor);
        let mut places = std::iter::successors(Some(layer), |name| Some(name.rsplit_once('.')?.0));
        if let Some(&named) = places.find_map(|name| self.named.get(name)) {
            return named;
        }
        let mut patterns = self.patterns.iter();
        let matched = patterns.find(|(pattern, _)| pattern.is_match(layer).unwrap_or(false));
        matched.map_or(self.usual, |&(_, scheme)| scheme)
    }

    /// What a stored tensor may be in, the likeliest first. Makers match names in different ways, and against
    /// those of modules, so the tensors have the last word.
    pub(super) fn candidates(&self, tensor: &str) -> impl Iterator<Item = LayerScheme> {
        let named = (self.all.len() > 1)
            .then(|| self.of_weight(tensor))
            .flatten();
        named.into_iter().chain(self.all.iter().copied())
    }

    fn add_pattern(
        &mut self,
        (section, key): (&ConfigFile, &str),
        regex: &str,
        layer: Option<LayerScheme>,
    ) -> Result<()> {
        let pattern = Regex::new(regex).map_err(|cause| {
            section.error_at(key, &format!("has the pattern {regex:?}: {cause}"))
        })?;
        self.patterns.push((pattern, layer));
        Ok(())
    }

    /// Leaves out the layers that the first of these keys lists.
    fn without(
        mut self,
        section: &ConfigFile,
        keys: &[&str],
        regex: impl Fn(&str) -> String,
    ) -> Result<Self> {
        let (key, names) = section.first::<Vec<String>>(keys)?.unwrap_or_default();
        for name in names {
            self.add_pattern((section, key), &regex(&name), None)?;
        }
        Ok(self)
    }
}

fn refusal(section: &ConfigFile, key: &str, name: &str) -> Error {
    let cause =
        format!("says the weights are quantised ({name}), which is not implemented; {IMPLEMENTED}");
    section.error_at(key, &cause)
}

/// Refuses any other value than these. An absent key passes.
fn expect(section: &ConfigFile, key: &str, allowed: &[Value]) -> Result<()> {
    match section.json(key) {
        Some(value) if !allowed.contains(value) => {
            let allowed = allowed.iter().join(" or ");
            Err(section.mismatch(key, &format!("{allowed}: nothing else is implemented")))
        }
        _ => Ok(()),
    }
}

/// The format of integers whose width is under `bits_key`. A group size of -1 stands for a whole row.
fn integers(
    section: &ConfigFile,
    bits_key: &str,
    usual_group: i64,
    has_zero_points: bool,
) -> Result<Format> {
    expect(section, bits_key, &[4.into(), 8.into()])?;
    let group_size = match section.get("group_size")?.unwrap_or(usual_group) {
        -1 => Format::WHOLE_ROW,
        size @ 1.. => (size as usize).min(Format::WHOLE_ROW),
        _ => return Err(section.mismatch("group_size", "-1 or a positive number")),
    };
    let bits = section.get::<i64>(bits_key)?.unwrap_or(4);
    Ok(Format::integers(bits as usize, group_size, has_zero_points))
}

//! What a checkpoint's configs say about its quantisation.

use std::path::Path;

use fancy_regex::{Regex, escape};
use serde_json::{Value, json};

use super::config::ConfigFile;
use super::files::QUANTIZATION_CONFIG;
use crate::core::{Error, Format, Result};

const IMPLEMENTED: &str =
    "FP8 from DeepSeek, ModelOpt and compressed-tensors, and NVFP4 from ModelOpt, are";

#[derive(Clone, Debug)]
pub(crate) struct Scheme {
    pub format: Format,
    /// `None` if only weights are quantised.
    pub inputs: Option<InputScale>,
    /// Layers that stay unquantised. Where there are tensors, their types say that instead.
    left_out: Vec<Regex>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InputScale {
    /// The checkpoint has it.
    Static,
    /// It follows from each token, or each block of one.
    Dynamic,
}

impl Scheme {
    pub fn of_conversion() -> Self {
        Self {
            format: Format::FP8,
            inputs: Some(InputScale::Dynamic),
            left_out: Vec::new(),
        }
    }

    /// ModelOpt may describe a `folder` in a file of its own.
    pub(super) fn read(config: &ConfigFile, folder: Option<&Path>) -> Result<Option<Self>> {
        if let Some(folder) = folder
            && let Some(own) = ConfigFile::open_if_present(&folder.join(QUANTIZATION_CONFIG))?
        {
            return model_opt(&own.section("quantization")?.unwrap_or(own));
        }
        let Some(section) = config.section("quantization_config")? else {
            return Ok(None);
        };
        match section.get::<String>("quant_method")?.as_deref() {
            Some("fp8") => fp8(&section).map(Some),
            Some("compressed-tensors") => compressed_tensors(&section),
            Some("modelopt") => model_opt(&section),
            None if section.json("quant_algo").is_some() => model_opt(&section),
            Some(other) => Err(refusal(&section, "quant_method", other)),
            None => Err(section.missing("quant_method", &[])),
        }
    }

    pub fn leaves_out(&self, tensor: &str) -> bool {
        let layer = tensor.strip_suffix(".weight").unwrap_or(tensor);
        self.left_out
            .iter()
            .any(|pattern| pattern.is_match(layer).unwrap_or(false))
    }
}

fn refusal(section: &ConfigFile, key: &str, name: &str) -> Error {
    section.error_at(
        key,
        &format!(
            "says the weights are quantised ({name}), which is not implemented; {IMPLEMENTED}"
        ),
    )
}

/// Refuses any other value than these. An absent key passes.
fn expect(section: &ConfigFile, key: &str, allowed: &[Value]) -> Result<()> {
    match section.json(key) {
        Some(value) if !allowed.contains(value) => {
            let allowed = Vec::from_iter(allowed.iter().map(Value::to_string));
            Err(section.mismatch(
                key,
                &format!("{}: nothing else is implemented", allowed.join(" or ")),
            ))
        }
        _ => Ok(()),
    }
}

fn patterns(
    section: &ConfigFile,
    keys: &[&str],
    regex: impl Fn(&str) -> String,
) -> Result<Vec<Regex>> {
    let (key, names) = section.first::<Vec<String>>(keys)?.unwrap_or_default();
    let compile = |name: &String| {
        Regex::new(&regex(name))
            .map_err(|cause| section.error_at(key, &format!("has {name:?}: {cause}")))
    };
    names.iter().map(compile).collect()
}

/// DeepSeek's, which without blocks is that of AutoFP8.
fn fp8(section: &ConfigFile) -> Result<Scheme> {
    expect(section, "fmt", &[json!("e4m3")])?;
    expect(section, "weight_block_size", &[json!([128, 128])])?;
    let has_blocks = section.json("weight_block_size").is_some();
    let kinds = [json!("dynamic"), json!("static")];
    expect(
        section,
        "activation_scheme",
        &kinds[..if has_blocks { 1 } else { 2 }],
    )?;
    let is_static = section.json("activation_scheme") == Some(&kinds[1]);
    Ok(Scheme {
        format: if has_blocks {
            Format::FP8_BLOCKS
        } else {
            Format::FP8
        },
        inputs: Some(if is_static {
            InputScale::Static
        } else {
            InputScale::Dynamic
        }),
        left_out: patterns(
            section,
            &["modules_to_not_convert", "ignored_layers"],
            |name| format!(r"(^|\.){}($|\.)", escape(name)),
        )?,
    })
}

fn model_opt(section: &ConfigFile) -> Result<Option<Scheme>> {
    let format = match section.get::<String>("quant_algo")?.as_deref() {
        // Only the cache was calibrated.
        None => return Ok(None),
        Some("FP8") => Format::FP8,
        Some("NVFP4") => Format::NVFP4,
        Some(other) => return Err(refusal(section, "quant_algo", other)),
    };
    if format == Format::NVFP4 {
        expect(section, "group_size", &[json!(format.block_columns())])?;
    }
    let glob = |name: &str| {
        format!(
            "^{}$",
            Vec::from_iter(name.split('*').map(escape)).join(".*")
        )
    };
    Ok(Some(Scheme {
        format,
        inputs: Some(InputScale::Static),
        left_out: patterns(section, &["exclude_modules", "ignore"], glob)?,
    }))
}

fn compressed_tensors(section: &ConfigFile) -> Result<Option<Scheme>> {
    let layouts = ["float-quantized", "naive-quantized", "dense"];
    if let Some(layout) = section
        .get::<String>("format")?
        .filter(|layout| !layouts.contains(&&**layout))
    {
        return Err(refusal(
            section,
            "format",
            &format!("compressed-tensors, {layout}"),
        ));
    }
    expect(section, "transform_config", &[json!({})])?;
    if let Some(sparsity) = section.section("sparsity_config")? {
        expect(&sparsity, "format", &[json!("dense")])?;
    }
    let Some(groups) = section.section("config_groups")? else {
        return Ok(None);
    };
    let mut found = None;
    for key in groups.keys() {
        let group = groups
            .section(key)?
            .map(|group| of_group(&group))
            .transpose()?;
        if found
            .zip(group)
            .is_some_and(|(first, group)| first != group)
        {
            return Err(groups.error_at(
                key,
                "differs from the group before it, and mixed schemes are not implemented",
            ));
        }
        found = found.or(group);
    }
    let regex = |name: &str| match name.strip_prefix("re:") {
        Some(regex) => format!("^(?:{regex})"),
        None => format!("^{}$", escape(name)),
    };
    let left_out = patterns(section, &["ignore"], regex)?;
    Ok(found.map(|(format, inputs)| Scheme {
        format,
        inputs,
        left_out,
    }))
}

fn of_group(group: &ConfigFile) -> Result<(Format, Option<InputScale>)> {
    let is_fp8 = |numbers: &ConfigFile, strategies: &[&str]| {
        expect(numbers, "type", &[json!("float")])?;
        expect(numbers, "num_bits", &[json!(8)])?;
        expect(numbers, "symmetric", &[json!(true)])?;
        expect(
            numbers,
            "strategy",
            &Vec::from_iter(strategies.iter().map(|name| json!(name))),
        )
    };
    let weights = group
        .section("weights")?
        .ok_or_else(|| group.missing("weights", &[]))?;
    is_fp8(&weights, &["tensor", "channel", "block"])?;
    expect(&weights, "block_structure", &[json!([128, 128])])?;
    let (format, strategies): (_, &[_]) = match weights.json("strategy") == Some(&json!("block")) {
        true => (Format::FP8_BLOCKS, &["group"]),
        false => (Format::FP8, &["tensor", "token"]),
    };
    let Some(inputs) = group.section("input_activations")? else {
        return Ok((format, None));
    };
    is_fp8(&inputs, strategies)?;
    if format == Format::FP8_BLOCKS {
        expect(&inputs, "group_size", &[json!(format.block_columns())])?;
        expect(&inputs, "dynamic", &[json!(true)])?;
    }
    let is_dynamic = inputs
        .get("dynamic")?
        .unwrap_or(format == Format::FP8_BLOCKS);
    Ok((
        format,
        Some(if is_dynamic {
            InputScale::Dynamic
        } else {
            InputScale::Static
        }),
    ))
}

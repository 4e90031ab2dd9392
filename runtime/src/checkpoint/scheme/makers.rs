//! The configs of DeepSeek, ModelOpt, gpt-oss, AWQ and GPTQ.

use fancy_regex::escape;
use itertools::Itertools;
use serde_json::json;

use super::{Container, InputScale, LayerScheme, Scheme, expect, integers, refusal};
use crate::checkpoint::ConfigFile;
use crate::core::{Format, Result};

const NOT_CONVERTED: &str = "modules_to_not_convert";
const USUAL_GROUP: i64 = 128;

fn glob(name: &str) -> String {
    name.split('*').map(escape).join(".*")
}

/// Matches whole words, anywhere in a name.
fn words(name: &str) -> String {
    format!(r"(^|\.){}($|\.)", glob(name))
}

/// DeepSeek's, which without blocks is that of AutoFP8.
pub(super) fn fp8(section: &ConfigFile) -> Result<Scheme> {
    expect(section, "fmt", &[json!("e4m3")])?;
    expect(section, "weight_block_size", &[json!([128, 128])])?;
    let kinds = [json!("dynamic"), json!("static")];
    let (format, kinds) = match section.json("weight_block_size") {
        Some(_) => (Format::FP8_BLOCKS, &kinds[..1]),
        None => (Format::FP8, &kinds[..]),
    };
    expect(section, "activation_scheme", kinds)?;
    let inputs = match section.json("activation_scheme") == Some(&json!("static")) {
        true => InputScale::Static,
        false => InputScale::Dynamic,
    };
    Scheme::uniform(LayerScheme::of_floats(format, Some(inputs))).without(
        section,
        &[NOT_CONVERTED, "ignored_layers"],
        words,
    )
}

pub(super) fn model_opt(section: &ConfigFile) -> Result<Scheme> {
    let mut scheme = Scheme::default();
    if section.json("quant_algo") == Some(&json!("MIXED_PRECISION")) {
        let layers = section.section("quantized_layers")?;
        let layers = layers.ok_or_else(|| section.missing("quantized_layers", &[]))?;
        for name in layers.keys() {
            let layer = layers.object(name)?.map(|it| model_opt_layer(&it));
            scheme
                .named
                .insert(name.into(), layer.transpose()?.flatten());
        }
    } else {
        scheme.usual = model_opt_layer(section)?;
    }
    scheme.without(section, &["exclude_modules", "ignore"], |name| {
        format!("^{}$", glob(name))
    })
}

fn model_opt_layer(section: &ConfigFile) -> Result<Option<LayerScheme>> {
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
    Ok(Some(LayerScheme::of_floats(
        format,
        Some(InputScale::Static),
    )))
}

/// transformers quantises only experts.
pub(super) fn mxfp4(section: &ConfigFile) -> Result<Scheme> {
    let mut scheme = Scheme::default().without(section, &[NOT_CONVERTED], words)?;
    let experts = LayerScheme::weights_only(Format::MXFP4, Container::Blocks);
    scheme.add_pattern((section, "quant_method"), &words("experts"), Some(experts))?;
    Ok(scheme)
}

pub(super) fn awq(section: &ConfigFile) -> Result<Scheme> {
    expect(section, "bits", &[json!(4)])?;
    let layout = section.first::<String>(&["version", "format"])?;
    if let Some((key, layout)) = layout.filter(|(_, layout)| !layout.eq_ignore_ascii_case("gemm")) {
        return Err(refusal(section, key, &format!("awq, {layout}")));
    }
    if section.json("backend") == Some(&json!("llm-awq")) {
        return Err(refusal(section, "backend", "llm-awq"));
    }
    let format = integers(section, "bits", USUAL_GROUP, true)?;
    Scheme::uniform(LayerScheme::weights_only(format, Container::Awq)).without(
        section,
        &[NOT_CONVERTED],
        words,
    )
}

/// GPTQModel's `dynamic` has patterns that leave layers out, after `-:`, or that change their settings.
pub(super) fn gptq(section: &ConfigFile) -> Result<Scheme> {
    let mut scheme = Scheme::uniform(gptq_layer(section)?);
    let Some(dynamic) = section.section("dynamic")? else {
        return Ok(scheme);
    };
    for key in dynamic.keys().sorted_by_key(|key| !key.starts_with("-:")) {
        let (pattern, layer) = match (key.strip_prefix("-:"), dynamic.object(key)) {
            (Some(pattern), _) => (pattern, None),
            (None, changes) => {
                let settings = changes?
                    .into_iter()
                    .fold(section.clone(), ConfigFile::updated);
                (
                    key.strip_prefix("+:").unwrap_or(key),
                    Some(gptq_layer(&settings)?),
                )
            }
        };
        scheme.add_pattern((section, "dynamic"), &format!("^(?:{pattern})"), layer)?;
    }
    Ok(scheme)
}

fn gptq_layer(section: &ConfigFile) -> Result<LayerScheme> {
    let layout = section.first::<String>(&["checkpoint_format", "format"])?;
    let is_v1 = match layout.map(|(key, layout)| (key, layout.to_lowercase())) {
        None => true,
        Some((_, layout)) if layout == "gptq" || layout == "gptq_v2" => layout == "gptq",
        Some((key, layout)) => return Err(refusal(section, key, &format!("gptq, {layout}"))),
    };
    expect(section, "is_marlin_format", &[json!(false)])?;
    // Rotated weights need their inputs rotated as well.
    if section.is_set("rotation") {
        return Err(refusal(section, "rotation", "gptq, with a rotation"));
    }
    let is_symmetric = section.get("sym")?.unwrap_or(true);
    let format = integers(section, "bits", USUAL_GROUP, !is_symmetric)?;
    let is_set = |key| section.is_set(key);
    Ok(LayerScheme {
        has_act_order: is_set("desc_act") && !is_set("static_groups"),
        ..LayerScheme::weights_only(format, Container::Gptq { is_v1 })
    })
}

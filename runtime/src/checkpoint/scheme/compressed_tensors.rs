//! The config of compressed-tensors, whose groups may differ in format.

use serde_json::{Value, json};

use super::{Container, InputScale, LayerScheme, Scheme, expect, integers, refusal};
use crate::checkpoint::ConfigFile;
use crate::core::{Format, Result};

const PACKED: &str = "pack-quantized";
const LAYOUTS: [&str; 5] = [
    "float-quantized",
    "naive-quantized",
    "dense",
    "mixed-precision",
    PACKED,
];

pub(super) fn read(section: &ConfigFile) -> Result<Scheme> {
    let layout = layout_of(section)?;
    expect(section, "transform_config", &[json!({})])?;
    if let Some(sparsity) = section.section("sparsity_config")? {
        expect(&sparsity, "format", &[json!("dense")])?;
    }
    if let Some(cache) = section.section("kv_cache_scheme")? {
        expect(&cache, "type", &[json!("float")])?;
        expect(&cache, "num_bits", &[json!(8)])?;
    }
    let mut scheme = Scheme::default();
    add_targets(&mut scheme, section, "ignore", None)?;
    let Some(groups) = section.section("config_groups")? else {
        return Ok(scheme);
    };
    for key in groups.keys() {
        let Some(group) = groups.object(key)? else {
            continue;
        };
        let weights = group
            .section("weights")?
            .ok_or_else(|| group.missing("weights", &[]))?;
        expect(&group, "output_activations", &[Value::Null])?;
        let layer = match layout_of(&group)?.or_else(|| layout.clone()).as_deref() {
            Some(PACKED) => of_integers(&group, &weights),
            // Its weights are stored whole, and transformers rounds them as it runs.
            Some("dense") => Err(refusal(section, "format", "compressed-tensors, dense")),
            _ => of_fp8(&group, &weights),
        }?;
        add_targets(&mut scheme, &group, "targets", Some(layer))?;
        if !group.is_set("targets") {
            scheme.usual.get_or_insert(layer);
        }
    }
    Ok(scheme)
}

fn layout_of(section: &ConfigFile) -> Result<Option<String>> {
    match section.get::<String>("format")? {
        Some(layout) if !LAYOUTS.contains(&&*layout) => Err(refusal(
            section,
            "format",
            &format!("compressed-tensors, {layout}"),
        )),
        layout => Ok(layout),
    }
}

/// A target is a pattern, a class such as `Linear`, or a layer's name.
fn add_targets(
    scheme: &mut Scheme,
    section: &ConfigFile,
    key: &str,
    layer: Option<LayerScheme>,
) -> Result<()> {
    for target in section.get::<Vec<String>>(key)?.unwrap_or_default() {
        if let Some(pattern) = target.strip_prefix("re:") {
            scheme.add_pattern((section, key), &format!("^(?:{pattern})"), layer)?;
        } else if target == "Linear" {
            scheme.usual = scheme.usual.or(layer);
        } else {
            scheme.named.entry(target).or_insert(layer);
        }
    }
    Ok(())
}

fn expect_strategy(numbers: &ConfigFile, strategies: &[&str]) -> Result<()> {
    expect(
        numbers,
        "strategy",
        &Vec::from_iter(strategies.iter().copied().map(Value::from)),
    )
}

fn of_integers(group: &ConfigFile, weights: &ConfigFile) -> Result<LayerScheme> {
    expect(weights, "type", &[json!("int")])?;
    expect_strategy(weights, &["group", "channel"])?;
    expect(group, "input_activations", &[Value::Null])?;
    let is_symmetric = weights.get("symmetric")?.unwrap_or(true);
    let format = integers(weights, "num_bits", -1, !is_symmetric)?;
    let scattering = [json!("group"), json!("dynamic"), json!(true)];
    Ok(LayerScheme {
        has_act_order: weights
            .json("actorder")
            .is_some_and(|order| scattering.contains(order)),
        ..LayerScheme::weights_only(format, Container::PackQuantized)
    })
}

fn of_fp8(group: &ConfigFile, weights: &ConfigFile) -> Result<LayerScheme> {
    let expect_fp8 = |numbers: &ConfigFile, strategies: &[&str]| {
        expect(numbers, "type", &[json!("float")])?;
        expect(numbers, "num_bits", &[json!(8)])?;
        expect(numbers, "symmetric", &[json!(true)])?;
        expect_strategy(numbers, strategies)
    };
    expect_fp8(weights, &["tensor", "channel", "block"])?;
    expect(weights, "block_structure", &[json!([128, 128])])?;
    let has_blocks = weights.json("strategy") == Some(&json!("block"));
    let (format, strategies): (_, &[_]) = match has_blocks {
        true => (Format::FP8_BLOCKS, &["group"]),
        false => (Format::FP8, &["tensor", "token"]),
    };
    let Some(inputs) = group.section("input_activations")? else {
        return Ok(LayerScheme::of_floats(format, None));
    };
    expect_fp8(&inputs, strategies)?;
    if has_blocks {
        expect(&inputs, "group_size", &[json!(format.block_columns())])?;
        expect(&inputs, "dynamic", &[json!(true)])?;
    }
    let scale = match inputs.get("dynamic")?.unwrap_or(has_blocks) {
        true => InputScale::Dynamic,
        false => InputScale::Static,
    };
    Ok(LayerScheme::of_floats(format, Some(scale)))
}

//! The names that trainers give a diffusion model's layers, which are those of its makers' own code.
//! `trainers.json` has them for each `_class_name`.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::checkpoint::ConfigFile;

/// What trainers put before a name, once its dots are underscores.
const PREFIXES: [&str; 4] = [
    "diffusion_model_",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
];

#[derive(Default)]
pub(crate) struct Trainers(Vec<Table>);

#[derive(Deserialize)]
struct Table {
    classes: Vec<String>,
    /// The layers of diffusers that each one's outputs are divided among. `*` is a block's index.
    layers: BTreeMap<String, Vec<String>>,
    /// The layers of diffusers that have the halves of their outputs the other way round.
    #[serde(default)]
    swapped: Vec<String>,
    /// Whether diffusers applies `diff_b`.
    #[serde(default)]
    diff_b: bool,
}

impl Trainers {
    pub(super) fn of(config: &ConfigFile) -> Self {
        let tables = serde_json::from_str(include_str!("trainers.json"));
        let mut tables: Vec<Table> = tables.expect("a test reads the file");
        let class = config.json("_class_name").and_then(|class| class.as_str());
        tables.retain(|table| table.classes.iter().any(|it| Some(it.as_str()) == class));
        Self(tables)
    }

    /// A name as kohya's trainer spells it, without any prefix.
    pub fn flatten(&self, name: &str) -> String {
        let flat = name.replace('.', "_");
        let rest = PREFIXES.iter().find_map(|prefix| flat.strip_prefix(prefix));
        rest.unwrap_or(&flat).to_owned()
    }

    /// What diffusers calls the layers that a trainer has as one.
    pub fn layers(&self, name: &str) -> Option<Vec<String>> {
        let flat = self.flatten(name);
        let mut rules = self.0.iter().flat_map(|table| &table.layers);
        rules.find_map(|(pattern, layers)| {
            let pattern = pattern.replace('.', "_");
            let index = match pattern.split_once('*') {
                Some((before, after)) => flat.strip_prefix(before)?.strip_suffix(after)?,
                None => (pattern == flat).then_some("0")?,
            };
            index.parse::<usize>().ok()?;
            Some(
                layers
                    .iter()
                    .map(|layer| layer.replace('*', index))
                    .collect(),
            )
        })
    }

    /// Whether what an adapter calls `name` has the halves of the `layer`'s outputs the other way round.
    pub fn swap_halves(&self, name: &str, layer: &str) -> bool {
        let mut swapped = self.0.iter().flat_map(|table| &table.swapped);
        swapped.any(|it| it == layer) && self.layers(name).is_some()
    }

    pub(super) fn change_biases(&self) -> bool {
        self.0.iter().any(|table| table.diff_b)
    }
}

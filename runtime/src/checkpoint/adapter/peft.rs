//! What PEFT's config says: which layers an adapter is for, and at what scales.

use fancy_regex::Regex;

use crate::checkpoint::ConfigFile;
use crate::core::Result;

/// With these, a layer gains something other than one product.
const VARIANTS: [&str; 9] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// The `init_lora_weights` that begin thus also change the model's own weights, at each load.
const REBASING_INITS: [&str; 5] = ["astra", "corda", "loftq", "olora", "pissa"];
const USUAL_ALPHA: f64 = 8.0;

/// The default is for a file without a config: all its layers apply, at a scale of 1.
#[derive(Default)]
pub(crate) struct PeftConfig {
    alpha: Option<f64>,
    /// The first that fits a layer counts.
    alphas: Vec<(Regex, f64)>,
    /// Whether alpha is divided by the root of the rank.
    uses_rslora: bool,
    modules: Option<Modules>,
    excluded: Option<Modules>,
    parameters: Vec<String>,
    /// If any are listed, the indices of the layers that `modules` are in.
    layers: Vec<usize>,
    /// Each captures such an index.
    layer_patterns: Vec<Regex>,
    modules_to_save: Vec<String>,
    /// Whether a tied head is a target along with its table.
    pub ensures_tying: bool,
}

enum Modules {
    /// Whole names, or their ends.
    Listed(Vec<String>),
    Pattern(Regex),
}

impl PeftConfig {
    pub(super) fn read(config: &ConfigFile) -> Result<Self> {
        refuse_variants(config)?;
        let mut alphas = Vec::new();
        if let Some(patterns) = config.section("alpha_pattern")? {
            for key in patterns.keys() {
                let pattern = regex(&patterns, key, &format!(r"^(.*\.)?({key})$"))?;
                alphas.push((pattern, patterns.require(key)?));
            }
        }
        let mut lists: Vec<String> = config.one_or_many("layers_pattern", "a string")?;
        lists.retain(|name| !name.is_empty());
        let mut starts = Vec::from_iter(lists.iter().map(|name| format!(r"(?:^|.*?\.){name}")));
        starts.extend(lists.is_empty().then(|| r".*?\.[^.]*".to_owned()));
        let index_after = |start| {
            regex(
                config,
                "layers_pattern",
                &format!(r"^{start}\.(?P<index>\d+)\."),
            )
        };
        Ok(Self {
            alpha: Some(config.get("lora_alpha")?.unwrap_or(USUAL_ALPHA)),
            alphas,
            ensures_tying: config.is_set("ensure_weight_tying"),
            uses_rslora: config.is_set("use_rslora"),
            modules: Modules::read(config, "target_modules")?,
            excluded: Modules::read(config, "exclude_modules")?,
            parameters: config.one_or_many("target_parameters", "a string")?,
            layers: config.one_or_many("layers_to_transform", "an index")?,
            layer_patterns: starts.iter().map(index_after).collect::<Result<_>>()?,
            modules_to_save: config.one_or_many("modules_to_save", "a string")?,
        })
    }

    /// The name by which the config selects this layer, if it does: its own, or its weight's.
    pub fn target(&self, layer: &str) -> Option<String> {
        let weight = format!("{layer}.weight");
        if is_listed(&self.parameters, &weight) {
            return Some(weight);
        }
        let is_target = match &self.modules {
            None => self.parameters.is_empty(),
            Some(Modules::Listed(names)) if !names.iter().any(|name| name == layer) => {
                is_listed(names, layer) && self.is_in_chosen_layer(layer)
            }
            Some(modules) => modules.hold(layer),
        };
        let is_excluded = self.excluded.as_ref().is_some_and(|it| it.hold(layer));
        (is_target && !is_excluded).then(|| layer.to_owned())
    }

    /// Whether the adapter can be for this tensor of stacked experts.
    pub fn may_target_stack(&self, stack: &str) -> bool {
        self.parameters.is_empty() || is_listed(&self.parameters, stack)
    }

    /// Whether the tensor is in a module that PEFT copies for the adapter, which ends any tie.
    pub fn copies(&self, tensor: &str) -> bool {
        let mut modules = tensor.match_indices('.').map(|(end, _)| &tensor[..end]);
        modules.any(|module| self.modules_to_save.iter().any(|end| module.ends_with(end)))
    }

    /// `alpha` is the layer's own, if the file has one.
    pub fn scale(&self, target: &str, rank: usize, alpha: Option<f64>) -> f32 {
        let patterned = self
            .alphas
            .iter()
            .find(|(pattern, _)| matches(pattern, target));
        let alpha = alpha.or(patterned.map(|&(_, alpha)| alpha)).or(self.alpha);
        let divisor = match self.uses_rslora {
            true => (rank as f64).sqrt(),
            false => rank as f64,
        };
        alpha.map_or(1.0, |alpha| (alpha / divisor) as f32)
    }

    fn is_in_chosen_layer(&self, layer: &str) -> bool {
        let index = |pattern: &Regex| {
            pattern
                .captures(layer)
                .ok()??
                .name("index")?
                .as_str()
                .parse()
                .ok()
        };
        self.layers.is_empty()
            || (self.layer_patterns.iter().find_map(index))
                .is_some_and(|it| self.layers.contains(&it))
    }
}

fn refuse_variants(config: &ConfigFile) -> Result<()> {
    if let Some(kind) = config.get::<String>("peft_type")? {
        config.one_of("peft_type", &kind, &["LORA"])?;
    }
    if let Some(key) = VARIANTS.into_iter().find(|key| config.is_set(key)) {
        return Err(config.error_at(key, "is not implemented; have PEFT merge the adapter"));
    }
    let key = "init_lora_weights";
    match config.json(key).and_then(|value| value.as_str()) {
        Some(init)
            if REBASING_INITS
                .iter()
                .any(|it| init.to_lowercase().starts_with(it)) =>
        {
            let complaint = format!(
                "is {init:?}, so the adapter belongs to changed weights; have PEFT merge it, or \
                 convert it to a plain LoRA"
            );
            Err(config.error_at(key, &complaint))
        }
        _ => Ok(()),
    }
}

impl Modules {
    fn read(config: &ConfigFile, key: &str) -> Result<Option<Self>> {
        Ok(match config.json(key).map(|value| value.as_str()) {
            None => None,
            Some(None) => Some(Self::Listed(config.one_or_many(key, "a string")?)),
            Some(Some("all-linear")) => Some(Self::Pattern(regex(config, key, "^(?!lm_head$)")?)),
            Some(Some(pattern)) => Some(Self::Pattern(regex(
                config,
                key,
                &format!("^(?:{pattern})$"),
            )?)),
        })
    }

    fn hold(&self, layer: &str) -> bool {
        match self {
            Self::Listed(names) => is_listed(names, layer),
            Self::Pattern(pattern) => matches(pattern, layer),
        }
    }
}

fn is_listed(ends: &[String], name: &str) -> bool {
    let mut starts = ends.iter().filter_map(|end| name.strip_suffix(end));
    starts.any(|start| start.is_empty() || start.ends_with('.'))
}

fn regex(config: &ConfigFile, key: &str, pattern: &str) -> Result<Regex> {
    let refuse = |cause| config.error_at(key, &format!("is no regular expression: {cause}"));
    Regex::new(pattern).map_err(refuse)
}

fn matches(pattern: &Regex, name: &str) -> bool {
    pattern.is_match(name).unwrap_or(false)
}

//! LoRA files as PEFT, diffusers and the diffusion trainers save them, whatever the model.

mod peft;
mod trainers;
mod update;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::peft::PeftConfig;
use self::trainers::Trainers;
use crate::checkpoint::tensors::MappedFile;
use crate::checkpoint::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, ConfigFile, TensorRef, is_present};
use crate::core::{AdaptedPart, Error, Result};

pub(crate) use self::update::{Factor, Update};

const PEFT_PREFIX: &str = "base_model.model.";
/// What diffusers puts before the names of a pipeline's transformer, and of their settings.
const PIPELINE_PREFIX: &str = "transformer.";
const TEXT_ENCODER_PREFIXES: [&str; 2] = ["text_encoder", "lora_te"];
/// Where diffusers keeps PEFT's config in a file's header.
const METADATA: &str = "lora_adapter_metadata";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Down,
    Up,
    UpBias,
    /// Added to the layer's bias, whatever the alpha.
    BiasChange,
    TableDown,
    TableUp,
    Alpha,
}

const ENDINGS: [(&str, Role); 19] = [
    (".lora_A.weight", Role::Down),
    (".lora_B.weight", Role::Up),
    (".lora_B.bias", Role::UpBias),
    (".lora_A.default.weight", Role::Down),
    (".lora_B.default.weight", Role::Up),
    (".lora.down.weight", Role::Down),
    (".lora.up.weight", Role::Up),
    (".lora_down.weight", Role::Down),
    (".lora_up.weight", Role::Up),
    (".lora_linear_layer.down.weight", Role::Down),
    (".lora_linear_layer.up.weight", Role::Up),
    (".down.weight", Role::Down),
    (".up.weight", Role::Up),
    (".lora_embedding_A", Role::TableDown),
    (".lora_embedding_B", Role::TableUp),
    (".lora_embedding_A.default", Role::TableDown),
    (".lora_embedding_B.default", Role::TableUp),
    (".diff_b", Role::BiasChange),
    (".alpha", Role::Alpha),
];

pub(crate) struct Adapter {
    pub path: PathBuf,
    /// The user's, on top of each layer's own.
    pub scale: f32,
    pub peft: PeftConfig,
    pub trainers: Trainers,
    /// By the layer's name, without PEFT's prefix or a pipeline's.
    pub layers: BTreeMap<String, Lora>,
    /// Those that replace the model's, by its names for them.
    pub whole: BTreeMap<String, TensorRef>,
    /// Those that have no meaning here.
    pub strays: Vec<String>,
    /// How many tensors are for text encoders that do not take them.
    pub for_text_encoders: usize,
    /// Tells adapters apart wherever they lie.
    pub digest: u64,
}

/// What one layer gains: the product of `up` and `down`.
pub(crate) struct Lora {
    /// `[rank, inputs]`, where the inputs may have several dimensions.
    pub down: TensorRef,
    /// `[outputs, rank]`
    pub up: TensorRef,
    pub rank: usize,
    /// Whether the layer is an embedding, whose inputs are its ids.
    pub is_for_table: bool,
    /// Scaled as the product is.
    pub up_bias: Option<TensorRef>,
    pub bias_change: Option<TensorRef>,
    pub alpha: Option<f64>,
}

impl Adapter {
    /// `path` is a safetensors file, or the folder that PEFT has saved one in.
    pub fn file_at(path: &Path) -> PathBuf {
        match path.is_dir() {
            true => path.join(ADAPTER_WEIGHTS),
            false => path.to_owned(),
        }
    }

    /// For the checkpoint that has this `config`.
    pub(super) fn open(
        path: &Path,
        scale: f32,
        config: &ConfigFile,
        part: &AdaptedPart,
    ) -> Result<Self> {
        let path = Self::file_at(path);
        let pickle = path.with_extension("bin");
        if !is_present(&path) && is_present(&pickle) {
            return Err(Error::file(
                &pickle,
                "only adapters in safetensors are read",
            ));
        }
        let file = MappedFile::open(path.clone())?;
        if !scale.is_finite() {
            return Err(Error::file(&path, format!("its scale cannot be {scale}")));
        }
        let tensors = Vec::from_iter(TensorRef::all(&file));
        if tensors.is_empty() {
            return Err(Error::file(&path, "it holds no tensors"));
        }
        let is_diffusion = config.is_from_diffusers() || matches!(part, AdaptedPart::Under(_));
        // In a folder of many diffusion adapters, PEFT's config speaks only of what PEFT has saved.
        let is_from_peft = !is_diffusion
            || path.ends_with(ADAPTER_WEIGHTS)
            || tensors.iter().any(|it| it.name().starts_with(PEFT_PREFIX));
        let settings = find_config(&file, is_from_peft, part)?;
        let mut adapter = Self {
            digest: digest(&tensors, scale, settings.as_ref()),
            peft: settings
                .as_ref()
                .map(PeftConfig::read)
                .transpose()?
                .unwrap_or_default(),
            trainers: Trainers::of(config),
            path,
            scale,
            layers: BTreeMap::new(),
            whole: BTreeMap::new(),
            strays: Vec::new(),
            for_text_encoders: 0,
        };
        adapter.sort(tensors, part, is_diffusion, settings.is_some())?;
        Ok(adapter)
    }

    fn sort(
        &mut self,
        tensors: Vec<TensorRef>,
        part: &AdaptedPart,
        is_diffusion: bool,
        has_config: bool,
    ) -> Result<()> {
        let mut layers = BTreeMap::<String, BTreeMap<Role, TensorRef>>::new();
        for tensor in tensors {
            let stored = tensor.name();
            let under =
                |prefixes: &[String]| prefixes.iter().find_map(|it| stored.strip_prefix(it));
            let name = match part {
                AdaptedPart::Under(prefixes) if let Some(name) = under(prefixes) => name,
                AdaptedPart::Under(_) => continue,
                AdaptedPart::Beside(prefixes) if under(prefixes).is_some() => continue,
                _ if is_diffusion
                    && TEXT_ENCODER_PREFIXES
                        .iter()
                        .any(|it| stored.starts_with(it)) =>
                {
                    self.for_text_encoders += 1;
                    continue;
                }
                _ => {
                    let name = stored.strip_prefix(PEFT_PREFIX).unwrap_or(stored);
                    name.strip_prefix(PIPELINE_PREFIX)
                        .filter(|_| is_diffusion)
                        .unwrap_or(name)
                }
            };
            let is_difference = name.ends_with(".diff") || name.ends_with(".diff_b");
            if is_difference && tensor.get().bytes.iter().all(|&byte| byte == 0) {
                continue;
            }
            let part = (ENDINGS.iter())
                .find_map(|&(ending, role)| Some((name.strip_suffix(ending)?.to_owned(), role)))
                .filter(|&(_, role)| role != Role::BiasChange || self.trainers.change_biases());
            let stray = match part {
                Some((layer, role)) => layers.entry(layer).or_default().insert(role, tensor),
                None if has_config => self.whole.insert(name.replace(".base_layer.", "."), tensor),
                None => Some(tensor),
            };
            self.strays
                .extend(stray.map(|tensor| tensor.name().to_owned()));
        }
        for (layer, parts) in layers {
            let refuse = |cause| Error::file(&self.path, format!("for `{layer}`, {cause}"));
            for tensor in parts.values().filter(|it| !it.name().ends_with(".alpha")) {
                tensor.get().readable_type(tensor.name())?;
            }
            let lora = Lora::new(parts).map_err(refuse)?;
            self.layers.insert(layer, lora);
        }
        Ok(())
    }
}

/// The header has it, or the file beside this one or beside what it links to.
fn find_config(
    file: &MappedFile,
    is_from_peft: bool,
    part: &AdaptedPart,
) -> Result<Option<ConfigFile>> {
    if let Some(text) = file
        .header
        .metadata()
        .as_ref()
        .and_then(|all| all.get(METADATA))
    {
        let all = ConfigFile::parse(&file.path, text)?;
        let own = all.under(match part {
            AdaptedPart::Under(prefixes) if let Some(first) = prefixes.first() => first,
            _ => PIPELINE_PREFIX,
        });
        let is_pipelines = all.keys().any(|key| key.contains('.'));
        return Ok(
            Some(if is_pipelines { own } else { all }).filter(|it| it.keys().next().is_some())
        );
    }
    let places = [Some(file.path.clone()), file.path.canonicalize().ok()]
        .into_iter()
        .flatten();
    let mut beside = places.map(|path| path.with_file_name(ADAPTER_CONFIG));
    let found = beside.find(|path| is_from_peft && is_present(path));
    found.as_deref().map(ConfigFile::open).transpose()
}

fn digest(tensors: &[TensorRef], scale: f32, config: Option<&ConfigFile>) -> u64 {
    const SAMPLE_BYTES: usize = 256;
    let mut digest = xxhash_rust::xxh3::Xxh3::new();
    let settings = Vec::from_iter(config.into_iter().flat_map(ConfigFile::entries));
    digest.update(format!("{scale} {settings:?}").as_bytes());
    for bytes in tensors.iter().map(|tensor| tensor.get().bytes) {
        digest.update(&bytes[..bytes.len().min(SAMPLE_BYTES)]);
    }
    digest.digest()
}

impl Lora {
    fn new(mut parts: BTreeMap<Role, TensorRef>) -> Result<Self, String> {
        let is_for_table = parts.contains_key(&Role::TableDown);
        let halves = match is_for_table {
            true => [Role::TableDown, Role::TableUp],
            false => [Role::Down, Role::Up],
        };
        let [Some(down), Some(up)] = halves.map(|role| parts.remove(&role)) else {
            return Err(match parts.get(&Role::BiasChange) {
                Some(_) => "`diff_b` is implemented only beside `lora_A` and `lora_B`".into(),
                None => "it lacks `lora_A` or `lora_B`".into(),
            });
        };
        let rank = match (down.get().shape, up.get().shape) {
            (&[rank @ (1..), _, ..], [_, same, rest @ ..])
                if *same == rank && rest.iter().all(|&size| size == 1) =>
            {
                rank
            }
            (down, up) => return Err(format!("{up:?} cannot be multiplied by {down:?}")),
        };
        let alpha = parts.remove(&Role::Alpha).map(|alpha| alpha.get().number());
        Ok(Self {
            down,
            up,
            rank,
            is_for_table,
            up_bias: parts.remove(&Role::UpBias),
            bias_change: parts.remove(&Role::BiasChange),
            alpha: alpha
                .map(|it| it.ok_or("its `alpha` is not one finite number"))
                .transpose()?,
        })
    }

    /// The shape of the product.
    pub fn outputs_and_inputs(&self) -> [usize; 2] {
        [
            self.up.get().shape[0],
            self.down.get().shape[1..].iter().product(),
        ]
    }
}

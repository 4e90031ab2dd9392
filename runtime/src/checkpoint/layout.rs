//! Which of a folder's files hold its weights, in the order in which transformers and diffusers look.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use super::config::ConfigFile;
use crate::core::{Error, Result};

/// What one library calls its files.
struct Naming {
    stem: &'static str,
    /// Of PyTorch's own format, which is not read.
    pickle: &'static str,
    /// Whether an index comes before a single file.
    prefers_index: bool,
}

const TRANSFORMERS: Naming = Naming {
    stem: "model",
    pickle: "pytorch_model.bin",
    prefers_index: false,
};
const DIFFUSERS: Naming = Naming {
    stem: "diffusion_pytorch_model",
    pickle: "diffusion_pytorch_model.bin",
    prefers_index: true,
};

/// Other files, such as a consolidated copy, are ignored.
pub(super) enum Layout {
    Index(String),
    Files(Vec<String>),
}

impl Layout {
    /// Chooses among the `names` of a checkpoint's files, which need not be in `folder` yet.
    pub fn find(config: &ConfigFile, folder: &Path, names: &BTreeSet<String>) -> Result<Self> {
        if config.json("transformers_weights").is_some() {
            let name = file_name(config, "transformers_weights")?;
            return Ok(match name.ends_with(".index.json") {
                true => Self::Index(name),
                false => Self::Files(vec![name]),
            });
        }
        let [own, other] = match config.is_from_diffusers() {
            true => [DIFFUSERS, TRANSFORMERS],
            false => [TRANSFORMERS, DIFFUSERS],
        };
        let search = || match own.find(names)? {
            Some(layout) => Ok(layout),
            None => other.find(names)?.ok_or_else(|| own.why_none(names)),
        };
        search().map_err(|cause: String| Error::file(folder, cause))
    }

    pub fn index(&self) -> Option<&str> {
        match self {
            Self::Index(name) => Some(name),
            Self::Files(_) => None,
        }
    }

    /// In the order in which they are read. Any index must be in `folder`.
    pub fn files(&self, folder: &Path) -> Result<Vec<String>> {
        let index = match self {
            Self::Files(names) => return Ok(names.clone()),
            Self::Index(name) => ConfigFile::open(&folder.join(name))?,
        };
        let Some(map) = index.section("weight_map")? else {
            return Err(index.error_at("weight_map", "is missing"));
        };
        let names = map.keys().map(|tensor| file_name(&map, tensor));
        Ok(Vec::from_iter(names.collect::<Result<BTreeSet<_>>>()?))
    }

    /// The names under which a new file could take the place of a folder's weights.
    pub fn first_choices() -> impl Iterator<Item = String> {
        let names = |naming: Naming| [naming.single(""), naming.indexes("")[0].clone()];
        [TRANSFORMERS, DIFFUSERS].into_iter().flat_map(names)
    }
}

/// Checked as text: in the hub's cache every file is a link that leads out of the folder.
fn file_name(config: &ConfigFile, key: &str) -> Result<String> {
    let name: String = config.require(key)?;
    let mut parts = Path::new(&name).components();
    match (parts.next(), parts.next()) {
        (Some(Component::Normal(_)), None) => Ok(name),
        _ => Err(config.mismatch(key, "the name of a file in the same folder")),
    }
}

/// A `variant` is empty, or has its dot, as `.fp16` does.
impl Naming {
    fn find(&self, names: &BTreeSet<String>) -> Result<Option<Layout>, String> {
        if let Some(layout) = self.named("", names) {
            return Ok(Some(layout));
        }
        // Python would read that, which need not hold the same as what else is there.
        if names.iter().any(|name| {
            [self.pickle, &format!("{}.index.json", self.pickle)].contains(&name.as_str())
        }) {
            return Err(self.why_none(names));
        }
        if let Some(layout) = self.numbered_shards("", names)? {
            return Ok(Some(layout));
        }
        let variants = BTreeSet::from_iter(names.iter().filter_map(|name| self.variant_of(name)));
        match Vec::from_iter(variants)[..] {
            [] => Ok(None),
            [variant] => match self.named(variant, names) {
                Some(layout) => Ok(Some(layout)),
                None => self.numbered_shards(variant, names),
            },
            ref several => Err(format!(
                "the weights are there only as the variants {}; keep one, or name it {}",
                several.join(", "),
                self.single("")
            )),
        }
    }

    fn single(&self, variant: &str) -> String {
        format!("{}{variant}.safetensors", self.stem)
    }

    /// Today's name, and that of older releases.
    fn indexes(&self, variant: &str) -> [String; 2] {
        let stem = self.stem;
        [
            format!("{stem}.safetensors.index{variant}.json"),
            format!("{stem}.safetensors{variant}.index.json"),
        ]
    }

    fn named(&self, variant: &str, names: &BTreeSet<String>) -> Option<Layout> {
        let single = names.get(&self.single(variant));
        let single = single.map(|name| Layout::Files(vec![name.clone()]));
        let index = self
            .indexes(variant)
            .into_iter()
            .find(|name| names.contains(name));
        match self.prefers_index {
            true => index.map(Layout::Index).or(single),
            false => single.or(index.map(Layout::Index)),
        }
    }

    /// It stands before a shard's numbers, or after them.
    fn variant_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        let rest = name.strip_prefix(self.stem)?;
        if let Some(variant) = rest.strip_prefix(".safetensors.index") {
            return variant.strip_suffix(".json").filter(|it| !it.is_empty());
        }
        let middle = rest.strip_suffix(".safetensors")?;
        let start = middle
            .find('.')
            .filter(|&at| at == 0 || middle.starts_with('-'))?;
        let variant = &middle[start..];
        let numbered = variant
            .rsplit_once("-of-")
            .and_then(|(it, _)| it.rsplit_once('-'));
        Some(numbered.map_or(variant, |(variant, _)| variant))
    }

    /// The whole set of `model-00001-of-00003.safetensors` and its like.
    fn numbered_shards(
        &self,
        variant: &str,
        names: &BTreeSet<String>,
    ) -> Result<Option<Layout>, String> {
        let stem = format!("{}{variant}", self.stem);
        let shard_count = |name: &String| -> Option<usize> {
            let numbers = name
                .strip_prefix(&stem)?
                .strip_prefix('-')?
                .strip_suffix(".safetensors")?;
            numbers.split_once("-of-")?.1.parse().ok()
        };
        let counts: BTreeSet<_> = names.iter().filter_map(shard_count).collect();
        let count = match Vec::from_iter(counts)[..] {
            [] => return Ok(None),
            [count] => count,
            _ => {
                let [index, _] = self.indexes(variant);
                return Err(format!("several sets of shards, and no {index} to choose"));
            }
        };
        let shard = |number| {
            let name = format!("{stem}-{number:05}-of-{count:05}.safetensors");
            names
                .get(&name)
                .cloned()
                .ok_or(format!("{name} is missing"))
        };
        let shards: Result<_, _> = (1..=count).map(shard).collect();
        shards.map(|shards| Some(Layout::Files(shards)))
    }

    fn why_none(&self, names: &BTreeSet<String>) -> String {
        let formats = [".bin", ".gguf", ".pt", ".pth", ".safetensors"];
        let is_weights = |name: &&String| formats.iter().any(|format| name.ends_with(format));
        let (single, [index, _]) = (self.single(""), self.indexes(""));
        let expected = format!("no weights: expected {single} or {index}");
        match names
            .get(self.pickle)
            .or_else(|| names.iter().find(is_weights))
        {
            Some(name) => format!("{expected}; {name} is not read"),
            None => expected,
        }
    }
}

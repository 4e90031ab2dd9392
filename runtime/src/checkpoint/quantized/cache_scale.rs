//! The scales that a checkpoint has for an FP8 KV cache.

use crate::checkpoint::Checkpoint;
use crate::core::{Error, Result};

impl Checkpoint {
    /// The calibrated scale of the keys or values that the tensor `projection` gives: the nearest one with
    /// this `ending` in the same layer. A scale that cannot be told to be theirs, or not, is an error.
    pub(crate) fn cache_scale(
        &self,
        projection: Option<&str>,
        ending: &str,
    ) -> Result<Option<f32>> {
        let Some(tensors) = &self.tensors else {
            return Ok(None);
        };
        let is_index = |word: &str| word.parse::<usize>().is_ok();
        let words = Vec::from_iter(projection.iter().flat_map(|name| name.split('.')));
        let layer = words
            .iter()
            .position(|word| is_index(word))
            .map_or(0, |at| at + 1);
        let under = |depth: usize| {
            let prefix = String::from_iter(words[..depth].iter().flat_map(|word| [word, "."]));
            let names = tensors
                .names_under(&prefix)
                .filter(|name| name.ends_with(ending));
            Vec::from_iter(names.filter_map(|name| Some((name.to_owned(), self.tensor(name)?))))
        };
        let nearest = (layer..words.len().max(1))
            .rev()
            .map(under)
            .find(|found| !found.is_empty());
        match (nearest.as_deref(), projection) {
            (Some([(name, tensor)]), Some(_)) => {
                let values = tensor.readable_type(name)?.decode_all(tensor.bytes);
                // Writers put 0 or -1 where they have calibrated nothing.
                Ok(Some(values.into_iter().fold(0.0, f32::max)).filter(|scale| scale.is_normal()))
            }
            (Some([(name, tensor), ..]), _) => Err(Error::file(
                tensor.file,
                format!(
                    "cannot tell which FP8 KV cache `{name}` scales, so the cache must stay in the run's type"
                ),
            )),
            _ => Ok(None),
        }
    }
}

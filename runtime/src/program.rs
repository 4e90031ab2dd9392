//! A model as one rank of a mapping sees it.

use crate::mapping::Rank;
use crate::model::{Architecture, Loader, Model};
use crate::record::{Bucket, Record, Recorder};
use crate::{ConfigFile, Dtype, Error, Mapping, Result};

/// One rank's model.
pub(crate) struct Program {
    pub model: Box<dyn Model>,
    pub rank: Rank,
    pub dtype: Dtype,
}

impl Program {
    /// Each rank's program, from whichever architecture serves the config's `model_type`.
    pub fn for_ranks(
        config: &ConfigFile,
        architectures: &[&Architecture],
        mapping: &Mapping,
        dtype: Dtype,
    ) -> Result<Vec<Self>> {
        let model_type: String = config.require("model_type")?;
        let Some(architecture) = architectures
            .iter()
            .find(|known| known.model_type == model_type)
        else {
            let known: Vec<_> = architectures.iter().map(|known| known.model_type).collect();
            let cause = format!(
                "no architecture serves the model_type {model_type:?}; this build has {known:?}"
            );
            return Err(Error::file(config.path(), cause));
        };
        let program = |rank: Rank| {
            let model = (architecture.load)(config, &Loader::new(rank.clone()));
            Ok(Self {
                model: model.map_err(|error| error.sized_by(config.path()))?,
                rank,
                dtype,
            })
        };
        mapping.ranks()?.into_iter().map(program).collect()
    }

    pub fn record(&self, bucket: Bucket) -> Result<Record> {
        let recorder = Recorder::new(self.rank.clone(), self.dtype, bucket);
        self.model.record("forward", &recorder)?;
        recorder.finish()
    }

    /// A record to read the slabs and caches from, which are the same in every bucket.
    pub fn outline(&self) -> Result<Record> {
        self.record(Bucket {
            tokens: 1,
            ..Bucket::default()
        })
    }
}

//! What the processes of one job must agree on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::exec::Job;
use crate::graph::Program;

/// Each subject, most telling first, with its value in words.
#[derive(Serialize, Deserialize)]
pub(super) struct Identity(BTreeMap<(usize, String), String>);

impl Identity {
    pub fn of(job: &Job, program: &Program) -> Self {
        let options = &job.options;
        let settings = [
            ("releases", env!("CARGO_PKG_VERSION").to_owned()),
            ("mappings", options.mapping.to_string()),
            (
                "checkpoints",
                format!("weights {:016x}", job.checkpoint.weights_digest()),
            ),
            ("devices", job.device.to_string()),
            ("dtypes", program.dtype.to_string()),
            (
                "quantisations",
                format!(
                    "{:?}",
                    (
                        options.quantize,
                        options.quantize_activations,
                        options.kv_dtype
                    )
                ),
            ),
            ("all-reduces", format!("{:?}", options.all_reduce)),
            ("graph tokens", format!("{:?}", options.graph_tokens)),
            ("drafts", options.drafts.to_string()),
            (
                "adapters",
                format!("{:016x?}", job.checkpoint.changes().digests),
            ),
        ];
        let settings = settings.into_iter().enumerate();
        let mut all: BTreeMap<_, _> = settings
            .map(|(order, (subject, value))| ((order, subject.into()), value))
            .collect();
        let last = all.len();
        for (key, value) in job.checkpoint.config().entries() {
            all.insert(
                (last, format!("checkpoints, by the config's `{key}`")),
                value,
            );
        }
        Self(all)
    }

    /// The first way in which `rank` differs from rank 0, whose identity this is.
    pub fn difference(&self, rank: usize, other: &Self) -> Option<String> {
        let subjects = self.0.keys().chain(other.0.keys());
        let subject = subjects
            .filter(|key| self.0.get(key) != other.0.get(key))
            .min()?;
        let [own, other] = [self, other].map(|it| it.0.get(subject).map_or("none", String::as_str));
        Some(format!(
            "the ranks were started with different {}: rank 0 has {own}, and rank {rank} has {other}",
            subject.1
        ))
    }
}

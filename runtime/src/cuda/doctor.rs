//! Checks that need no model on the GPU: what is installed, and whether kernels compile.

use indicatif::HumanBytes;
use rayon::prelude::*;

use super::arena::Arena;
use super::lower::{Addresses, Lowering, Target};
use super::placement::place;
use super::step::Shape;
use super::{OLDEST_SM, blas, cubins, distinct_sources, driver, nvrtc};
use crate::program::Program;
use crate::record::Bucket;
use crate::{Architecture, Checkpoint, Dtype, Error, Mapping, Result};

/// Something that the CUDA back end needs, and what was found of it.
pub struct Finding {
    pub subject: String,
    pub found: Result<String>,
}

pub fn doctor() -> Vec<Finding> {
    let finding = |subject: &str, found| Finding {
        subject: subject.into(),
        found,
    };
    let mut findings = vec![
        finding(
            "driver",
            driver::version().map(|(major, minor)| format!("CUDA {major}.{minor}")),
        ),
        finding(
            "NVRTC",
            nvrtc::version().map(|(major, minor)| format!("{major}.{minor}")),
        ),
        finding(
            "cuBLASLt",
            blas::version().map(|(major, minor)| format!("{major}.{minor}")),
        ),
    ];
    match driver::cards() {
        Ok(cards) => findings.extend(cards.iter().enumerate().map(|(index, card)| {
            let found = format!(
                "{}, sm_{}, {}",
                card.name,
                card.target.sm,
                HumanBytes(card.bytes as u64)
            );
            let found = match card.target.sm {
                OLDEST_SM.. => Ok(found),
                _ => Err(Error::Device(format!(
                    "{found}; sm_{OLDEST_SM} or later is needed"
                ))),
            };
            finding(&format!("GPU {index}"), found)
        })),
        Err(error) if findings[0].found.is_ok() => findings.push(finding("GPU", Err(error))),
        Err(_) => {}
    }
    findings.extend(
        cubins::folder().map(|folder| finding("kernel cache", Ok(folder.display().to_string()))),
    );
    findings
}

/// Compiles the kernels of a model's decode and prefill steps for `sm`, and returns their names.
pub fn compile_kernels(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    dtype: Dtype,
    sm: usize,
) -> Result<Vec<&'static str>> {
    let program = &Program::for_ranks(
        checkpoint.config(),
        architectures,
        &Mapping::default(),
        dtype,
    )?[0];
    let target = Target {
        sm,
        multiprocessors: 132,
        shared_bytes: if sm == 90 { 227 << 10 } else { 99 << 10 },
    };
    let decode = |tokens| Shape {
        bucket: Bucket {
            tokens,
            ..Bucket::default()
        },
        tiles: tokens,
        decodes: true,
    };
    let mut launches = Vec::new();
    for shape in [decode(1), decode(8), Shape::LARGEST] {
        let record = program.record(shape.bucket)?;
        let groups = place(&record, shape.decodes, target);
        let addresses = Addresses {
            slabs: vec![0; record.slabs.len()],
            caches: vec![[0; 2]; record.caches.len()],
            ..Addresses::default()
        };
        let arena = Arena::assign(&record, &groups);
        launches.extend(
            Lowering {
                record: &record,
                shape,
                target,
                arena: &arena,
                addresses: &addresses,
            }
            .launches(&groups)?,
        );
    }
    let sources = distinct_sources(&launches).into_par_iter();
    sources
        .map(|(_, source)| cubins::cubin(source, sm).map(|_| source.name))
        .collect()
}

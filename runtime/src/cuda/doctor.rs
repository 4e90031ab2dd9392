//! What is installed of all that the CUDA back end needs.

use indicatif::HumanBytes;

use crate::core::Result;
use crate::cuda::compile::cubins;
use crate::cuda::sys::{cudnn, driver, nccl, releases};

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
    let libraries = [
        ("driver", driver::version()),
        ("NVRTC", releases::nvrtc()),
        ("cuBLASLt", releases::blas()),
        ("cuDNN, for some diffusion models", cudnn::version()),
        ("NCCL, for several GPUs", nccl::version()),
    ];
    let mut findings = Vec::from(libraries.map(|(subject, found)| {
        finding(
            subject,
            found.map(|(major, minor)| format!("{major}.{minor}")),
        )
    }));
    let has_nvrtc = findings[1].found.is_ok();
    match driver::cards() {
        Ok(cards) => findings.extend(cards.iter().enumerate().map(|(index, card)| {
            let found = format!(
                "{}, sm_{}, {}",
                card.name,
                card.target.sm,
                HumanBytes(card.bytes as u64)
            );
            // A fault of NVRTC's own has its line already.
            let checked = if has_nvrtc { card.check() } else { Ok(()) };
            let found = checked.map(|()| found);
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

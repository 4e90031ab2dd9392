//! Packed attention, reductions along tokens, convolution and upsampling.

use std::collections::BTreeSet;

use shardwright_runtime::{
    Architecture, Checkpoint, Device, Dtype, Inputs, Runner, compile_kernels,
};
use support::{padded_ids, waves};

use crate::{DEVICE, TOLERANCES, options, relative_error};

mod banded {
    shardwright::include_model!("../models/banded.model");
}

mod grid {
    shardwright::include_model!("../models/grid.model");
}

const MODELS: &[&Architecture] = &[&banded::ARCHITECTURE, &grid::ARCHITECTURE];
const ODD_ENCODER: &str = r#"{"model_type": "banded"}"#;
const USUAL_ENCODER: &str =
    r#"{"model_type": "banded", "hidden_size": 128, "head_width": 64, "band": 70}"#;
const WIDE_ENCODER: &str = r#"{"model_type": "banded", "head_width": 512, "band": 70}"#;
const ODD_GRID: &str = r#"{"model_type": "grid", "window": 5}"#;
/// A vector spans two groups of the norm.
const NARROW_GROUPS: &str = r#"{"model_type": "grid", "group_count": 6, "inner_size": 4}"#;
/// More channels than a tile is wide.
const USUAL_GRID: &str = r#"{"model_type": "grid", "channels": 32, "inner_size": 96}"#;

fn check(config: &str, batches: &[Inputs]) {
    let _shared = DEVICE.read();
    let run = |device, dtype| {
        let mut options = support::options();
        (options.device, options.dtype) = (Some(device), Some(dtype));
        let mut runner =
            Runner::load(&Checkpoint::random(config).unwrap(), MODELS, &options).unwrap();
        Vec::from_iter(
            batches
                .iter()
                .flat_map(|inputs| runner.run("forward", inputs).unwrap()),
        )
    };
    let expected = run(Device::Cpu, Dtype::F32);
    for (dtype, tolerance) in TOLERANCES {
        for ((name, found), (_, expected)) in run(Device::Cuda, dtype).iter().zip(&expected) {
            let error = relative_error(&found.values, &expected.values);
            assert!(
                error < tolerance,
                "{config} in {dtype}: `{name}` {:?} {error:.1e}",
                found.shape
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn packed_sequences_match_the_cpu() {
    // The last two have one shape, so the second replays the first's graph.
    let batches = [
        &[1][..],
        &[5, 1, 2],
        &[3; 40],
        // Several steps, of which two are in flight at once.
        &[500; 40],
        &[1500, 601],
        &[300, 7, 128, 129],
        &[129, 128, 6, 299],
    ]
    .map(padded_ids);
    for config in [ODD_ENCODER, USUAL_ENCODER, WIDE_ENCODER] {
        check(config, &batches);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn convolutions_match_the_cpu() {
    for (config, channels) in [(ODD_GRID, 3), (NARROW_GROUPS, 3), (USUAL_GRID, 32)] {
        // Less than a window; less than a tile; enough for a reduction to be split.
        check(
            config,
            &[(1, 2), (5, 7), (61, 67)].map(|(rows, columns)| {
                [("latents".into(), waves(&[2, channels, rows, columns]))].into()
            }),
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_encoders_and_grids() {
    let encoder = |attention| [attention, "running_sum", "reduce_tokens"];
    let grid = ["grouped_gemm", "upsample", "reduce_tokens"];
    for (config, dtype, sm, kernels) in [
        (ODD_ENCODER, Dtype::F32, 80, encoder("bidirectional")),
        (
            WIDE_ENCODER,
            Dtype::Bf16,
            90,
            encoder("hopper_bidirectional"),
        ),
        (ODD_GRID, Dtype::F32, 80, grid),
        (USUAL_GRID, Dtype::Bf16, 90, grid),
    ] {
        let names = compile_kernels(
            &Checkpoint::random(config).unwrap(),
            MODELS,
            &options(dtype, 1),
            sm,
        );
        let names = BTreeSet::from_iter(names.unwrap());
        assert!(names.is_superset(&kernels.into()), "{names:?}");
    }
}

//! Bidirectional attention, the GEMVs beside it, rotation by tables, joined tokens and GELU in a matmul.

use std::collections::BTreeSet;

use shardwright_runtime::{
    Architecture, Array, Checkpoint, Denoiser, Denoising, Device, Dtype, compile_kernels,
};

use crate::{DEVICE, TOLERANCES, options, relative_error};

mod canvas {
    shardwright::include_model!("../models/canvas.model");
}

mod gated {
    shardwright_macros::model! {
        #![runtime = shardwright_runtime]
        model Gated: diffusion for "canvas"
        axis image
        axis hidden = 64
        axis inner = 34816

        block Gated {
            layer gate, up: Linear[hidden -> inner]
            layer down: Linear[inner -> hidden]
            entry forward(x: [batch, image, hidden]) -> [batch, image, hidden] {
                down(@fuse silu(gate(x)) * up(x))
            }
        }
    }
}

mod modulated {
    shardwright_macros::model! {
        #![runtime = shardwright_runtime]
        model Modulated: diffusion for "canvas"
        axis row, column
        axis image = (row, column)
        axis hidden = 128
        axis heads = 2
        axis dim = 64

        block Layer(x, t) {
            layer shift, gate: Linear[hidden -> out: hidden]
            layer q, k, v: Linear[hidden -> heads, dim]
            layer o: Linear[heads, dim -> hidden]
            let by, times = shift(silu(t)), gate(tanh(t))
            let n = layer_norm(x, hidden, 1e-6) + by
            x + times * o(attention(q(n), k(n), v(n)))
        }

        block Modulated {
            layer time: Linear[hidden -> out: hidden]
            layer layers: [Layer; 4]
            entry forward(x: [batch, image, hidden]) -> [batch, image, hidden] { time(x) }
            entry velocity(
                latents: [batch, image, hidden],
                timestep: f32[batch],
            ) -> [batch, image, hidden] {
                schedule(row: height / 16, column: width / 16)
                let x, t = latents, time(cos(timestep * position(hidden)))
                for each in layers { x = each(x, t) }
                x
            }
        }
    }
}

const ODD: &str = r#""hidden_size": 21, "head_width": 7"#;
const USUAL: &str = r#""hidden_size": 64, "inner_size": 136, "head_width": 128, "kv_heads": 2,
    "group_size": 1, "turned": [16, 112], "interleaved": true"#;
const PARTLY_TURNED: &str =
    r#""inner_size": 40, "head_width": 64, "turned": [8, 16], "interleaved": true"#;
/// Our kernel for Hopper does not take this width.
const FOR_CUDNN: &str = r#""head_width": 96, "kv_heads": 3, "group_size": 1, "turned": [16, 80]"#;

fn checkpoint(keys: &str) -> Checkpoint {
    Checkpoint::random(&format!(r#"{{"model_type": "canvas", {keys}}}"#)).unwrap()
}

fn load(keys: &str, architecture: &Architecture, device: Device, dtype: Dtype) -> Denoiser {
    let mut options = options(dtype, 1);
    options.device = Some(device);
    Denoiser::load(&checkpoint(keys), &[architecture], &options).unwrap()
}

fn check_steps(checkpoint: &Checkpoint, architectures: &[&Architecture], name: &str) {
    let _shared = DEVICE.read();
    let run = |device, dtype| {
        let mut options = support::options();
        (options.device, options.dtype) = (Some(device), Some(dtype));
        let mut model = Denoiser::load(checkpoint, architectures, &options).unwrap();
        // Few tokens; more than a tile, so that the arena grows; few again; enough for cuDNN, in
        // an odd number of tiles and in pairs.
        let sizes = [
            (1, 3, 2),
            (9, 15, 33),
            (1, 3, 2),
            (31, 33, 20),
            (31, 33, 130),
        ];
        sizes.map(|(rows, columns, context)| {
            let trial = model
                .trial(&Denoising::new(1, 16 * rows, 16 * columns), 2, context)
                .unwrap();
            model.run_trial(&trial).unwrap()
        })
    };
    let expected = run(Device::Cpu, Dtype::F32);
    for (dtype, tolerance) in TOLERANCES {
        for (found, expected) in run(Device::Cuda, dtype).iter().zip(&expected) {
            let error = relative_error(found, expected);
            assert!(error < tolerance, "{name} in {dtype}: {error:.1e}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_matches_the_cpu() {
    for keys in [ODD, USUAL, PARTLY_TURNED, FOR_CUDNN] {
        check_steps(&checkpoint(keys), &[&canvas::ARCHITECTURE], keys);
    }
}

/// Each jump in the scores overflows one 16-bit type, for a few queries. Every input is exact in all types.
#[test]
#[ignore = "needs a GPU"]
fn late_keys_may_score_far_above_the_first() {
    const TOKENS: usize = 1000;
    let _shared = DEVICE.read();
    let heads = |seed: usize, first: fn(usize) -> f32| {
        let value = |at: usize| match at % 128 {
            0 => first(at / 256),
            _ => (at * at / seed % 17) as f32 / 8.0 - 0.5,
        };
        Array {
            shape: vec![TOKENS, 2, 128],
            values: (0..TOKENS * 256).map(value).collect(),
        }
    };
    let mut q = heads(3, |query| f32::from(query % 97 == 5));
    q.shape.insert(2, 1);
    let k = heads(5, |key| [0.0, 256.0, 1536.0, 0.0][key / 300]);
    let places = Array {
        shape: vec![TOKENS, 2],
        values: vec![0.0; 2 * TOKENS],
    };
    let inputs = [
        ("q", q),
        ("k", k),
        ("v", heads(7, |key| (key / 100) as f32)),
        ("places", places),
    ];
    let inputs = inputs.map(|(name, array)| (name.into(), array)).into();
    let attend = |device, dtype| {
        let mut model = load(USUAL, &canvas::ARCHITECTURE, device, dtype);
        model.forward(&inputs).unwrap().values
    };
    let expected = attend(Device::Cpu, Dtype::F32);
    for (dtype, tolerance) in TOLERANCES {
        let found = attend(Device::Cuda, dtype);
        for (query, (found, expected)) in found.chunks(256).zip(expected.chunks(256)).enumerate() {
            let error = relative_error(found, expected);
            assert!(error < tolerance, "query {query} in {dtype}: {error:.1e}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_size_whose_graph_was_evicted_gives_the_same_again() {
    let _shared = DEVICE.read();
    let mut model = load(ODD, &modulated::ARCHITECTURE, Device::Cuda, Dtype::Bf16);
    let mut run = |rows: usize| {
        let trial = model
            .trial(&Denoising::new(1, 16 * rows, 16), 1, 1)
            .unwrap();
        model.run_trial(&trial).unwrap()
    };
    // More than are kept, and the largest first, since an arena that grows drops every graph.
    let [first, again] = [(); 2].map(|()| Vec::from_iter((70..210).rev().map(&mut run)));
    assert!(first == again);
}

/// With few tokens, SMs are free for them from the start.
#[test]
#[ignore = "needs a GPU"]
fn gemvs_beside_attention_match_the_cpu() {
    check_steps(&checkpoint(USUAL), &[&modulated::ARCHITECTURE], "adaLN");
}

#[test]
#[ignore = "needs a GPU with 32 GB"]
fn the_last_row_of_more_than_two_billion_elements_is_right() {
    let _alone = DEVICE.write();
    let last_row = |device, dtype, rows: usize| {
        let mut model = load(ODD, &gated::ARCHITECTURE, device, dtype);
        let values = (0..rows * 64).rev().map(|at| (at as f32).sin()).collect();
        let inputs = [(
            "x".into(),
            Array {
                shape: vec![1, rows, 64],
                values,
            },
        )];
        let mut result = model.forward(&inputs.into()).unwrap();
        result.values.split_off((rows - 1) * 64)
    };
    let expected = last_row(Device::Cpu, Dtype::F32, 1);
    for (dtype, tolerance) in TOLERANCES {
        let error = relative_error(&last_row(Device::Cuda, dtype, 65536), &expected);
        assert!(error < tolerance, "{dtype}: {error:.1e}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles_for_diffusion() {
    for (keys, dtype, sm, kernels) in [
        (ODD, Dtype::F32, 80, ["rope", "bidirectional"]),
        (
            USUAL,
            Dtype::Bf16,
            90,
            ["region_rope", "hopper_bidirectional"],
        ),
    ] {
        let names = compile_kernels(
            &checkpoint(keys),
            &[&canvas::ARCHITECTURE],
            &options(dtype, 1),
            sm,
        );
        let names = BTreeSet::from_iter(names.unwrap());
        assert!(names.is_superset(&kernels.into()), "{names:?}");
    }
}

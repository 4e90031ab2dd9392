//! Token axes, bidirectional attention and `sp`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardwright_runtime::{
    Array, Boundary, Checkpoint, Denoiser, Denoising, Device, Inputs, Mapping, Runner,
};

use super::canvas;

fn load(keys: &str, mapping: Mapping) -> Denoiser {
    let checkpoint = Checkpoint::random(&format!(r#"{{"model_type": "canvas", {keys}}}"#)).unwrap();
    let mut options = support::options();
    (options.device, options.mapping) = (Some(Device::Cpu), mapping);
    Denoiser::load(&checkpoint, &[&canvas::ARCHITECTURE], &options).unwrap()
}

pub fn assert_close(found: &[f32], wanted: &[f32]) {
    assert_eq!(found.len(), wanted.len());
    let largest = wanted
        .iter()
        .fold(0.0, |largest: f32, value| largest.max(value.abs()));
    assert!(largest > 0.0);
    for (found, wanted) in found.iter().zip(wanted) {
        assert!(
            (found - wanted).abs() < 1e-4 * largest,
            "{found} for {wanted}"
        );
    }
}

#[test]
fn attention_and_rotation_are_as_defined() {
    let (queries, keys, heads, width) = (5, 70, 6, 10);
    let array = |shape: &[usize], seed: f32| Array {
        shape: shape.to_vec(),
        values: (0..shape.iter().product::<usize>())
            .map(|n| 2.0 * (seed * (n * n % 97) as f32).sin())
            .collect(),
    };
    let (q, places) = (
        array(&[1, queries, 3, 2, width], 1.0),
        array(&[queries, 2], 2.0),
    );
    let [k, v] = [3.0, 4.0].map(|seed| array(&[1, keys, 3, width], seed));
    for interleaved in [false, true] {
        let mut wanted = Vec::new();
        for (n, head) in q.values.chunks(width).enumerate() {
            let (place, mut turned) = (&places.values[n / heads * 2..], head.to_vec());
            for (pair, angle) in [place[0], place[1], place[1] / 10.0]
                .into_iter()
                .enumerate()
            {
                let (a, b) = if interleaved {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + 3)
                };
                turned[a] = head[a] * angle.cos() - head[b] * angle.sin();
                turned[b] = head[b] * angle.cos() + head[a] * angle.sin();
            }
            let start = |key: usize| (key * 3 + n % heads / 2) * width;
            let score = |key| {
                turned
                    .iter()
                    .zip(&k.values[start(key)..])
                    .map(|(q, k)| q * k)
                    .sum::<f32>()
            };
            let weights =
                Vec::from_iter((0..keys).map(|key| (score(key) / (width as f32).sqrt()).exp()));
            let mixed = |column| {
                (0..keys)
                    .map(|key| weights[key] * v.values[start(key) + column])
                    .sum::<f32>()
            };
            wanted.extend((0..width).map(|column| mixed(column) / weights.iter().sum::<f32>()));
        }
        let inputs = [("q", &q), ("k", &k), ("v", &v), ("places", &places)];
        let inputs = Inputs::from(inputs.map(|(name, array)| (name.to_owned(), array.clone())));
        let mut model = load(
            &format!(r#""interleaved": {interleaved}"#),
            Mapping::default(),
        );
        assert_close(&model.forward(&inputs).unwrap().values, &wanted);
    }
}

#[test]
fn a_runner_calls_entries_by_name() {
    let case = support::reference("diffusion/flux");
    let checkpoint = Checkpoint::open(case.to_str().unwrap()).unwrap();
    let mut options = support::options();
    (options.device, options.dtype) = (Some(Device::Cpu), Some(shardwright::Dtype::F32));
    let mut runner = Runner::load(&checkpoint, shardwright::models::ALL, &options).unwrap();
    let file = std::fs::read(case.join("inputs.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&file).unwrap();
    let mut inputs = Inputs::from_iter(file.iter().map(|(name, tensor)| {
        let (shape, values) = (
            tensor.shape().to_vec(),
            bytemuck::pod_collect_to_vec(tensor.data()),
        );
        (name.to_owned(), Array { shape, values })
    }));
    let expected = support::tensor(&case.join("expected.safetensors"), "sample").1;
    assert_close(
        &runner.run("forward", &inputs).unwrap()["sample"].values,
        &expected,
    );

    inputs.insert(
        "stray".into(),
        Array {
            shape: vec![1],
            values: vec![0.0],
        },
    );
    let mut refusal = |entry| runner.run(entry, &inputs).unwrap_err().to_string();
    assert!(refusal("forward").contains("the model has no input `stray`"));
    assert!(refusal("encode").contains("no `entry encode`"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::with_cases(48)
    })]

    #[test]
    fn split_equals_unsplit(
        (kv, group) in (1..5_usize, 1..4_usize),
        depths in [0..3_usize, 0..3_usize, 0..3_usize],
        (tp, sp, pp) in (1..4_usize, 1..5_usize, 1..5_usize),
        (rows, columns, context) in (2..4_usize, 2..4_usize, 4..8_usize),
        scatters: bool,
    ) {
        let keys = format!(r#""kv_heads": {kv}, "group_size": {group}, "depths": {depths:?}"#);
        let run = |mapping| {
            let mut model = load(&keys, mapping);
            let denoising = Denoising::new(1, 16 * rows, 16 * columns);
            let trial = model.trial(&denoising, 2, context).unwrap();
            model.run_trial(&trial).unwrap()
        };
        let mut mapping = Mapping::default();
        (mapping.tp, mapping.sp) = (tp.min(kv * group), sp);
        mapping.pp = pp.min(depths.iter().sum()).max(1);
        mapping.pp_boundary = if scatters { Boundary::ReduceScatter } else { Boundary::Whole };
        assert_close(&run(mapping), &run(Mapping::default()));
    }
}

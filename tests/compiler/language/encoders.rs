//! Packed sequences, named results, convolution and upsampling.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardwright_runtime::{Array, Checkpoint, Device, Inputs, Runner};
use support::{padded_ids, waves};

use super::diffusion::assert_close;
use super::{UNSPLIT, banded, grid, mapping};

fn load(keys: &str, degrees: (usize, usize), token_budget: usize) -> Runner {
    let mut options = support::options();
    (options.device, options.mapping, options.token_budget) =
        (Some(Device::Cpu), mapping(degrees), Some(token_budget));
    Runner::load(
        &Checkpoint::random(keys).unwrap(),
        &[&banded::ARCHITECTURE, &grid::ARCHITECTURE],
        &options,
    )
    .unwrap()
}

const BANDED: &str = r#"{"model_type": "banded"}"#;

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_sequence_gives_the_same_whatever_shares_its_step(
        lengths in prop::collection::vec(prop_oneof![1..9_usize, 120..140_usize], 1..6),
        degrees in (1..4_usize, 1..3_usize),
        budget in 1..400_usize,
    ) {
        let together = load(BANDED, degrees, budget).run("forward", &padded_ids(&lengths)).unwrap();
        let mut alone = load(BANDED, UNSPLIT, 1);
        for (index, &length) in lengths.iter().enumerate() {
            for (name, wanted) in alone.run("forward", &padded_ids(&[length])).unwrap() {
                let all = &together[&name].values;
                let (own, padding) = all.chunks(all.len() / lengths.len()).nth(index).unwrap().split_at(wanted.values.len());
                assert_close(own, &wanted.values);
                prop_assert!(padding.iter().all(|&value| value == 0.0));
            }
        }
    }
}

#[test]
fn results_go_along_each_sequence() {
    let (mut runner, mut inputs) = (load(BANDED, UNSPLIT, 64), padded_ids(&[3]));
    let results = runner.run("forward", &inputs).unwrap();
    let rows = Vec::from_iter(results["last_hidden_state"].values.chunks(20));
    assert_close(&results["last"].values, rows[2]);
    assert_close(
        &results["running"].values[40..],
        &Vec::from_iter((0..20).map(|at| rows.iter().map(|row| row[at]).sum())),
    );
    assert_close(&[results["weights"].values.iter().sum()], &[1.0]);

    for (gain, is_default) in [(2.0, true), (3.0, false)] {
        inputs.insert(
            "gain".into(),
            Array {
                shape: vec![1],
                values: vec![gain],
            },
        );
        assert_eq!(
            runner.run("forward", &inputs).unwrap() == results,
            is_default
        );
    }
}

#[test]
fn a_split_convolution_equals_a_whole_one() {
    let inputs = Inputs::from([("latents".into(), waves(&[2, 3, 4, 7]))]);
    let run = |tp| {
        load(r#"{"model_type": "grid", "window": 5}"#, (tp, 1), 64)
            .run("forward", &inputs)
            .unwrap()
    };
    let (whole, split) = (run(1), run(3));
    assert_eq!(whole["sample"].shape, [2, 3, 8, 21]);
    assert_close(&split["sample"].values, &whole["sample"].values);
    let largest = inputs["latents"]
        .values
        .chunks(4 * 7)
        .map(|channel| channel.iter().copied().fold(f32::MIN, f32::max));
    assert_eq!(split["brightest"].values, Vec::from_iter(largest));
}

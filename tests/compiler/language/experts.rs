//! Experts, latent attention, drafts and overlap, on `routed.model`.

use safetensors::tensor::{Dtype, TensorView};
use shardwright::testing::Check;
use shardwright_runtime::plan::{Call, Collective, Launch};
use shardwright_runtime::{Checkpoint, Device, Engine, Mapping};

use super::splitting::{check_mappings, collectives, plan, replicating};
use super::{SIZES, UNSPLIT, config, distance, engine, load, mapping, run};

mod routed {
    shardwright::include_model!("../../models/routed.model", unfused);
}

use routed::ARCHITECTURE as MODEL;

fn divided(degrees: (usize, usize), ep: usize, attention_dp: usize) -> Mapping {
    let mut mapping = mapping(degrees);
    (mapping.ep, mapping.attention_dp) = (ep, attention_dp);
    mapping
}

#[test]
fn experts_divide_in_any_way() {
    for keys in [r#""bias": true"#, r#""shared": false, "picks": 3"#] {
        let mut shares = divided((4, 1), 2, 2);
        shares.shares = vec![3, 1, 1, 2];
        let mappings = [
            (3, 2, 1, 1),
            (5, 1, 5, 1),
            (6, 1, 3, 2),
            (2, 2, 1, 2),
            (7, 1, 7, 7),
        ];
        let mappings = mappings.map(|(tp, pp, ep, dp)| divided((tp, pp), ep, dp));
        let others = [shares, replicating((3, 1), &["inner"])];
        check_mappings(&MODEL, keys, [&mappings[..], &others].concat());
    }
}

#[test]
fn an_expert_that_needs_a_collective_is_dealt_out_whole() {
    let keys = r#""normed": true, "bias": true"#;
    check_mappings(&MODEL, keys, vec![divided((3, 1), 3, 1)]);
    let error = engine(&MODEL, keys, (3, 1)).err().unwrap().to_string();
    assert!(error.contains("ep must equal tp"), "{error}");
}

#[test]
fn fused_equals_unfused() {
    for keys in [r#""bias": true"#, r#""shared": false"#, r#""normed": true"#] {
        let check = Check::new(&format!("{{{SIZES}, {keys}}}")).unwrap();
        check.same(&MODEL, &routed::unfused::ARCHITECTURE).unwrap();
    }
}

#[test]
fn shared_and_routed_experts_take_one_all_reduce() {
    // The embedding's, and two in each of three layers.
    for ep in [1, 2, 4] {
        assert_eq!(collectives(&MODEL, "", divided((4, 1), ep, 1)), [7, 0]);
    }
    let plan = plan(&MODEL, "", &divided((4, 1), 4, 4));
    let launches = plan.ranks[0].launches().map(|(launch, _)| launch);
    let mut exchanges = launches.flat_map(Launch::exchanges).peekable();
    assert!(exchanges.peek().is_some());
    assert!(
        exchanges.all(|(kind, _, across_groups)| across_groups && kind != Collective::AllReduce)
    );
}

#[test]
fn a_shared_expert_runs_beside_the_routed_ones() {
    let plan = plan(&MODEL, "", &mapping(UNSPLIT));
    let beside = plan.ranks[0].launches().filter(|(launch, _)| launch.beside);
    let layers = beside
        .flat_map(|(launch, _)| &launch.calls)
        .filter_map(|call| match call {
            Call::Matmul { layers, .. } => Some(layers.join(" ")),
            _ => None,
        });
    assert_eq!(Vec::from_iter(layers)[..2], ["w1 w3", "w2"]);
}

#[test]
fn what_cannot_be_routed_is_refused() {
    for (keys, mapping, cause) in [
        (r#""picks": 8"#, mapping(UNSPLIT), "1 to 7 of the 7 experts"),
        (r#""picks": 0"#, mapping(UNSPLIT), "1 to 7 of the 7 experts"),
        (r#""expert_count": 5000"#, mapping(UNSPLIT), "at most 4096"),
        (r#""expert_count": 2"#, divided((3, 1), 3, 1), "ep=3"),
        ("", divided((3, 1), 2, 1), "must be a multiple"),
        ("", divided((3, 1), 1, 2), "must be a multiple"),
    ] {
        let error = load(&MODEL, &config(keys), mapping)
            .err()
            .expect(cause)
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_draft_of_the_author_changes_no_token() {
    let expected = run(&mut engine(&MODEL, "", UNSPLIT).unwrap(), false).1;
    for mapping in [mapping(UNSPLIT), divided((4, 2), 2, 2)] {
        let mut options = support::options();
        (options.device, options.cache_tokens) = (Some(Device::Cpu), Some(64));
        (options.mapping, options.drafts) = (mapping, 2);
        let mut engine = Engine::load(&config(""), &[&MODEL], &options).unwrap();
        assert_eq!(run(&mut engine, false).1, expected);
        assert!(engine.acceptance().drafted > 0);
    }
}

type Tensor = (String, Vec<usize>, Vec<f32>);

fn tensor(name: String, shape: &[usize]) -> Tensor {
    let seed = name
        .bytes()
        .fold(0, |seed, byte| (seed * 31 + usize::from(byte)) % 9973);
    let values = (0..shape.iter().product()).map(|at: usize| ((at * at + seed) as f32).sin() / 4.0);
    (name, shape.to_vec(), values.collect())
}

/// The logits of one layer at the usual sizes, with these tensors for its experts.
fn logits_with(keys: &str, experts: Vec<Tensor>, mapping: Mapping) -> Vec<f32> {
    let others = [
        ("embed", &[23, 20][..]),
        ("head", &[23, 20]),
        ("layers.0.moe.coins", &[23, 7 * 6]),
        ("layers.0.attention.queries", &[6 * 32, 20]),
        ("layers.0.attention.compress", &[48, 20]),
        ("layers.0.attention.expand", &[6 * 32, 32]),
        ("layers.0.attention.output", &[20, 6 * 16]),
    ];
    let others = others.map(|(layer, shape)| tensor(format!("{layer}.weight"), shape));
    let views = others.iter().chain(&experts).map(|(name, shape, values)| {
        let bytes = bytemuck::cast_slice(values);
        (
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap(),
        )
    });
    let folder = tempfile::tempdir().unwrap();
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let config = format!(r#"{{{SIZES}, "num_hidden_layers": 1, "bias": true, {keys}}}"#);
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    run(&mut load(&MODEL, &checkpoint, mapping).unwrap(), true).0
}

#[test]
fn stacked_experts_equal_those_stored_apart() {
    let gated = [
        ("w13", &["w1.weight", "w3.weight"][..], &[31, 20][..]),
        ("w13_bias", &["w1.bias", "w3.bias"], &[31]),
        ("w2.weight", &["w2.weight"], &[20, 31]),
        ("w2.bias", &["w2.bias"], &[20]),
    ];
    let transposed = [
        ("up", &["up.weight"][..], &[20, 31][..]),
        ("up_bias", &["up.bias"], &[31]),
        ("down", &["down.weight"], &[20, 31]),
        ("down_bias", &["down.bias"], &[20]),
    ];
    for (keys, list, stacks, ep) in [
        (r#""shared": false"#, "layers.0.moe.experts", gated, 2),
        (r#""normed": true"#, "layers.0.moe.others", transposed, 4),
    ] {
        let (mut apart, mut stacked) = (Vec::new(), Vec::new());
        for (stack, names, shape) in stacks {
            let of_expert = |n| {
                names
                    .iter()
                    .map(move |name| tensor(format!("{list}.{n}.{name}"), shape))
            };
            let parts = Vec::from_iter((0..7).flat_map(of_expert));
            let shape = [&[7, names.len() * shape[0]], &shape[1..]].concat();
            let values = parts.iter().flat_map(|part| part.2.clone()).collect();
            stacked.push((format!("{list}.{stack}"), shape, values));
            apart.extend(parts);
        }
        let expected = logits_with(keys, apart, mapping(UNSPLIT));
        let found = logits_with(keys, stacked, divided((4, 1), ep, 1));
        assert!(distance(&found, &expected) < 1e-4, "{keys}");
    }
}

//! What the compiler derives from hints: the same logits under every mapping, for few collectives.

use std::collections::HashMap;
use std::mem::discriminant;
use std::path::Path;

use safetensors::tensor::{Dtype, TensorView};
use shardwright_runtime::Dtype::Bf16;
use shardwright_runtime::plan::{Call, Collective, Launch, Plan, Planner};
use shardwright_runtime::{
    AllReduce, Architecture, Boundary, Checkpoint, Device, Engine, Mapping, Options,
    compile_kernels, serve_if_rank,
};

use super::{
    PROMPT, SIZES, UNSPLIT, VOCABULARY, auto, config, distance, engine, load, logits, mapping,
    nested, parallel, parallel_unfused, run, sandwich, stored, unhinted,
};

pub fn replicating(degrees: (usize, usize), axes: &[&str]) -> Mapping {
    let mut mapping = mapping(degrees);
    mapping.replicate = axes.iter().map(|&axis| axis.to_owned()).collect();
    mapping
}

/// Even and uneven degrees, up to a rank for each head, and each of `hinted` replicated.
fn mappings(hinted: &[&str]) -> Vec<Mapping> {
    let mut shares = mapping((4, 2));
    (shares.shares, shares.pp_boundary) = (vec![3, 1, 1, 1], Boundary::ReduceScatter);
    let degrees = [(2, 1), (3, 1), (5, 3), (6, 1)].map(mapping);
    let replicated = hinted.iter().map(|&axis| replicating((3, 2), &[axis]));
    degrees
        .into_iter()
        .chain([shares])
        .chain(replicated)
        .collect()
}

pub fn check_mappings(model: &Architecture, keys: &str, mappings: Vec<Mapping>) {
    let config = config(keys);
    let (expected, tokens) = run(&mut engine(model, keys, UNSPLIT).unwrap(), true);
    assert!(expected.iter().any(|logit| logit.abs() > 0.5));
    for mapping in mappings {
        let case = format!("{} at {mapping}", model.name);
        let mut engine = load(model, &config, mapping).expect(&case);
        assert!(
            distance(&run(&mut engine, true).0, &expected) < 1e-4,
            "{case}"
        );
        assert_eq!(run(&mut engine, false).1, tokens, "{case}");
    }
}

fn in_bf16() -> Options {
    let mut options = support::options();
    options.dtype = Some(Bf16);
    options
}

pub fn plan(model: &Architecture, keys: &str, mapping: &Mapping) -> Plan {
    let config = config(keys);
    let planner = Planner::new(&config, &[model], &in_bf16(), (1, 1, Some(64))).unwrap();
    planner.plan(mapping).unwrap()
}

/// The all-reduces and all-gathers of a step. Every rank must make the same, of the same bytes.
pub fn collectives(model: &Architecture, keys: &str, mapping: Mapping) -> [usize; 2] {
    let ranks = plan(model, keys, &mapping).ranks;
    let exchanges = Vec::from_iter(ranks.iter().map(|rank| {
        let launches = rank
            .launches()
            .flat_map(|(launch, times)| vec![launch; times]);
        let mut exchanges = Vec::from_iter(launches.flat_map(Launch::exchanges));
        exchanges.sort_by_key(|&(kind, bytes, _)| (kind as usize, bytes));
        exchanges
    }));
    assert!(
        exchanges.iter().all(|other| *other == exchanges[0]),
        "{exchanges:?}"
    );
    [Collective::AllReduce, Collective::AllGather].map(|kind| {
        exchanges[0]
            .iter()
            .filter(|&&(other, ..)| other == kind)
            .count()
    })
}

#[test]
fn values_leave_their_splits_correctly() {
    let hinted = ["vocab", "inner", "group", "hidden"];
    check_mappings(&nested::ARCHITECTURE, "", mappings(&hinted));
    for keys in [r#""num_key_value_heads": 1"#, r#""absorbed": false"#] {
        check_mappings(&nested::ARCHITECTURE, keys, vec![mapping((4, 1))]);
    }
}

#[test]
fn inferred_hints_split_joined_weights_part_by_part() {
    let hinted = ["vocab", "inner", "kv", "groups", "rank", "hidden"];
    check_mappings(&auto::ARCHITECTURE, "", mappings(&hinted));
}

#[test]
fn a_replicated_branch_counts_once_beside_a_partial_one() {
    let axes: [&[_]; 4] = [&["kv"], &["inner"], &["vocab"], &["group", "inner"]];
    for model in [
        &parallel::ARCHITECTURE,
        &parallel_unfused::ARCHITECTURE,
        &sandwich::ARCHITECTURE,
    ] {
        check_mappings(
            model,
            "",
            axes.map(|axes| replicating((3, 2), axes)).to_vec(),
        );
    }
}

#[test]
fn replicating_an_axis_drops_its_collectives() {
    let series = r#""use_parallel_residual": false"#;
    // The embedding has one all-reduce, and each of three layers one or two.
    for (keys, axes, all_reduces) in [
        (series, &[][..], 7),
        (series, &["vocab"], 6),
        (series, &["group"], 4),
        (series, &["kv", "inner"], 1),
        ("", &["inner"], 4),
        ("", &["kv", "inner", "vocab"], 0),
    ] {
        let found = collectives(&parallel::ARCHITECTURE, keys, replicating((3, 1), axes));
        assert_eq!(found, [all_reduces, 0], "{axes:?} with {keys}");
    }
    // Without the heads' split, nothing limits tp to their number.
    let mapping = replicating((7, 1), &["kv"]);
    check_mappings(&parallel::ARCHITECTURE, "", vec![mapping]);
}

#[test]
fn only_a_hinted_axis_can_be_replicated() {
    for (model, known) in [
        (
            &parallel::ARCHITECTURE,
            "only `vocab`, `inner`, `kv`, `group`",
        ),
        (&unhinted::ARCHITECTURE, "no axis"),
    ] {
        let error = load(model, &config(""), replicating((2, 1), &["dim"])).err();
        let expected = format!("cannot replicate `dim`: the model splits {known}");
        assert_eq!(error.unwrap().to_string(), expected);
    }
}

#[test]
fn ranks_exchange_only_what_they_share() {
    // Two ranks hold whole groups, and three do not.
    for (branch, by_two, by_three) in [
        ("groups", [1, 0], [2, 0]),
        ("keys", [3, 0], [3, 0]),
        ("maxima", [3, 5], [5, 5]),
        ("overrides", [3, 3], [3, 3]),
        ("gathers", [1, 2], [1, 2]),
        ("batches", [1, 0], [2, 0]),
    ] {
        let per_layer = |tp| {
            let [more, fewer] = [2, 1].map(|layers| {
                let keys = format!(r#""only": "{branch}", "num_hidden_layers": {layers}"#);
                collectives(&nested::ARCHITECTURE, &keys, mapping((tp, 1)))
            });
            [more[0] - fewer[0], more[1] - fewer[1]]
        };
        assert_eq!([per_layer(2), per_layer(3)], [by_two, by_three], "{branch}");
    }
}

#[test]
fn the_ranks_traces_add_up_to_each_layers_output() {
    for model in [&nested::ARCHITECTURE, &auto::ARCHITECTURE] {
        let [whole, split] = [UNSPLIT, (5, 2)]
            .map(|degrees| engine(model, "", degrees).unwrap().trace(&PROMPT).unwrap());
        assert_eq!(whole.len(), split.len());
        for (whole, split) in whole.iter().zip(&split) {
            assert_eq!(
                (&whole.name, whole.values.len()),
                (&split.name, split.values.len())
            );
            let mut pairs = whole.values.iter().zip(&split.values);
            assert!(pairs.all(|(a, b)| (a - b).abs() < 1e-4), "{}", whole.name);
        }
    }
}

#[test]
fn absorbing_a_weight_into_each_head_changes_nothing() {
    let logits = |absorbed| {
        let keys = format!(r#""only": "batches", "absorbed": {absorbed}"#);
        logits(&nested::ARCHITECTURE, &keys)
    };
    assert!(distance(&logits(true), &logits(false)) < 1e-4);
}

#[test]
fn joined_weights_take_the_launches_of_separate_ones() {
    for tp in [1, 3] {
        let [joined, apart] = [true, false].map(|joined| {
            let keys = format!(r#""joined": {joined}"#);
            let plan = plan(&stored::ARCHITECTURE, &keys, &mapping((tp, 1)));
            let launches = plan.ranks.iter().flat_map(|rank| rank.launches());
            Vec::from_iter(launches.map(|(launch, times)| {
                let calls: Vec<_> = launch.calls.iter().map(discriminant::<Call>).collect();
                (calls, launch.memory_bytes, launch.flops, times)
            }))
        });
        assert_eq!(joined, apart);
    }
}

/// A checkpoint of one layer of `stored.model`, with every weight in both forms.
fn write_both_forms(folder: &Path) {
    let (hidden, inner, kv, queries, keys) = (20, 31, 2, 48, 16);
    let mut count = 0_u32;
    let mut tensors: HashMap<String, (Vec<usize>, Vec<f32>)> = HashMap::new();
    let mut add = |name: &str, shape: &[usize]| {
        let value = |_| {
            count += 1;
            0.4 * (count as f32).powf(1.3).sin()
        };
        let values = (0..shape.iter().product()).map(value).collect();
        tensors.insert(name.to_owned(), (shape.to_vec(), values));
    };
    add("embed.weight", &[VOCABULARY, hidden]);
    for (layer, rows, columns) in [
        ("q", queries, hidden),
        ("k", keys, hidden),
        ("v", keys, hidden),
        ("gate", inner, hidden),
        ("up", inner, hidden),
        ("o", hidden, queries),
        ("down", hidden, inner),
    ] {
        add(&format!("layers.0.{layer}.weight"), &[rows, columns]);
        add(&format!("layers.0.{layer}.bias"), &[rows]);
    }
    // Each part is cut into equal runs, which then take turns.
    for (name, parts, runs, shape) in [
        (
            "qkv.weight",
            &["q", "k", "v"][..],
            kv,
            &[queries + 2 * keys, hidden][..],
        ),
        ("qkv.bias", &["q", "k", "v"], kv, &[queries + 2 * keys]),
        ("gate_up.weight", &["gate", "up"], 1, &[2 * inner, hidden]),
        ("gate_up.bias", &["gate", "up"], 1, &[2 * inner]),
        (
            "out.weight",
            &["o", "down"],
            hidden,
            &[hidden, queries + inner],
        ),
        ("out.bias", &["o"], 1, &[hidden]),
    ] {
        let (_, kind) = name.split_once('.').unwrap();
        let mut values = Vec::new();
        for run in 0..runs {
            for part in parts {
                let (_, part) = &tensors[&format!("layers.0.{part}.{kind}")];
                values.extend(part.chunks(part.len() / runs).nth(run).unwrap());
            }
        }
        tensors.insert(format!("layers.0.{name}"), (shape.to_vec(), values));
    }
    let views = tensors.iter().map(|(name, (shape, values))| {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        (name, view.unwrap())
    });
    let bytes = safetensors::serialize(views, None).unwrap();
    std::fs::write(folder.join("model.safetensors"), bytes).unwrap();
}

#[test]
fn joined_weights_are_read_where_they_are_stored() {
    let folder = tempfile::tempdir().unwrap();
    write_both_forms(folder.path());
    let logits = |joined, mapping| {
        let keys = format!(r#"{{{SIZES}, "num_hidden_layers": 1, "joined": {joined}}}"#);
        std::fs::write(folder.path().join("config.json"), keys).unwrap();
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
        run(
            &mut load(&stored::ARCHITECTURE, &checkpoint, mapping).unwrap(),
            true,
        )
        .0
    };
    let expected = logits(false, mapping(UNSPLIT));
    assert!(expected.iter().any(|logit| logit.abs() > 0.5));
    for mapping in mappings(&["kv", "inner"])
        .into_iter()
        .chain([mapping(UNSPLIT)])
    {
        let (mut one_stage, case) = (mapping.clone(), mapping.to_string());
        one_stage.pp = 1;
        assert!(
            distance(&logits(true, one_stage), &expected) < 1e-4,
            "{case}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn what_uneven_ranks_exchange_compiles() {
    let model = [&nested::ARCHITECTURE];
    let mut options = in_bf16();
    options.mapping = mapping((3, 1));
    let names = compile_kernels(&config(""), &model, &options, 90).unwrap();
    assert!(names.contains(&"arrange") && names.contains(&"fused_all_reduce"));
}

#[test]
#[ignore = "needs a GPU"]
fn every_derived_collective_runs_on_the_gpu() {
    support::in_own_process(|| {
        serve_if_rank(&[&nested::ARCHITECTURE]);
        // The other processes read the config too, so it must stay.
        let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        std::fs::write(&file, format!("{{{SIZES}}}")).unwrap();
        let config = Checkpoint::open(file.path().to_str().unwrap()).unwrap();
        let mut staged = mapping((3, 2));
        staged.pp_boundary = Boundary::ReduceScatter;
        for (model, mapping, all_reduce) in [
            (&nested::ARCHITECTURE, mapping(UNSPLIT), AllReduce::Auto),
            (&nested::ARCHITECTURE, mapping((3, 1)), AllReduce::Streams),
            (&nested::ARCHITECTURE, staged, AllReduce::Nccl),
            (
                &auto::ARCHITECTURE,
                replicating((4, 1), &["inner"]),
                AllReduce::Streams,
            ),
            (&stored::ARCHITECTURE, mapping((2, 1)), AllReduce::Streams),
        ] {
            let case = format!("{} at {mapping}, {all_reduce:?}", model.name);
            let (expected, tokens) = run(&mut engine(model, "", UNSPLIT).unwrap(), true);
            let mut options = support::options();
            (options.device, options.cache_tokens) = (Some(Device::Cuda), Some(64));
            options.devices = vec![0; mapping.tp * mapping.pp];
            (options.mapping, options.all_reduce) = (mapping, all_reduce);
            let mut engine = Engine::load(&config, &[model], &options).expect(&case);
            assert!(
                distance(&run(&mut engine, true).0, &expected) < 1e-4,
                "{case}"
            );
            assert_eq!(run(&mut engine, false).1, tokens, "{case}");
        }
    });
}

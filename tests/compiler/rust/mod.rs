//! Each way in from Rust, through the crate `shardwright` alone: the macros, a build script, the
//! derives, single blocks and the checks.

mod random;

use shardwright::layer::{
    Axis, Block, Config, Embedding, Layer, Linear, Loader, Mask, Softmax, Weight,
};
use shardwright::testing::{Check, twins};
use shardwright::{Checkpoint, Mapping, Result};
use support::built::{self, parallel};

mod included {
    shardwright::include_model!("../../models/parallel.model", unfused);
}

/// Its attributes hold conditions, which the twin must keep as they are.
mod sandwich {
    shardwright::include_model!("../../models/sandwich.model", unfused);
}

mod inline {
    shardwright::model! {
        //! Doc comments are comments.
        #![unfused]
        model Inline: causal_lm for "test"

        /// So is this.
        config { hidden_size: int  scale: float=-2.5e-1 }

        axis hidden = hidden_size
        axis vocab = 1_1
        @shard(tp) axis inner = 3

        block Gate(x: [tokens, hidden]) {
            layer up: Linear[hidden->inner](bias: true)
            layer down: Linear[inner -> hidden]
            let h = up(x)
            for i in 0..2 { h = h*-1.5 }
            down(relu(h)) * scale
        }

        block Inline(ids: [tokens]) {
            layer embed: Embedding[vocab, hidden]
            layer gate: Gate
            layer head: Linear[hidden -> vocab]
            head(gate(embed(ids)))
        }
    }
}

/// A model whose parts come from a `macro_rules!` macro, and from a file beside this one.
macro_rules! scaled {
    ($name:ident, $factor:expr) => {
        mod $name {
            shardwright::model! {
                model Scaled: causal_lm for "test"
                import sizes.{vocab, hidden}
                block Scaled(ids: [tokens]) {
                    layer embed: Embedding[vocab, hidden]
                    layer head: Linear[hidden -> vocab]
                    head(embed(ids) * $factor)
                }
            }
        }
    };
}

scaled!(by_a_sum, 1 + 2);
scaled!(by_three, 3);
scaled!(by_nearly_three, 3.001);
scaled!(by_zero, 0);

const SIZES: &str = r#"{"vocab_size": 23, "hidden_size": 20, "intermediate_size": 31,
    "num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}"#;

fn complaint<T>(result: Result<T>) -> String {
    result.err().expect("this fails").to_string()
}

fn degrees(mappings: Vec<Mapping>) -> Vec<(usize, usize)> {
    Vec::from_iter(mappings.iter().map(|mapping| (mapping.tp, mapping.pp)))
}

#[test]
fn the_macro_and_a_build_script_give_the_same_model() -> Result<()> {
    let check = Check::new(SIZES)?;
    check.same(&parallel::ARCHITECTURE, &included::unfused::ARCHITECTURE)?;
    check.same(&included::ARCHITECTURE, &parallel::unfused::ARCHITECTURE)?;
    let all = [(2, 1), (3, 1), (4, 1), (1, 2), (2, 2)];
    assert_eq!(degrees(check.split(&parallel::ARCHITECTURE)?), all);
    assert_eq!(degrees(check.split(&parallel::unfused::ARCHITECTURE)?), all);
    Ok(())
}

#[test]
fn a_model_with_conditions_equals_its_twin() -> Result<()> {
    Check::new(SIZES)?.same(&sandwich::ARCHITECTURE, &sandwich::unfused::ARCHITECTURE)
}

#[test]
fn an_unfused_twin_fuses_nothing() {
    let rust = built::PARALLEL_RUST;
    let (fused, unfused) = rust.split_once("pub mod unfused").unwrap();
    for call in ["reduce_fused(", "rotate_and_cache("] {
        assert!(fused.contains(call) && !unfused.contains(call), "{call}");
    }
}

#[test]
fn an_inline_model_takes_imports_and_a_macros_arguments() -> Result<()> {
    Check::new("{}")?.same(&by_a_sum::ARCHITECTURE, &by_three::ARCHITECTURE)
}

#[test]
fn a_generated_block_is_checked_against_its_twin() -> Result<()> {
    let [fused, unfused] = twins!(inline, |call| {
        let config = Config::load(call.config)?;
        let axes = Axes::load(call.at, &config)?;
        let gate = Gate::load(call.at, &config, &axes)?;
        gate.forward(call.cx, &config, call.input(&[axes.hidden])?)
    });
    let check = Check::new(SIZES)?;
    check.same(&fused, &unfused)?;
    assert_eq!(degrees(check.split(&fused)?), [(2, 1), (3, 1)]);
    check.same(&inline::ARCHITECTURE, &inline::unfused::ARCHITECTURE)
}

#[test]
fn a_block_with_attention_and_a_pending_sum_is_checked_too() -> Result<()> {
    let [fused, unfused] = twins!(included, |call| {
        let (cx, config) = (call.cx, Config::load(call.config)?);
        let axes = Axes::load(call.at, &config)?;
        let decoder = Decoder::load(call.at, &config, &axes)?;
        let x = call.input(&[axes.hidden])?;
        let (x, branch) = decoder.forward(cx, &config, &axes, x, cx.zeros_like(x))?;
        cx.add(x, branch)
    });
    let check = Check::new(SIZES)?;
    assert_eq!(degrees(check.split(&fused)?), [(2, 1), (3, 1), (4, 1)]);
    check.same(&fused, &unfused)
}

#[test]
fn a_generated_block_runs_on_plain_numbers_with_a_checkpoints_weights() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), r#"{"hidden_size": 2}"#).unwrap();
    let tensors: [(_, &[usize], &[f32]); 3] = [
        ("gate.up.weight", &[3, 2], &[1., 0., 0., 1., 1., -1.]),
        ("gate.up.bias", &[3], &[0., 0., 1.]),
        ("gate.down.weight", &[2, 3], &[1., 1., 1., 0., 0., 2.]),
    ];
    let views = tensors.map(|(name, shape, values)| {
        let (dtype, bytes) = (safetensors::Dtype::F32, bytemuck::cast_slice(values));
        let view = safetensors::tensor::TensorView::new(dtype, shape.to_vec(), bytes);
        (name, view.unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap())?;

    let gate = Block::new(|call| {
        let config = inline::Config::load(call.config)?;
        let axes = inline::Axes::load(call.at, &config)?;
        let gate = inline::Gate::load(&call.at.child("gate"), &config, &axes)?;
        gate.forward(call.cx, &config, call.input(&[axes.hidden])?)
    });
    let x: &[f32] = &[1., 4., 3., -2.];
    let expected = [5., 0., 9., 12.].map(|sum| sum * 1.5 * 1.5 * -0.25);
    assert_eq!(gate.run(&checkpoint, 2, &[x])?, expected);

    for (tokens, inputs, cause) in [
        (
            3,
            &[x][..],
            "input 0 has 4 numbers, but must have 3 rows of 2",
        ),
        (2, &[], "input 0 is not given"),
        (2, &[x, x], "2 inputs are given, but the block takes 1"),
        (0, &[&[]], "a block runs 1 to 1024 tokens, not 0"),
    ] {
        assert_eq!(complaint(gate.run(&checkpoint, tokens, inputs)), cause);
    }
    Ok(())
}

#[test]
fn a_block_takes_several_inputs_and_many_tokens() -> Result<()> {
    let sum = Block::new(|call| {
        let axes = [Axis::new("a", 2)?, Axis::new("b", 3)?];
        let axes = [call.at.split([axes[0]])?[0], axes[1]];
        call.cx.add(call.input(&axes)?, call.input(&axes)?)
    });
    let ramp = |step| Vec::from_iter((0..6 * 1024).map(|at| (at * step) as f32));
    let found = sum.run(&Checkpoint::random("{}")?, 1024, &[&ramp(1), &ramp(2)])?;
    assert_eq!(found, ramp(3));
    assert_eq!(degrees(Check::new("{}")?.split(&sum)?), [(2, 1)]);
    Ok(())
}

#[derive(Layer)]
#[layer(args(hidden: Axis, inner: Axis))]
#[shard(tp(inner))]
struct Chain {
    #[layer(args(&[hidden], &[inner], false))]
    up: Linear,
    #[layer(args(&[inner], &[hidden], true))]
    down: Linear,
    #[layer(args(&[hidden], &[hidden], false))]
    last: Linear,
}

fn chain(reduces: bool) -> Block {
    Block::new(move |call| {
        let (cx, hidden) = (call.cx, Axis::new("hidden", 4)?);
        let chain = Chain::load(call.at, hidden, Axis::new("inner", 5)?)?;
        let [x] = cx.linear(call.input(&[hidden])?, [&chain.up])?;
        let [x] = cx.linear(x, [&chain.down])?;
        let x = if reduces { cx.all_reduce(x)? } else { x };
        Ok(cx.linear(x, [&chain.last])?[0])
    })
}

#[test]
fn the_checks_fail_when_they_should() -> Result<()> {
    let check = Check::new("{}")?;
    assert_eq!(check.split(&chain(true))?.len(), 3);
    let (three, zero) = (&by_three::ARCHITECTURE, &by_zero::ARCHITECTURE);
    let unsplittable = Block::new(|call| call.input(&call.at.split([Axis::new("one", 1)?])?));
    let no_tokens = Block::new(|call| {
        let weight = Weight::load(call.at, &[&[Axis::new("a", 2)?]])?;
        Ok(call.cx.weight(&weight))
    });
    for (complaint, cause) in [
        (complaint(check.split(&chain(false))), "tp=2 pp=1"),
        (
            complaint(check.same(&by_nearly_three::ARCHITECTURE, three)),
            "error is 3.3e-4",
        ),
        (
            complaint(check.same(&chain(true), three)),
            "it has 64 numbers, not 176",
        ),
        (complaint(check.same(zero, zero)), "is all zeros"),
        (
            complaint(check.split(&unsplittable)),
            "too many ranks for the axis `one`",
        ),
        (
            complaint(check.split(&no_tokens)),
            "`tokens` as its first axis",
        ),
        (
            complaint(check.split(&inline::ARCHITECTURE)),
            "`hidden_size` is missing",
        ),
    ] {
        assert!(complaint.contains(cause), "{complaint}");
    }
    Ok(())
}

/// It has a `load`, and cannot list its weights.
struct Opaque;

impl Opaque {
    fn load(_: &Loader) -> Result<Self> {
        Ok(Self)
    }
}

#[test]
fn a_layer_loads_by_field_name_and_lists_its_weights() -> Result<()> {
    #[derive(Layer)]
    #[layer(args(kv: Axis, group: Axis, size: i64))]
    #[shard(tp(kv, group))]
    struct Sample {
        #[layer(value = Axis::new("wide", 2 * size)?)]
        at: Axis,
        #[layer(args(&[&[kv, group], &[at]]))]
        r#type: Weight,
        #[shard(replicated(kv, group), tp(at))]
        #[layer(at = "list", each = 1..size, index = i, args(&[at], &[kv, group], i == 2))]
        items: Vec<Linear>,
        #[layer(when = items.is_empty(), args(&[&[at]]))]
        spare: Option<Weight>,
        #[layer(args(&[at], &[kv], false), transposed)]
        turned: Linear,
        #[layer(args(at, &[at]))]
        table: Embedding,
        #[layer(args(&[at], &[at], false), tied = Some(&table))]
        head: Linear,
    }
    #[derive(Layer)]
    struct Holder {
        _opaque: Opaque,
    }

    let mut mapping = Mapping::default();
    mapping.tp = 3;
    let at = Loader::for_rank(&mapping, 2)?.child("root");
    let sample = Sample::load(&at, Axis::new("kv", 2)?, Axis::new("group", 4)?, 3)?;
    let line = |it: &Weight| format!("{} {:?} {}", it.name(), it.shape(), it.held());
    assert_eq!(
        Vec::from_iter(sample.weights().into_iter().map(line)),
        [
            "root.type [8, 6] 24",
            "root.list.1.weight [8, 6] 16",
            "root.list.2.weight [8, 6] 16",
            "root.list.2.bias [8] 8",
            "root.turned.weight [6, 2] 6",
            "root.table.weight [6, 6] 36",
            "root.table.weight [6, 6] 36",
        ]
    );
    assert_eq!(sample.at.size(), 6);
    assert!(complaint(Loader::for_rank(&mapping, 3)).contains("has no rank 3"));
    Holder::load(&at).map(drop)
}

#[test]
fn a_config_has_defaults_aliases_and_requirements() -> Result<()> {
    #[derive(Config, Debug, PartialEq)]
    #[config(require(width % heads == 0, "width % heads == 0"))]
    struct Sizes {
        #[config(alias = "n_embd")]
        width: i64,
        #[config(default = width / 4)]
        heads: i64,
        #[config(one_of("full", "sliding"))]
        kinds: Option<Vec<String>>,
    }
    let load = |text| Sizes::load(Checkpoint::random(text)?.config());
    let (width, heads, kinds) = (8, 2, None);
    assert_eq!(
        load(r#"{"n_embd": 8}"#)?,
        Sizes {
            width,
            heads,
            kinds
        }
    );
    for (text, cause) in [
        (
            r#"{"width": 8, "heads": 3}"#,
            "requires `width % heads == 0`",
        ),
        (
            r#"{"width": 8, "kinds": ["full", "other"]}"#,
            r#"`kinds` is "other""#,
        ),
    ] {
        assert!(complaint(load(text)).contains(cause), "{text}");
    }
    Ok(())
}

#[test]
fn attention_takes_a_mask_and_a_softmax() {
    let attend = |mask, softmax| {
        let block = Block::new(move |call| {
            let x = call.input(&[Axis::new("heads", 1)?, Axis::new("width", 1)?])?;
            call.cx.attend_with(x, call.cx.cache(x, x)?, mask, softmax)
        });
        block.run(&Checkpoint::random("{}")?, 3, &[&[1.0, 2.0, 3.0]])
    };
    let mut softmax = Softmax::new(0.5);
    softmax.soft_cap = Some(4.0);
    for (mask, keys) in [
        (Mask::Causal, &[1.0, 2.0, 3.0][..]),
        (Mask::SlidingWindow(2), &[2.0, 3.0]),
    ] {
        let weight = |key: &f32| (4.0 * (0.5 * 3.0 * key / 4.0).tanh()).exp();
        let sum: f32 = keys.iter().map(|key| weight(key) * key).sum();
        let expected = sum / keys.iter().map(weight).sum::<f32>();
        assert!(
            (attend(mask, softmax).unwrap()[2] - expected).abs() < 1e-5,
            "{mask:?}"
        );
    }
    assert!(complaint(attend(Mask::Bidirectional, softmax)).contains("must be causal"));
    assert!(complaint(attend(Mask::SlidingWindow(0), softmax)).contains("must be positive"));
}

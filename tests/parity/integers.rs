//! AWQ, GPTQ and compressed-tensors: a case that is packed here gives what its expanded weights give.

use half::bf16;
use safetensors::Dtype;
use serde_json::{Value, json};
use support::{shardwright, stdout};

use crate::edits::{Case, EXACT, Tensors, filled, floats};
use crate::{F32_TOLERANCE, check, relative_error};

type Tensor = (Dtype, Vec<usize>, Vec<u8>);

#[derive(Clone, Copy, PartialEq)]
enum Maker {
    Awq,
    GptqV1,
    GptqV2,
    CompressedTensors,
}

#[derive(Clone, Copy)]
struct Packing {
    maker: Maker,
    bits: usize,
    /// -1 for a whole row.
    group_size: i64,
    is_symmetric: bool,
    has_act_order: bool,
}

fn words(shape: [usize; 2], word: impl Fn(usize, usize) -> u32) -> Tensor {
    let words = (0..shape[0] * shape[1]).map(|at| word(at / shape[1], at % shape[1]));
    let bytes = words.flat_map(u32::to_le_bytes).collect();
    (Dtype::I32, shape.to_vec(), bytes)
}

impl Packing {
    fn new(maker: Maker) -> Self {
        Self {
            maker,
            bits: 4,
            group_size: 32,
            is_symmetric: false,
            has_act_order: false,
        }
    }

    fn config(self) -> Value {
        let Self {
            bits, group_size, ..
        } = self;
        match self.maker {
            Maker::Awq => json!({"quant_method": "awq", "bits": bits, "group_size": group_size}),
            Maker::GptqV1 | Maker::GptqV2 => json!({
                "quant_method": "gptq", "bits": bits, "group_size": group_size,
                "sym": self.is_symmetric, "desc_act": self.has_act_order,
                "checkpoint_format": if self.maker == Maker::GptqV1 { "gptq" } else { "gptq_v2" },
            }),
            Maker::CompressedTensors => json!({
                "quant_method": "compressed-tensors", "format": "pack-quantized",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": {
                    "type": "int", "num_bits": bits, "symmetric": self.is_symmetric,
                    "strategy": if group_size < 0 { "channel" } else { "group" },
                    "group_size": (group_size > 0).then_some(group_size),
                    "actorder": self.has_act_order.then_some("group"),
                }}},
            }),
        }
    }

    /// The tensors of a packed layer, by their endings, and the weight that they stand for.
    fn pack(self, (_, shape, bytes): &Tensor) -> (Vec<(&'static str, Tensor)>, Tensor) {
        let (height, length, per_word) = (shape[0], shape[1], 32 / self.bits);
        let size = usize::try_from(self.group_size).unwrap_or(length);
        let (groups, levels) = (length.div_ceil(size), 1_u32 << self.bits);
        let group_of = |column: usize| match self.has_act_order {
            true => column * 37 % length / size,
            false => column / size,
        };
        let scale =
            |row: usize, group: usize| (4 + (row + 3 * group) % 4) as f32 / (16 * levels) as f32;
        let zero = |row: usize, group: usize| match self.is_symmetric {
            true => levels / 2,
            false if (row + group).is_multiple_of(11) => 0,
            false => levels / 2 - 2 + ((3 * row + group) % 5) as u32,
        };
        let stored: Vec<bf16> = bytemuck::pod_collect_to_vec(bytes);
        let code = |row: usize, column: usize| {
            let steps = stored[row * length + column].to_f32() / scale(row, group_of(column));
            ((steps.round() + zero(row, group_of(column)) as f32) as u32).min(levels - 1)
        };
        let grid = |shape: [usize; 2], value: &dyn Fn(usize, usize) -> f32| {
            let values = (0..shape[0] * shape[1]).map(|at| value(at / shape[1], at % shape[1]));
            floats(&shape, &Vec::from_iter(values))
        };
        let word = |first: usize, field: &dyn Fn(usize) -> u32| {
            let place = |at: usize| {
                if self.maker == Maker::Awq {
                    [0, 2, 4, 6, 1, 3, 5, 7][at]
                } else {
                    at
                }
            };
            (0..per_word)
                .map(|at| field(first * per_word + place(at)) << (at * self.bits))
                .sum::<u32>()
        };
        let mut order = words([length, 1], |column, _| group_of(column) as u32);
        order.1.pop();
        let less = u32::from(self.maker == Maker::GptqV1) * word(0, &|_| 1);
        let mut tensors = vec![
            (
                "scales",
                grid([groups, height], &|group, row| scale(row, group)),
            ),
            (
                "qzeros",
                words([groups, height / per_word], |group, at| {
                    u32::wrapping_sub(word(at, &|row| zero(row, group)), less)
                }),
            ),
        ];
        match self.maker {
            Maker::Awq => tensors.push((
                "qweight",
                words([length, height / per_word], |column, at| {
                    word(at, &|row| code(row, column))
                }),
            )),
            Maker::GptqV1 | Maker::GptqV2 => tensors.extend([
                (
                    "qweight",
                    words([length / per_word, height], |at, row| {
                        word(at, &|column| code(row, column))
                    }),
                ),
                ("g_idx", order),
            ]),
            Maker::CompressedTensors => {
                let sizes = bytemuck::cast_slice(&[height as i64, length as i64]).to_vec();
                tensors = vec![
                    (
                        "weight_packed",
                        words([height, length / per_word], |row, at| {
                            word(at, &|column| code(row, column))
                        }),
                    ),
                    ("weight_scale", grid([height, groups], &scale)),
                    ("weight_shape", (Dtype::I64, vec![2], sizes)),
                ];
                let zeros = words([height / per_word, groups], |at, group| {
                    word(at, &|row| zero(row, group))
                });
                tensors.extend((!self.is_symmetric).then_some(("weight_zero_point", zeros)));
                tensors.extend(self.has_act_order.then_some(("weight_g_idx", order)));
            }
        }
        let expanded = grid([height, length], &|row, column| {
            let group = group_of(column);
            (code(row, column) as f32 - zero(row, group) as f32) * scale(row, group)
        });
        (tensors, expanded)
    }
}

/// A case with each projection packed as `packing_of` its name says, and the same with those expanded.
fn cases(
    name: &'static str,
    config: Value,
    packing_of: impl Fn(&str) -> Option<Packing>,
) -> [Case; 2] {
    let edit = |tensors: &mut Tensors, is_packed: bool| {
        let weights = tensors.keys().filter(|name| name.ends_with("_proj.weight"));
        for weight in Vec::from_iter(weights.cloned()) {
            let layer = weight.strip_suffix(".weight").unwrap();
            let Some(packing) = packing_of(layer) else {
                continue;
            };
            let (packed, expanded) = packing.pack(&tensors.remove(&weight).unwrap());
            let kept = if is_packed {
                packed
            } else {
                vec![("weight", expanded)]
            };
            tensors.extend(
                kept.into_iter()
                    .map(|(ending, it)| (format!("{layer}.{ending}"), it)),
            );
        }
    };
    [
        Case::new(name)
            .with_tensors(|it| edit(it, true))
            .with_scheme(config),
        Case::new(name).with_tensors(|it| edit(it, false)),
    ]
}

fn llamas(packing: Packing) -> [Case; 2] {
    cases("llama", packing.config(), |_| Some(packing))
}

#[track_caller]
fn assert_alike([packed, expanded]: &[Case; 2], mappings: &[&str]) {
    let wanted = expanded.logits(EXACT);
    for flags in mappings {
        let error = relative_error(&packed.logits(&format!("{EXACT} {flags}")), &wanted);
        assert!(error < F32_TOLERANCE, "{flags}: {error:.1e}");
    }
}

fn plan(case: &Case, flags: &str) -> String {
    stdout(&mut shardwright("plan", &case.folder, flags))
}

#[test]
fn the_makers_own_cases_in_narrow_types() {
    let names = [
        "gpt-oss-mxfp4",
        "llama-compressed",
        "llama-gptq",
        "qwen3-moe-awq",
    ];
    let names = || names.iter().map(|name| format!("quantized/{name}"));
    check(names(), "cpu", "bf16", "");
    check(names(), "cpu", "f16", "--tp 2 --chunk 7");
}

#[test]
fn only_the_first_version_of_gptq_adds_one_to_its_zero_points() {
    for maker in [Maker::GptqV1, Maker::GptqV2] {
        assert_alike(&llamas(Packing::new(maker)), &[""]);
    }
    let symmetric = |maker| Packing {
        is_symmetric: true,
        ..Packing::new(maker)
    };
    let [mislabelled, _] = cases("llama", symmetric(Maker::GptqV1).config(), |_| {
        Some(symmetric(Maker::GptqV2))
    });
    mislabelled.refuses(EXACT, "has a zero point of 9");
}

#[test]
fn act_order_stays_packed_under_any_split() {
    for maker in [Maker::GptqV1, Maker::CompressedTensors] {
        let cases = llamas(Packing {
            has_act_order: true,
            ..Packing::new(maker)
        });
        assert_alike(&cases, &["", "--tp 3", "--tp 8 --pp 2"]);
        assert!(!plan(&cases[0], "--tp 3").contains("expanded"));
    }
}

#[test]
fn groups_of_any_size_and_integers_of_eight_bits() {
    for (maker, bits, group_size, is_symmetric) in [
        (Maker::Awq, 4, 64, false),
        (Maker::GptqV2, 4, 128, false),
        (Maker::GptqV1, 8, 32, false),
        (Maker::CompressedTensors, 4, -1, true),
        (Maker::CompressedTensors, 4, 16, false),
        (Maker::CompressedTensors, 8, -1, true),
    ] {
        assert_alike(
            &llamas(Packing {
                bits,
                group_size,
                is_symmetric,
                ..Packing::new(maker)
            }),
            &["--tp 3"],
        );
    }
}

#[test]
fn some_experts_may_be_left_unquantised() {
    let (packing, left) = (
        Packing::new(Maker::Awq),
        ["layers.1.mlp.experts.3.", "layers.2.mlp.experts.0.up_proj"],
    );
    let mut config = packing.config();
    config["modules_to_not_convert"] = json!(left.map(|name| name.trim_end_matches('.')));
    let is_packed = |layer: &str| !left.iter().any(|name| layer.contains(name));
    let cases = cases("qwen3-moe", config, |layer| {
        is_packed(layer).then_some(packing)
    });
    assert_alike(&cases, &["", "--tp 3 --ep 3"]);
}

#[test]
fn formats_may_differ_from_layer_to_layer() {
    let usual = Packing::new(Maker::GptqV2);
    let mut config = usual.config();
    config["dynamic"] = json!({
        r"-:.*\.0\.self_attn": {},
        r"+:.*k_proj": {"bits": 8},
        r".*\.1\.mlp\.up_proj": {"group_size": 64},
    });
    let cases = cases("llama", config, |layer| match layer {
        _ if layer.contains(".0.self_attn") => None,
        _ if layer.ends_with("k_proj") => Some(Packing { bits: 8, ..usual }),
        _ if layer.ends_with(".1.mlp.up_proj") => Some(Packing {
            group_size: 64,
            ..usual
        }),
        _ => Some(usual),
    });
    assert_alike(&cases, &["", "--tp 3"]);
}

#[test]
fn wrong_tensors_are_refused() {
    let mut far_groups = words([256, 1], |_, _| 8);
    far_groups.1.pop();
    for (ending, tensor, cause) in [
        ("qzeros", None, "up_proj.qzeros` is missing"),
        ("g_idx", None, "up_proj.g_idx` is missing"),
        ("g_idx", Some(far_groups), "names group 8, but there are 8"),
        (
            "scales",
            Some(filled(&[4, 192], 1.0)),
            "the format needs [8, 192]",
        ),
        (
            "scales",
            Some(filled(&[8, 192], f32::INFINITY)),
            "holds inf",
        ),
    ] {
        let name = format!("model.layers.1.mlp.up_proj.{ending}");
        let [case, _] = llamas(Packing {
            has_act_order: true,
            ..Packing::new(Maker::GptqV1)
        });
        let case = case.with_tensors(|tensors| {
            tensors.remove(&name).unwrap();
            tensors.extend(tensor.map(|tensor| (name, tensor)));
        });
        case.refuses(EXACT, cause);
    }
}

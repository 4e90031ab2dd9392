//! Each launch that quantises, against the CPU bit for bit.

use safetensors::Dtype as Stored;
use safetensors::tensor::TensorView;
use shardwright_runtime::{
    Checkpoint, Device, Dtype, Engine, Options, QuantizeActivations, compile_kernels,
};
use tempfile::TempDir;

use crate::packed::{FORMATS, FP8_BLOCKS, NVFP4};
use crate::{DEVICE, WHOLE, logits, options_on, relative_error};

mod model {
    shardwright::include_model!("../models/codes.model");
}

const SIZE: usize = 768;
const FORMS: [&str; 3] = [
    r#""activated": false"#,
    r#""reads_plain": true"#,
    r#""activated": true"#,
];
const FP8_ONE: u8 = 0x38;
const FP4_ONE: u8 = 2;

fn identities(format: &str, form: &str) -> (TempDir, Checkpoint) {
    let floats = |shape: &[usize], value: &dyn Fn(usize) -> f32| {
        let values = (0..shape.iter().product()).flat_map(|at| value(at).to_le_bytes());
        (Stored::F32, shape.to_vec(), Vec::from_iter(values))
    };
    let bytes = |dtype, width: usize, byte: &dyn Fn(usize, usize) -> u8| {
        (
            dtype,
            vec![SIZE, width],
            Vec::from_iter((0..SIZE * width).map(|at| byte(at / width, at % width))),
        )
    };
    // Small whole numbers add up exactly in any order. Each 16 have a size of their own.
    let table = |seed: usize| {
        floats(&[SIZE; 2], &|at| {
            ((at * at / 7 + seed * at) % (2 + at / 16 % 37)) as f32 - 3.0
        })
    };
    let weight = match format {
        NVFP4 => bytes(Stored::U8, SIZE / 2, &|row, pair| {
            u8::from(row / 2 == pair) * (FP4_ONE << (row % 2 * 4))
        }),
        _ => bytes(Stored::F8_E4M3, SIZE, &|row, column| {
            u8::from(row == column) * FP8_ONE
        }),
    };
    let scale = match format {
        NVFP4 => bytes(Stored::F8_E4M3, SIZE / 16, &|_, _| FP8_ONE),
        FP8_BLOCKS => floats(&[SIZE / 128; 2], &|_| 1.0),
        _ => floats(&[], &|_| 1.0),
    };
    let tensors = [
        ("residual.weight", table(3)),
        ("branch.weight", table(11)),
        (
            "copy.plain.weight",
            floats(&[SIZE; 2], &|at| f32::from(at % (SIZE + 1) == 0)),
        ),
        ("copy.coded.weight", weight),
        ("copy.coded.weight_scale", scale),
        ("copy.coded.weight_scale_2", floats(&[], &|_| 1.0)),
        // Some of the activations are beyond the range that this gives.
        ("copy.coded.input_scale", floats(&[], &|_| 0.125)),
    ];
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let folder = TempDir::new().unwrap();
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let config = format!(r#"{{"model_type": "codes", "size": {SIZE}, {form}, {format}}}"#);
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    (folder, checkpoint)
}

fn options(device: Device, tp: usize, when: QuantizeActivations) -> Options {
    let mut options = options_on(device, Dtype::Bf16, WHOLE, tp);
    options.quantize_activations = when;
    options
}

fn inputs(checkpoint: &Checkpoint, options: &Options) -> Vec<f32> {
    let mut engine = Engine::load(checkpoint, &[&model::ARCHITECTURE], options).unwrap();
    logits(&mut engine, &[&[1], &[40]]).concat()
}

#[test]
fn inputs_lose_what_their_format_must() {
    for format in FORMATS {
        let (_folder, checkpoint) = identities(format, FORMS[0]);
        let [coded, plain] = [QuantizeActivations::Always, QuantizeActivations::Never]
            .map(|when| inputs(&checkpoint, &options(Device::Cpu, 1, when)));
        let (error, expected) = (
            relative_error(&coded, &plain),
            if format == NVFP4 {
                0.06..0.13
            } else {
                0.015..0.03
            },
        );
        assert!(expected.contains(&error), "{error} with {format}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn norms_activations_and_all_reduces_give_the_codes_of_the_cpu() {
    let _alone = DEVICE.write();
    for format in FORMATS {
        for form in FORMS {
            let (_folder, checkpoint) = identities(format, form);
            let on = |device, tp| {
                inputs(
                    &checkpoint,
                    &options(device, tp, QuantizeActivations::Always),
                )
            };
            let expected = on(Device::Cpu, 1);
            for tp in [1, 3] {
                let differences = on(Device::Cuda, tp)
                    .into_iter()
                    .zip(&expected)
                    .filter(|(a, b)| a != *b);
                assert_eq!(differences.count(), 0, "tp {tp}, {form}, {format}");
            }
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    for (format, form) in FORMATS.into_iter().zip(FORMS.into_iter().cycle()) {
        let (_folder, checkpoint) = identities(format, form);
        let options = options(Device::Cuda, 3, QuantizeActivations::Always);
        let names = compile_kernels(&checkpoint, &[&model::ARCHITECTURE], &options, 90).unwrap();
        // The activation only scales a partial sum, so no region follows its all-reduce.
        let quantizer = if form == FORMS[2] {
            "quantize"
        } else {
            "fused_all_reduce"
        };
        assert!(names.contains(&quantizer), "{names:?} with {form}");
    }
}

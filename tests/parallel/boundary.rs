//! The reduce-scatter boundary against the plain one.

use shardwright::testing::relative_error;
use shardwright_runtime::{
    AllReduce, Architecture, Boundary, Checkpoint, Device, Dtype, Engine, Options, Request,
    serve_if_rank,
};

mod model {
    shardwright::include_model!("../models/boundary.model");
}

const MODEL: &[&Architecture] = &[&model::ARCHITECTURE];
const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];
const TOKENS: [usize; 4] = [1, 4, 16, 64];

fn options(dtype: Dtype, tp: usize, pp: usize) -> Options {
    let mut options = support::options();
    (options.device, options.dtype, options.cache_tokens) =
        (Some(Device::Cpu), Some(dtype), Some(64));
    (options.mapping.tp, options.mapping.pp) = (tp, pp);
    options
}

/// For each count of tokens, the stream through the plain boundary and through the other.
fn streams(mut options: Options, hidden: usize, counts: &[usize]) -> Vec<(Vec<f32>, Vec<f32>)> {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(
        &file,
        format!(r#"{{"model_type": "boundary", "hidden_size": {hidden}}}"#),
    )
    .unwrap();
    let checkpoint = Checkpoint::open(file.path().to_str().unwrap()).unwrap();
    let [plain, scattered] = [Boundary::Whole, Boundary::ReduceScatter].map(|boundary| {
        options.mapping.pp_boundary = boundary;
        let mut engine = Engine::load(&checkpoint, MODEL, &options).unwrap();
        Vec::from_iter(counts.iter().map(|&count| {
            let mut request = Request::new(
                (0..count as u32)
                    .map(|at| at % hidden.min(7) as u32)
                    .collect(),
                0,
            );
            request.logits = true;
            engine.add(request).unwrap();
            let stream = engine.step().unwrap().remove(0).logits;
            assert_eq!(stream.len(), count * hidden);
            assert!(stream.iter().any(|value| value.abs() > 1.0));
            stream
        }))
    });
    plain.into_iter().zip(scattered).collect()
}

fn check_on_threads(dtype: Dtype, hidden: usize, tp: usize, pp: usize, counts: &[usize]) {
    for (plain, scattered) in streams(options(dtype, tp, pp), hidden, counts) {
        for (a, b) in plain.into_iter().zip(scattered) {
            assert!(
                (a - b).abs() <= 1e-5 + 1e-2 * a.abs(),
                "{dtype}, hidden {hidden}, tp {tp}, pp {pp}: {a} became {b}"
            );
        }
    }
}

#[test]
fn some_sizes_on_threads() {
    check_on_threads(Dtype::F32, 4096, 2, 8, &[1, 4]);
    check_on_threads(Dtype::Bf16, 8192, 3, 4, &[1, 4]);
    check_on_threads(Dtype::F16, 12288, 4, 2, &[1]);
    // Some ranks' pieces lie wholly past the end.
    check_on_threads(Dtype::Bf16, 37, 5, 3, &TOKENS);
}

#[test]
#[ignore = "is slow without --release"]
fn every_size_on_threads() {
    for dtype in DTYPES {
        for hidden in [4096, 8192, 12288] {
            for (tp, pp) in [2, 3, 4]
                .into_iter()
                .flat_map(|tp| [2, 4, 8].map(|pp| (tp, pp)))
            {
                check_on_threads(dtype, hidden, tp, pp, &TOKENS);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn over_nccl() {
    support::in_own_process(|| {
        serve_if_rank(MODEL);
        for (dtype, limit) in DTYPES.into_iter().zip([1e-6, 1e-2, 1.5e-3]) {
            let mut options = options(dtype, 3, 2);
            (options.device, options.devices, options.all_reduce) =
                (None, vec![0; 6], AllReduce::Nccl);
            for ((plain, scattered), tokens) in
                streams(options, 4096, &TOKENS).into_iter().zip(TOKENS)
            {
                let error = relative_error(&scattered, &plain);
                println!("{dtype}, {tokens} tokens: {error:.1e}");
                assert!(error <= limit, "{dtype}, {tokens} tokens: {error:.1e}");
            }
        }
    });
}

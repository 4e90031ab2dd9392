//! An `extern` block that sees sequences, keeps a state and gives two results.

use shardwright::layer::{
    Axis, CustomCall, CustomKernel, CustomOperands, Loader, Recorder, Tensor,
};
use shardwright::testing::relative_error;
use shardwright_runtime::{Checkpoint, Device, Dtype, Engine, Request, Result};

mod model {
    shardwright::include_model!("../../models/stateful.model");
}

struct Running;

static RUNNING: CustomKernel = CustomKernel {
    name: "running",
    cuda: "
        __device__ void running(const T* x, T* mean, T* scaled, i64 width, Sequence sequence, float* sums) {
            for (int token = 0; token < sequence.rows; token++) {
                const i64 at = (sequence.first_row + token) * width + threadIdx.x;
                const int position = sequence.first_position + token;
                mean[at] = narrow<T>((sums[threadIdx.x] += widen(x[at])) / (position + 1));
                scaled[at] = narrow<T>(widen(x[at]) * position);
            }
        }",
    cpu: |CustomOperands { inputs, mut outputs, sequence, state, .. }| {
        for token in 0..sequence.rows {
            let (first, position) = ((sequence.first_row + token) * state.len(), (sequence.first_position + token) as f32);
            for (sum, at) in state.iter_mut().zip(first..) {
                *sum += inputs[0][at];
                (outputs[0][at], outputs[1][at]) = (*sum / (position + 1.0), inputs[0][at] * position);
            }
        }
    },
};

impl Running {
    fn load(_: &Loader, _: &[Axis], _: &[Axis]) -> Result<Self> {
        Ok(Self)
    }

    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<[Tensor; 2]> {
        let (axes, width) = (cx.axes(x), cx.shape(x)[1..].iter().product());
        let call = CustomCall {
            inputs: &[x],
            sizes: &[width],
            scalars: &[],
            blocks: 1,
            threads: width,
        };
        cx.custom_per_sequence(&RUNNING, call, width, [&axes, &axes])
    }
}

fn checkpoint(written: bool) -> Checkpoint {
    Checkpoint::random(&format!(
        r#"{{"model_type": "stateful", "written": {written}}}"#
    ))
    .unwrap()
}

/// Later sequences find the slots of earlier ones.
fn logits(written: bool, device: Device, tp: usize) -> Vec<f32> {
    let mut options = support::options();
    (
        options.device,
        options.mapping.tp,
        options.chunk,
        options.max_batch,
    ) = (Some(device), tp, 4, 3);
    options.dtype = Some(Dtype::F32);
    let mut engine = Engine::load(&checkpoint(written), &[&model::ARCHITECTURE], &options).unwrap();
    let requests = [9, 1, 30, 5, 2].map(|len| {
        let mut request = Request::new((len..2 * len).collect(), 2);
        request.logits = true;
        request
    });
    support::events_of(&mut engine, &requests)
        .concat()
        .into_iter()
        .flat_map(|event| event.logits)
        .collect()
}

#[test]
fn it_equals_its_definition() {
    for tp in [1, 2] {
        assert!(
            relative_error(
                &logits(false, Device::Cpu, tp),
                &logits(true, Device::Cpu, 1)
            ) < 1e-5
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    assert!(
        relative_error(
            &logits(false, Device::Cuda, 1),
            &logits(true, Device::Cpu, 1)
        ) < 1e-5
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn compiles() {
    let names = shardwright_runtime::compile_kernels(
        &checkpoint(false),
        &[&model::ARCHITECTURE],
        &support::options(),
        80,
    );
    assert!(names.unwrap().contains(&"clear_states"));
}

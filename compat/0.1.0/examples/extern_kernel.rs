//! A model with an `extern` block, which Rust implements with a CUDA kernel and its CPU twin.
//!
//! `cargo run --example extern_kernel [-- --device cuda]`

use shardwright::layer::{
    Axis, CustomCall, CustomKernel, CustomOperands, CustomTactic, Layer, Recorder, Tensor, Weight,
};
use shardwright::testing::Check;
use shardwright::{Device, Error, Result};

mod scanner {
    shardwright::model! {
        #![unfused]
        model Scanner: causal_lm for "scanner"

        config {
            vocab_size, hidden_size, num_heads, head_dim: int
            decay: float = 0.5
        }

        axis hidden = hidden_size
        axis dim = head_dim
        @shard(tp) axis heads = num_heads
        @shard(tp) axis vocab = vocab_size

        // Heads do not mix, so each rank runs the kernel on its own. It needs all of `width`.
        @passes(lanes)
        extern block RunningSum[lanes, width](decay: float)(x: [tokens, lanes, width])
            -> [tokens, lanes, width]

        @collectives(all_reduce: 1)
        block Mixer(x: [tokens, hidden]) {
            layer up: Linear[hidden -> heads, dim]
            layer scan: RunningSum[heads, dim](decay)
            layer down: Linear[heads, dim -> hidden]
            down(silu(scan(up(x))))
        }

        block Scanner(ids: [tokens]) {
            layer embed: Embedding[vocab, hidden]
            layer norm: RmsNorm[hidden](1e-6)
            layer mixer: Mixer
            layer head: Linear[hidden -> vocab]
            let x = embed(ids)
            head(x + mixer(norm(x)))
        }
    }
}

const CONFIG: &str = r#"{"model_type": "scanner", "vocab_size": 50, "hidden_size": 24,
    "num_heads": 11, "head_dim": 6}"#;
const THREADS: usize = 128;

/// Along each lane, `y[i] = x[i] + decay * gain[lane] * y[i - 1]`.
#[derive(Layer)]
#[layer(args(lanes: &[Axis], _width: &[Axis], decay: f64))]
pub struct RunningSum {
    #[layer(value = decay as f32)]
    decay: f32,
    #[layer(args(&[lanes]))]
    gain: Weight,
}

impl RunningSum {
    fn forward(&self, cx: &Recorder, x: Tensor) -> Result<Tensor> {
        let (shape, lanes) = (cx.shape(x), self.gain.held());
        let (rows, width) = (
            shape[0] * lanes,
            shape[1..].iter().product::<usize>() / lanes,
        );
        let call = CustomCall {
            inputs: &[x, cx.weight(&self.gain)],
            sizes: &[rows, lanes, width],
            scalars: &[self.decay],
            blocks: rows.div_ceil(THREADS),
            threads: THREADS,
        };
        // Smaller blocks reach more multiprocessors. Tuning finds out whether that pays.
        let tactics = [32, 64].map(|threads| CustomTactic {
            function: RUNNING_SUM.name,
            blocks: rows.div_ceil(threads),
            threads,
        });
        let [y] = cx.custom_tuned(&RUNNING_SUM, call, &tactics, [&cx.axes(x)])?;
        Ok(y)
    }
}

static RUNNING_SUM: CustomKernel = CustomKernel {
    name: "running_sum",
    cuda: "
        __device__ void running_sum(
            const T* x, const T* gain, T* y, i64 rows, i64 lanes, i64 width, float decay
        ) {
            i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
            if (row >= rows) return;
            float kept = decay * widen(gain[row % lanes]), sum = 0.0f;
            for (i64 at = row * width; at < (row + 1) * width; at++) {
                sum = widen(x[at]) + kept * sum;
                y[at] = narrow<T>(sum);
            }
        }",
    cpu: running_sum,
};

fn running_sum(mut operands: CustomOperands) {
    let (x, gain) = (operands.inputs[0], operands.inputs[1]);
    let (width, decay) = (operands.sizes[2], operands.scalars[0]);
    let rows = x.chunks(width).zip(operands.outputs[0].chunks_mut(width));
    for ((x, y), gain) in rows.zip(gain.iter().cycle()) {
        let mut sum = 0.0;
        for (x, y) in x.iter().zip(y) {
            sum = x + decay * gain * sum;
            *y = sum;
        }
    }
}

fn check(device: Device) -> Result<()> {
    let check = Check::new(CONFIG)?.on(device);
    check.same(&scanner::ARCHITECTURE, &scanner::unfused::ARCHITECTURE)?;
    println!("one rank on {device} equals one unfused rank on the CPU");
    for mapping in check.split(&scanner::ARCHITECTURE)? {
        println!("{mapping} on {device} equals one rank on the CPU");
    }
    Ok(())
}

fn main() -> Result<()> {
    check(match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => Device::Cpu,
        [flag, device] if flag == "--device" => device.parse().map_err(Error::Request)?,
        _ => return Err(Error::Request("expected --device cpu|cuda".into())),
    })
}

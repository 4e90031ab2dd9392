//! The gated delta rule, whose state does not grow with a sequence.

use super::{Effect, Op, Operation};
use crate::core::{Error, Result};
use crate::graph::{
    BufferId, Call, Cost, Matrix, ROW_ALIGNMENT, Record, Recorder, StateId, StepSize, Tensor,
};

/// On the GPU, a warp keeps 16 rows of the state in its registers.
const MAX_KEY_WIDTH: usize = 256;

/// Each head has a matrix `S` of `[value, key]`. For each token, `S = S * exp(decay)`, then
/// `S += beta * (v - S k) k^T`, and `out = S q`. Runs of heads share `q` and `k`.
#[derive(Clone, Debug)]
pub(crate) struct DeltaScan {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    /// One for each head, or for each column of its state. It and `beta` have either type.
    pub decay: Matrix,
    pub beta: Matrix,
    pub key_width: usize,
    pub state: StateId,
    /// What the GPU's chunked form hands from its first kernel to its second, a row for each token.
    pub prepared: Matrix,
    pub out: Matrix,
}

impl DeltaScan {
    /// The tokens that the chunked form takes at a time.
    pub const CHUNK: usize = 32;

    pub fn heads(&self) -> usize {
        self.beta.width
    }

    /// The heads that share a key.
    pub fn group(&self) -> usize {
        self.heads() / (self.k.width / self.key_width)
    }

    pub fn value_width(&self) -> usize {
        self.v.width / self.heads()
    }

    /// For each head.
    pub fn decays(&self) -> usize {
        self.decay.width / self.heads()
    }
}

impl Operation for DeltaScan {
    fn reads(&self) -> Vec<BufferId> {
        [self.q, self.k, self.v, self.decay, self.beta]
            .map(|rows| rows.buffer)
            .to_vec()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer, self.prepared.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::State
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        Cost {
            flops: 6.0 * (self.out.elements() * self.key_width) as f64,
            ..Cost::of_state(self.state, record, step)
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("delta_scan")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn delta_scan(
        &self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor,
    ) -> Result<Tensor> {
        let key = *self.view(k).axes.last().expect("a row has an axis");
        if key.len > MAX_KEY_WIDTH {
            return Err(Error::Model(format!(
                "the delta rule's keys have at most {MAX_KEY_WIDTH} elements, but `{}` has {}",
                key.name, key.len
            )));
        }
        let (result, out) = self.allocate(&self.view(v).axes, self.dtype);
        let (decay, beta) = (self.matrix(decay)?, self.matrix(beta)?);
        // The size of `Prepared` in `delta_scan.cuh`.
        let decays = (decay.width / beta.width).next_multiple_of(2 * ROW_ALIGNMENT)
            * size_of::<f32>()
            / self.dtype.size();
        let of_head = 3 * key.len.next_multiple_of(16) + 2 * DeltaScan::CHUNK + decays;
        // The chunked form reads whole vectors, and is worth a copy.
        let aligned = |x| {
            self.narrow_matrix(x).map(|x| {
                if x.is_aligned() || x.width % ROW_ALIGNMENT != 0 {
                    x
                } else {
                    self.arrange(vec![(0, x)], x.width)
                }
            })
        };
        self.push(Op::DeltaScan(DeltaScan {
            q: aligned(q)?,
            k: aligned(k)?,
            v: aligned(v)?,
            decay,
            beta,
            key_width: key.len,
            state: self.new_state(out.width * key.len),
            prepared: self.new_matrix(out.rows, beta.width * of_head, self.dtype),
            out,
        }));
        Ok(result)
    }
}

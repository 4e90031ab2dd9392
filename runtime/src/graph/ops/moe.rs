//! Mixture of experts: dispatch, grouped matmuls, and the combine.
//!
//! An expert's own `forward` is recorded once, on a row for each slot. Its linear layers become
//! grouped matmuls, and its maths stays as it is.

use super::Op;
use super::combine::Combine;
use super::exchange::Exchange;
use super::matmul::Matmul;
use super::permute::Permute;
use super::region::Storage;
use super::routing::{Dispatch, GroupedMatmul, Routing};
use crate::core::mapping::CommGroup;
use crate::core::{Dtype, Error, Layout, Result};
use crate::graph::model::{Axis, Experts};
use crate::graph::partial_sums::PartialSum;
use crate::graph::recorder::View;
use crate::graph::{ADD, Bucket, COPY, Matrix, Recorder, Summands, TOKENS, Tensor};

/// These bound the shared memory and the registers of the kernel that deals out the slots.
const MAX_EXPERTS: usize = 4096;
const MAX_PICKS: usize = 64;

/// What the experts made of their slots, before it is mixed.
#[derive(Clone, Copy)]
pub struct Routed {
    result: Tensor,
    weights: Matrix,
}

/// What a recorder knows while it records an expert.
#[derive(Clone, Copy)]
pub(crate) struct Within {
    routing: Routing,
    /// The expert's input with a row for each token, and its copy with one for each slot.
    by_token: Matrix,
    by_slot: Matrix,
}

impl Recorder {
    /// Runs each token of `x` through the `picks` experts whose `gates` are largest in magnitude.
    #[doc(hidden)]
    pub fn route<T, A, S: Summands>(
        &self,
        experts: &Experts<T, A>,
        [x, gates]: [Tensor; 2],
        picks: i64,
        expert: impl FnOnce(&Self, &T, &A, Tensor) -> Result<S>,
    ) -> Result<Routed> {
        let routing = self.dispatch(experts.held, gates, picks)?;
        let by_token = self.of_all_groups(self.narrow_matrix(x)?);
        let inner = Self {
            rank: self.rank.within_experts(),
            bucket: Bucket {
                tokens: routing.slots(),
                ..Bucket::default()
            },
            ..self.alias()
        };
        let start = self.record.borrow().ops.len();
        let by_slot = inner.spread(by_token, routing.weights.width)?;
        let inner = Self {
            within: Some(Within {
                routing,
                by_token,
                by_slot,
            }),
            ..inner
        };
        let axes = [&[inner.tokens()], &self.view(x).axes[1..]].concat();
        let result = expert(
            &inner,
            &experts.block,
            &experts.axes,
            inner.dense(by_slot, &axes),
        )?;
        let result = inner.own_rows(result.summands())?;

        let ops = &mut self.record.borrow_mut().ops;
        if ops[start..].iter().any(|op| matches!(op, Op::Exchange(_))) {
            return Err(Error::Request(
                "this model's experts would need a collective of their own to be split, so ep must equal tp".into(),
            ));
        }
        let is_read = ops[start..]
            .iter()
            .any(|op| op.reads().contains(&by_slot.buffer));
        if !is_read && self.view(result).storage != Storage::Buffer(by_slot.buffer) {
            ops.remove(start);
        }
        Ok(Routed {
            result,
            weights: routing.weights,
        })
    }

    /// Each token's experts times their gates, `plus` another partial sum. It is a partial sum.
    #[doc(hidden)]
    pub fn mix(&self, Routed { result, weights }: Routed, plus: Option<Tensor>) -> Result<Tensor> {
        let axes = [&[self.tokens()], &self.view(result).axes[1..]].concat();
        let plus = plus.map(|plus| self.own_term(plus));
        let plus = plus.filter(|&plus| self.view(plus).storage != Storage::Zeros);
        let rows = self.matrix(result)?;
        let store = |plus| {
            let out = self.new_matrix(weights.rows, rows.width, self.dtype);
            let combine = Combine {
                input: 0,
                rows,
                weights,
                plus,
            };
            self.push(Op::Fused(combine.into_region(out)));
            out
        };
        let sum = if self.rank.mapping.attention_dp == 1 {
            let plus = plus.map(|plus| self.matrix(self.whole_buffer(plus)?));
            self.dense(store(plus.transpose()?), &axes)
        } else {
            let (x, comm_group) = (store(None), CommGroup::Dp);
            let (own, out) = self.allocate(&axes, self.dtype);
            self.push(Op::Exchange(Exchange::ReduceScatter { comm_group, x, out }));
            match plus {
                Some(plus) => self.fused::<1>(&ADD, &[], &[own, plus], &[])?[0],
                None => own,
            }
        };
        Ok(match self.rank.mapping.tp_size() {
            1 => sum,
            _ => self.with_partial(sum, PartialSum::Own),
        })
    }

    /// Notes a matmul, which inside an expert is a grouped one.
    pub(super) fn push_matmul(&self, mut matmul: Matmul) {
        if let Some(within) = self.within
            && matmul.x == within.by_slot
        {
            matmul.x = within.by_token;
        }
        let (pitch, layout) = {
            let weight_buffer = &self.record.borrow().weight_buffers[matmul.weight];
            (weight_buffer.pitch, weight_buffer.layout())
        };
        if matches!(layout, Some(Layout::Tiled(tiled)) if tiled.is_reordered) {
            let out = self.new_matrix(matmul.out.rows, pitch, self.dtype);
            let routing = self.within.map(|within| within.routing);
            self.push(Op::Permute(Permute {
                x: matmul.x,
                weight: matmul.weight,
                routing,
                out,
            }));
            matmul.x = out;
        }
        // Only cuBLASLt and the streaming kernel read rows that start anywhere.
        if (self.within.is_some() || layout.is_some()) && !matmul.x.is_aligned() {
            matmul.x = self.arrange(vec![(0, matmul.x)], pitch);
        }
        self.push(match self.within {
            Some(Within { routing, .. }) => Op::Experts(GroupedMatmul { matmul, routing }),
            None => Op::Matmul(matmul),
        });
    }

    fn dispatch(&self, held: Axis, gates: Tensor, picks: i64) -> Result<Routing> {
        let (gates, experts) = (self.matrix(gates)?, held.whole);
        let most = experts.min(MAX_PICKS);
        let picks = usize::try_from(picks).unwrap_or(0);
        let refusal = if gates.width != experts {
            format!("there are {} gates for {experts} experts", gates.width)
        } else if experts > MAX_EXPERTS {
            format!("a list has at most {MAX_EXPERTS} experts, not {experts}")
        } else if !(1..=most).contains(&picks) {
            format!("a token must pick 1 to {most} of the {experts} experts")
        } else {
            let gates = self.of_all_groups(gates);
            let words = Routing::order_words(gates.rows * picks, held.len);
            let routing = Routing {
                weights: self.new_matrix(gates.rows, picks, Dtype::F32),
                order: self.new_matrix(1, words, Dtype::F32),
                experts,
                first: held.start,
                held: held.len,
            };
            self.push(Op::Dispatch(Dispatch { gates, routing }));
            return Ok(routing);
        };
        Err(Error::Model(refusal))
    }

    /// The rows of each group of the stage, one group below another.
    fn of_all_groups(&self, own: Matrix) -> Matrix {
        match self.rank.mapping.attention_dp {
            1 => own,
            _ => self.gather_flat(self.without_gaps(own), CommGroup::Dp),
        }
    }

    /// Each row, `times` times.
    fn spread(&self, rows: Matrix, times: usize) -> Result<Matrix> {
        let axes = vec![
            Axis::of_rows(TOKENS, rows.rows),
            Axis::unsplit("picks", times),
            Axis::unsplit("columns", rows.width),
        ];
        let repeated = self.tensor(View {
            storage: Storage::Buffer(rows.buffer),
            offset: rows.offset,
            axes,
            strides: vec![rows.pitch, 0, 1],
            partial: PartialSum::Complete,
        });
        let [copy] = self.fused(&COPY, &[], &[repeated], &[])?;
        Ok(Matrix {
            rows: rows.rows * times,
            width: rows.width,
            pitch: rows.width,
            ..self.matrix(copy)?
        })
    }

    /// What this rank adds to an expert's result, among the ranks that hold that expert.
    fn own_rows(&self, summands: Vec<Tensor>) -> Result<Tensor> {
        let terms = Vec::from_iter(summands.into_iter().map(|summand| self.own_term(summand)));
        match terms[..] {
            [only] => self.whole_buffer(only),
            _ => Ok(self.fused::<1>(&ADD, &[], &terms, &[])?[0]),
        }
    }

    /// The tensor in a buffer of its own, of the run's type.
    fn whole_buffer(&self, tensor: Tensor) -> Result<Tensor> {
        let x = self.narrow_matrix(tensor)?;
        let x = if self.record.borrow().is_whole(x) {
            x
        } else {
            self.arrange(vec![(0, x)], x.width)
        };
        Ok(self.dense(x, &self.view(tensor).axes))
    }
}

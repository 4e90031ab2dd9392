//! NCCL connects, and allocates, when an algorithm is first used, and it picks one by the size of the
//! message. That must happen outside a capture, and before the KV cache has taken the memory.

use std::iter;

use super::communicator::Communicator;
use crate::core::mapping::CommGroup;
use crate::core::{Dtype, Result};
use crate::cuda::sys::{DeviceSlice, Memory};
use crate::graph::ops::{AllToAll, Exchange, Op};
use crate::graph::{Matrix, Record};

/// In elements of f32.
const SMALLEST: usize = 1 << 10;
const LEAST_LARGEST: usize = 1 << 16;
/// From one size to the next.
const FACTOR: usize = 16;

impl Communicator {
    pub(super) fn warm_up(&self, largest: &Record) -> Result<()> {
        let sizes = self
            .channel
            .gather(self.channel.world(), &largest_message(largest))?;
        let most = sizes.into_iter().fold(LEAST_LARGEST, usize::max);
        let memory = Memory::zeroed(&self.gpu, 2 * most * size_of::<f32>())?;
        let run = |first: usize, len| DeviceSlice {
            address: memory.address + (first * size_of::<f32>()) as u64,
            len,
            dtype: Dtype::F32,
        };
        iter::successors(Some(most), |len| Some(len / FACTOR))
            .take_while(|&len| len >= SMALLEST)
            .try_for_each(|len| self.exchange_each_way(len, run))
            .and_then(|()| self.wait())
            .inspect_err(|_| self.abort())
    }

    /// `run` gives the elements from a first one on, of which there are `2 * len`.
    fn exchange_each_way(
        &self,
        len: usize,
        run: impl Fn(usize, usize) -> DeviceSlice,
    ) -> Result<()> {
        let (mapping, stage) = (&self.rank.mapping, self.rank.stage);
        for comm_group in [CommGroup::Tp, CommGroup::Dp] {
            let ranks = self.rank.partners(comm_group).len();
            let (piece, whole) = (run(0, len / ranks), run(len, len / ranks * ranks));
            if ranks > 1 && comm_group == CommGroup::Tp {
                self.over_nccl(Exchange::AllReduce {
                    x: whole,
                    out: whole,
                })?;
            }
            if ranks > 1 {
                self.over_nccl(Exchange::AllGather {
                    comm_group,
                    x: piece,
                    out: whole,
                })?;
                self.over_nccl(Exchange::ReduceScatter {
                    comm_group,
                    x: whole,
                    out: piece,
                })?;
            }
        }
        if stage > 0 {
            self.over_nccl(Exchange::Receive(run(0, len)))?;
        }
        if stage + 1 < mapping.pp {
            self.over_nccl(Exchange::Send(run(0, len)))?;
        }
        if mapping.sp > 1 {
            let piece = len / mapping.sp;
            let runs = |first| {
                (0..mapping.sp)
                    .map(|place| run(first + place * piece, piece))
                    .collect()
            };
            self.all_to_all(&AllToAll {
                sends: runs(0),
                receives: runs(len),
            })?;
        }
        Ok(())
    }
}

/// In elements of f32.
fn largest_message(record: &Record) -> usize {
    let bytes = |matrix: Matrix| matrix.elements() * record.dtype(matrix).size();
    let of_op = |op: &Op| match op {
        Op::Exchange(it) => it.input().into_iter().chain(it.output()).map(bytes).max(),
        Op::AllToAll(all) => Some(all.sends.iter().copied().map(bytes).sum()),
        _ => None,
    };
    record
        .ops
        .iter()
        .filter_map(of_op)
        .max()
        .unwrap_or(0)
        .div_ceil(size_of::<f32>())
}

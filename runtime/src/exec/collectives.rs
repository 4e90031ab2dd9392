//! The one interface to every way of moving data between ranks.

use crate::core::Result;
use crate::core::mapping::CommGroup;
use crate::graph::ops::Exchange;

/// A transport: the control channel between CPU ranks, NCCL, or our own kernels between peer GPUs.
///
/// [`Exchange`] says what each call does. Every rank makes its calls in the record's order.
pub(crate) trait Collectives<Input, Output> {
    fn all_reduce(&self, x: Input, out: Output) -> Result<()>;
    fn all_gather(&self, comm_group: CommGroup, x: Input, out: Output) -> Result<()>;
    fn reduce_scatter(&self, comm_group: CommGroup, x: Input, out: Output) -> Result<()>;
    fn send(&self, x: Input) -> Result<()>;
    fn receive(&self, out: Output) -> Result<()>;

    /// Makes the call for `exchange`, given where its matrices lie.
    fn exchange<M>(
        &self,
        exchange: Exchange<M>,
        input: impl FnOnce(M) -> Input,
        output: impl FnOnce(M) -> Output,
    ) -> Result<()> {
        match exchange {
            Exchange::AllReduce { x, out } => self.all_reduce(input(x), output(out)),
            Exchange::AllGather { comm_group, x, out } => {
                self.all_gather(comm_group, input(x), output(out))
            }
            Exchange::ReduceScatter { comm_group, x, out } => {
                self.reduce_scatter(comm_group, input(x), output(out))
            }
            Exchange::Send(x) => self.send(input(x)),
            Exchange::Receive(out) => self.receive(output(out)),
        }
    }
}

//! Taking the elements of a table that a tensor of indices names.

use super::region::{REGION, terms};
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate};
use crate::graph::ops::Lookup;

params! {
    struct LookupParams {
        table: *const Entry,
        indices: *const Index,
        out: *mut T,
        elements: i64,
    }
}

impl Lower for Lookup {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let [(table, entry), (indices, index)] =
            [&self.table, &self.index].map(|it| cx.operand(it));
        let [in_table, in_indices] =
            [&self.table, &self.index].map(|it| terms("at", &self.sizes, &it.outer_strides));
        let source = Source::new("lookup", files!["lookup.cu"])
            .after(REGION)
            .dtype("T", cx.record.dtype(self.out))
            .dtype("Entry", entry)
            .dtype("Index", index)
            .int("LEN", self.len)
            .int("STRIDE", self.table.inner_strides[0])
            .line(format_args!(
                "DEVICE i64 in_table(i64 at) {{ return 0{in_table}; }}"
            ))
            .line(format_args!(
                "DEVICE i64 in_indices(i64 at) {{ return 0{in_indices}; }}"
            ));
        let elements = self.out.elements();
        let params = LookupParams {
            table,
            indices,
            out: cx.address(self.out),
            elements: elements as i64,
        };
        Ok(vec![Launch::Kernel(KernelLaunch::new(
            source,
            elements.div_ceil(THREADS),
            THREADS,
            params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

//! A record as text, for `plan --ir` and for the snapshots of passes.

use std::fmt;

use super::call::Call;
use super::record::{Buffer, Record};

/// A line for each operation, such as `%4: bf16[128] = rms_norm + add (%2, %3)`.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for op in &self.ops {
            let written = op.writes().into_iter().map(|id| {
                let Buffer { dtype, len, .. } = self.buffers[id];
                format!("%{id}: {dtype}[{len}]")
            });
            let written = Vec::from_iter(written).join(", ");
            let calls = Vec::from_iter(op.calls(self).iter().map(Call::to_string)).join(" + ");
            let read = Vec::from_iter(op.reads().iter().map(|id| format!("%{id}"))).join(", ");
            let equals = if written.is_empty() { "" } else { " = " };
            writeln!(f, "{written}{equals}{calls} ({read})")?;
        }
        Ok(())
    }
}

//! Moves what the host gives to the front, and drops any of it that nothing reads.

use super::Context;
use crate::graph::Record;
use crate::graph::ops::Op;

pub(super) fn run(record: &mut Record, _: &Context) {
    if record.ops.iter().any(|op| matches!(op, Op::HostInput(_))) {
        let readers = record.readers();
        (record.ops)
            .retain(|op| !matches!(op, Op::HostInput(given) if readers[given.out.buffer] == 0));
        record.ops.sort_by_key(|op| !matches!(op, Op::HostInput(_)));
    }
}

//! Checks that each `@fuse` became one region, and says why where it did not.

use std::collections::BTreeMap;

use shardwright_dsl::graph::{Fusion, Op as Written};
use shardwright_dsl::{Diagnostic, Span};

use super::groups::Groups;
use super::regions::{MAX_OPERATIONS, MAX_REDUCTIONS, Region, is_maths};
use crate::ir::{Body, Op, Program};

/// For each `@fuse` that has been seen in a function, the error if it is broken.
#[derive(Default)]
pub struct Promises(BTreeMap<(Span, usize), Option<Diagnostic>>);

impl Promises {
    pub fn check(&mut self, program: &Program, body: &Body, groups: &Groups) {
        let mut promised: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (n, statement) in body
            .statements
            .iter()
            .enumerate()
            .filter(|(_, statement)| is_maths(statement))
        {
            if let Fusion::Required(hint, copy) = statement.origin.fusion {
                promised.entry((hint, copy)).or_default().push(n);
            }
        }
        for ((hint, copy), members) in promised {
            let broken = Diagnostic::new(hint, "`@fuse` cannot make one kernel of this");
            let apart = members
                .iter()
                .find(|&&n| groups.leader(n) != groups.leader(members[0]));
            let error = match apart {
                _ if self.0.contains_key(&(hint, copy)) => {
                    Some(broken.label("an `if` or a loop divides it"))
                }
                Some(&other) => Some(explain(program, body, groups, [members[0], other], broken)),
                None => None,
            };
            self.0.insert((hint, copy), error);
        }
    }

    pub fn broken(self) -> impl Iterator<Item = Diagnostic> {
        self.0.into_values().flatten()
    }
}

fn explain(
    program: &Program,
    body: &Body,
    groups: &Groups,
    pair: [usize; 2],
    error: Diagnostic,
) -> Diagnostic {
    if let Some(obstacle) = groups.between(&pair).map(|n| &body.statements[n]) {
        let what = match obstacle.op {
            Op::AllReduce => "this needs an all-reduce",
            Op::AllGather | Op::AllMax => "this needs an all-gather",
            Op::Slice => "this takes a rank's run of a replicated value",
            Op::Written(Written::Linear(_)) => "this linear layer has to run",
            Op::Written(Written::Call(..)) => "this block has to run",
            _ => "this has to run",
        };
        return error.related(obstacle.origin.span, format!("{what} between its parts"));
    }
    let [a, b] = pair.map(|n| Region::of(program, body, groups.members(n)));
    let show = |axes| program.model.show_axes(axes);
    let has_room = a.has_room_for(&b);
    error.label(if has_room && a.space != b.space {
        format!(
            "one part is over `{}`, and another over `{}`",
            show(a.space),
            show(b.space)
        )
    } else if has_room && a.split != b.split {
        "its parts are split in different ways".to_owned()
    } else if a.reduces_first && b.reduces_first {
        "it needs two all-reduces".to_owned()
    } else if has_room && a.over != b.over {
        format!(
            "it reduces over both `{}` and `{}`",
            show(a.over),
            show(b.over)
        )
    } else {
        format!("a kernel has at most {MAX_OPERATIONS} operations and {MAX_REDUCTIONS} reductions")
    })
}

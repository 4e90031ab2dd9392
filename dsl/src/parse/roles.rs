//! The little that a layout must know of the grammar. The rest follows from tokens and brackets.

use std::collections::HashMap;

use super::{Pair, Rule, find};

/// What a token begins.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// An item, a statement or an entry of the config.
    Entry,
    /// What follows one of an entry's hints.
    Subject,
    /// A value or a shape. So a bracket here is no call, and a `-` is a sign.
    Operand,
}

/// The roles of the tokens that have one, by their offsets. The outermost role counts.
pub fn roles(file: Pair) -> HashMap<usize, Role> {
    let mut roles = HashMap::new();
    let mut give = |pair: &Pair, role| _ = roles.entry(pair.as_span().start()).or_insert(role);
    for pair in file.into_inner().flatten() {
        match pair.as_rule() {
            Rule::item | Rule::statement => {
                give(&pair, Role::Entry);
                (pair.into_inner()).for_each(|part| give(&part, Role::Subject));
            }
            Rule::keys | Rule::requirement => give(&pair, Role::Entry),
            Rule::guard if find(&pair, Rule::arms).is_some() => give(&pair, Role::Entry),
            Rule::operand | Rule::plain | Rule::sign | Rule::shape => give(&pair, Role::Operand),
            _ => {}
        }
    }
    roles
}

//! Whether a language model's result can be its logits.

use shardwright_dsl::fixed::Term;
use shardwright_dsl::graph::Port;
use shardwright_dsl::model::{AxisId, Contents};
use shardwright_dsl::presets::Ports;
use shardwright_dsl::{Diagnostic, Model};

/// Two axes may have one size, so this refuses only an axis that cannot be meant as the vocabulary.
/// The load compares the rest.
pub fn check(model: &Model) -> Option<Diagnostic> {
    let (mut vocabularies, mut hidden) = (Vec::new(), Vec::new());
    let fields = model.blocks.iter().flat_map(|block| &block.fields);
    for field in fields.filter(|field| field.used) {
        match &field.contents {
            Contents::Embedding { vocab, width } => {
                vocabularies.push(*vocab);
                hidden.extend(width);
            }
            Contents::Linear { from, .. } => hidden.extend(from.axes()),
            _ => {}
        }
    }
    let is_number = |axis: AxisId| {
        (model[axis].size.as_ref()).is_some_and(|size| matches!(size.term, Term::Literal(_)))
    };
    let differ = |vocab: AxisId, width: AxisId| {
        model[vocab].size != model[width].size
            && (hidden.contains(&width) || is_number(vocab) && is_number(width))
    };
    let mut logits = model
        .entries
        .iter()
        .filter_map(|entry| match entry.preset.ports {
            Ports::Fixed {
                results: [Port::Logits, ..],
                ..
            } => {
                let logits = model.functions[entry.function.0].body.results[0];
                Some((model.values[logits.0].ty.axes[1], entry.result))
            }
            _ => None,
        });
    let is_wrong =
        |&(width, _): &(AxisId, _)| vocabularies.iter().all(|&vocab| differ(vocab, width));
    let (wrong, span) = logits.find(is_wrong)?;
    let [expected, found] =
        [*vocabularies.first()?, wrong].map(|axis| model.show_axes(&[AxisId::TOKENS, axis]));
    let error = Diagnostic::new(
        span,
        format!("expected logits, `{expected}`, found `{found}`"),
    );
    Some(error.help("a `causal_lm` gives a logit for each id that it embeds"))
}

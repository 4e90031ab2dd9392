//! Whether a language model's result can be its logits.

use shardwright_dsl::fixed::Term;
use shardwright_dsl::model::{AxisId, Contents, FunctionId};
use shardwright_dsl::{Diagnostic, Model};

/// Two axes may have one size, so this refuses only an axis that cannot be meant as the vocabulary.
/// The load compares the rest.
pub fn check(model: &Model) -> Option<Diagnostic> {
    let span = model.result?;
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
    let width_of = |entry: FunctionId| {
        model.values[model.functions[entry.0].body.results[0].0]
            .ty
            .axes[1]
    };
    let mut widths = [model.entry].into_iter().chain(model.draft).map(width_of);
    let wrong = widths.find(|&width| vocabularies.iter().all(|&vocab| differ(vocab, width)))?;
    let [expected, found] =
        [*vocabularies.first()?, wrong].map(|axis| model.show_axes(&[AxisId::TOKENS, axis]));
    let error = Diagnostic::new(
        span,
        format!("expected logits, `{expected}`, found `{found}`"),
    );
    Some(error.help("a `causal_lm` gives a logit for each id that it embeds"))
}

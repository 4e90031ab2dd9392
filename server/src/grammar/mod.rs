//! Structured output: from a grammar to the tokens that may come next.

mod lark;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use shardwright_runtime::TokenMask;

pub use self::lark::{Calls, Constraint, Grammar};
use crate::error::{ApiError, Result};

/// An optional property takes four. The default of 2,000 would fail usual schemas in mid-answer.
const MOST_ITEMS_IN_ROW: usize = 100_000;

/// Compiles grammars for one vocabulary.
pub struct Compiler(Result<ParserFactory, String>);

/// A grammar, and how far one sequence has come in it.
pub struct Guide {
    matcher: Matcher,
    consumed: Vec<u32>,
}

impl Compiler {
    /// `texts` has what each token prints. One that prints nothing never comes, unless it ends the answer.
    pub fn new(mut texts: Vec<Vec<u8>>, end_tokens: &[u32]) -> Self {
        let ends = Vec::from_iter(
            end_tokens
                .iter()
                .copied()
                .filter(|&id| (id as usize) < texts.len()),
        );
        let Some(&first_end) = ends.first() else {
            return Self(Err(
                "the checkpoint names no token that ends an answer".into()
            ));
        };
        for &id in &ends {
            texts[id as usize] = [
                &[TokTrie::SPECIAL_TOKEN_MARKER],
                format!("<end {id}>").as_bytes(),
            ]
            .concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(texts.len() as u32, first_end), &texts);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let factory = ParserFactory::new_simple(&vocabulary).map(|mut factory| {
            // Either would quote the request.
            factory.quiet().limits_mut().verbose_errors = false;
            factory.limits_mut().max_items_in_row = MOST_ITEMS_IN_ROW;
            factory
        });
        Self(factory.map_err(|cause| cause.to_string()))
    }

    pub fn compile(&self, grammar: &Grammar) -> Result<Option<Guide>> {
        let Some(lark) = grammar.lark()? else {
            return Ok(None);
        };
        let refuse = |cause: &str| {
            // The rest shows a place in Lark, which the client has not written.
            let first_lines = cause.lines().take_while(|line| !line.contains(" | "));
            ApiError::bad(format!(
                "the output cannot be constrained: {}",
                Vec::from_iter(first_lines).join(" ")
            ))
        };
        let factory = self.0.as_ref().map_err(|cause| refuse(cause))?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        // The first mask finds what compiling does not, and fills the lexer's tables.
        matcher
            .compute_mask_or_eos()
            .map_err(|cause| refuse(&cause.to_string()))?;
        Ok(Some(Guide {
            matcher,
            consumed: Vec::new(),
        }))
    }
}

impl Guide {
    /// For one more sequence.
    pub fn mask(&self) -> TokenMask {
        let guide = Mutex::new(Self {
            matcher: self.matcher.deep_clone(),
            consumed: Vec::new(),
        });
        TokenMask::new(move |tokens, words| {
            guide
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .fill(tokens, words);
        })
    }

    /// It allows nothing after a token that it has not allowed, or once the grammar has proved too costly.
    fn fill(&mut self, tokens: &[u32], words: &mut [u32]) -> Option<()> {
        let kept = self
            .consumed
            .iter()
            .zip(tokens)
            .take_while(|(a, b)| a == b)
            .count();
        if kept < self.consumed.len() {
            self.matcher.rollback(self.consumed.len() - kept).ok()?;
            self.consumed.truncate(kept);
        }
        let taken = self.matcher.try_consume_tokens(&tokens[kept..]).ok()?;
        self.consumed.extend(&tokens[kept..kept + taken]);
        if self.consumed.len() == tokens.len() {
            let allowed = self.matcher.compute_mask_or_eos().ok()?;
            words
                .iter_mut()
                .zip(allowed.as_slice())
                .for_each(|(word, bits)| *word = *bits);
        }
        Some(())
    }
}

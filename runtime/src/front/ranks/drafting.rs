//! Multi-token prediction. After each step, the last stage drafts the next tokens by itself, so the
//! engine and the earlier stages see no more steps than without.
//!
//! The first draft reads every token that stands, paired with the one after it, which fills the
//! module's cache. Each further draft goes on from the last, one position later.

use std::mem;

use crate::core::Result;
use crate::core::mapping::Rank;
use crate::exec::{Answer, Backend, Places, Post, Reply, Span, Step, Vote, answers};
use crate::graph::Entry;

pub(super) struct Drafting {
    pub backend: Box<dyn Backend>,
    pub rank: Rank,
    pub post: Option<Post>,
}

impl Backend for Drafting {
    fn places(&self) -> Places {
        self.backend.places()
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        let mut reply = self.backend.run(step)?;
        // Each span's place among its group's, and so among that group's votes.
        let places = step.groups().flat_map(|spans| 0..spans.len());
        let (mut places, mut draft) = follow(step, places, &self.agree(step, &reply)?, first_draft);
        while !draft.spans.is_empty() {
            let mut own = self.backend.run(&draft)?;
            let answers = self.agree(&draft, &own)?;
            let all = draft.spans.iter().zip(&places).zip(&answers);
            let of_group = all.filter(|((span, _), _)| span.group == self.rank.group);
            for (((_, &place), answer), vote) in of_group.zip(&mut own.votes) {
                let Vote {
                    draft_logits,
                    drafts,
                    ..
                } = &mut reply.votes[place];
                draft_logits.0.append(&mut vote.logits.0);
                drafts.extend(&answer.tokens);
            }
            (places, draft) = follow(&draft, mem::take(&mut places), &answers, next_draft);
        }
        Ok(reply)
    }
}

impl Drafting {
    /// What was drawn for each span. All ranks of the stage learn it, so all make the same draft.
    fn agree(&self, step: &Step, reply: &Reply) -> Result<Vec<Answer>> {
        let without_logits = |vote: &Vote| Vote {
            candidates: vote.candidates.clone(),
            ..Vote::default()
        };
        let own = Reply {
            group: reply.group,
            votes: reply.votes.iter().map(without_logits).collect(),
            ..Reply::default()
        };
        let replies = match &self.post {
            Some(post) if self.rank.mapping.tp > 1 => post.gather(self.rank.stage_ranks(), &own)?,
            _ => vec![own],
        };
        Ok(answers(step, replies))
    }
}

/// The draft that follows a step, and the place of each span that goes on in it. `go_on` counts
/// state rows from the span's first.
fn follow(
    step: &Step,
    places: impl IntoIterator<Item = usize>,
    answers: &[Answer],
    go_on: fn(&Span, &Answer) -> Option<Span>,
) -> (Vec<usize>, Step) {
    let first_rows = step.groups().flat_map(|spans| {
        let first_row =
            |end: &mut usize, span: &Span| Some(mem::replace(end, *end + span.tokens.len()));
        spans.iter().scan(0, first_row)
    });
    let all = step.spans.iter().zip(answers).zip(first_rows).zip(places);
    let followers = all.filter_map(|(((span, answer), first_row), place)| {
        let mut next = go_on(span, answer)?;
        next.state_row += first_row;
        Some((place, next))
    });
    let (places, spans) = followers.unzip();
    let draft = Step {
        entry: Entry::Draft,
        spans,
        ..Step::default()
    };
    (places, draft)
}

fn first_draft(span: &Span, answer: &Answer) -> Option<Span> {
    let kept = answer.kept(span);
    let next = answer.tokens.last().copied().or(span.next);
    let tokens = Vec::from_iter(span.tokens[1..kept].iter().copied().chain(next));
    let draws = span.drafts > 0 && !answer.tokens.is_empty();
    let position = span.start + kept + 1;
    (!tokens.is_empty()).then(|| Span {
        tokens,
        drawn: position..position + usize::from(draws),
        state_row: 0,
        edits: Vec::new(),
        ..span.clone()
    })
}

fn next_draft(span: &Span, answer: &Answer) -> Option<Span> {
    (span.drafts > 1 && !answer.tokens.is_empty()).then(|| Span {
        tokens: answer.tokens.clone(),
        start: span.end(),
        logits: false,
        drawn: span.drawn.end..span.drawn.end + 1,
        drafts: span.drafts - 1,
        state_row: span.tokens.len() - 1,
        ..span.clone()
    })
}

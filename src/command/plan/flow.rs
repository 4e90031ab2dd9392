//! The launches of a plan in words, with ranks that make the same ones folded together.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;
use shardwright_runtime::plan::{Call, Collective, Launch, Packing, Plan, RankPlan};

use super::words::{bytes, count, runs};

/// What each of some ranks launches in a step.
#[derive(Serialize)]
pub struct Flow {
    pub title: String,
    pub totals: String,
    pub passages: Vec<Passage>,
}

#[derive(Serialize)]
pub struct Passage {
    /// The layers that each make these launches. Empty outside a list of layers.
    pub layers: String,
    /// How many of them one rank has.
    pub times: usize,
    pub launches: Vec<Line>,
}

/// One launch.
#[derive(Serialize)]
pub struct Line {
    pub calls: Vec<Label>,
    /// Whether it is on a second stream.
    pub beside: bool,
}

/// One call in a launch.
#[derive(Serialize)]
pub struct Label {
    pub text: String,
    /// `region`, `matmul`, `exchange` or `other`.
    pub family: &'static str,
    /// The `.model` line of a region, or the bytes of an exchange.
    pub note: Option<String>,
}

pub fn flows(plan: &Plan) -> Vec<Flow> {
    let mut groups: Vec<(Vec<_>, Vec<&RankPlan>)> = Vec::new();
    for rank in &plan.ranks {
        let shape = Vec::from_iter(rank.sections.iter().map(|section| {
            let launches = Vec::from_iter(section.launches.iter().map(|launch| &launch.calls));
            (&section.list, section.indices.len(), launches)
        }));
        match groups.iter_mut().find(|(other, _)| *other == shape) {
            Some((_, ranks)) => ranks.push(rank),
            None => groups.push((shape, vec![rank])),
        }
    }
    groups.iter().map(|(_, ranks)| flow(ranks)).collect()
}

/// How many of each collective these ranks make, and their bytes in all.
pub fn traffic(ranks: &[RankPlan]) -> BTreeMap<Collective, String> {
    let mut totals = BTreeMap::<_, (usize, usize)>::new();
    for (launch, times) in ranks.iter().flat_map(RankPlan::launches) {
        for (collective, bytes, _) in launch.exchanges() {
            let total = totals.entry(collective).or_default();
            *total = (total.0 + times, total.1 + times * bytes);
        }
    }
    let in_words = |(collective, (times, size)): (Collective, _)| {
        let times = count(times, &collective.to_string());
        (collective, format!("{times} ({})", bytes(size)))
    };
    totals.into_iter().map(in_words).collect()
}

fn flow(ranks: &[&RankPlan]) -> Flow {
    let first = ranks[0];
    let passages = first.sections.iter().enumerate().map(|(place, section)| {
        let indices = ranks.iter().flat_map(|rank| &rank.sections[place].indices);
        let indices = runs(&Vec::from_iter(indices.copied()));
        let layers = section.list.iter().map(|list| format!("{list} {indices}"));
        Passage {
            layers: layers.collect(),
            times: section.indices.len().max(1),
            launches: section.launches.iter().map(line).collect(),
        }
    });
    let numbers = Vec::from_iter(ranks.iter().map(|rank| rank.rank));
    let launches = count(first.launches().map(|(_, times)| times).sum(), "launch");
    let traffic = traffic(std::slice::from_ref(first)).into_values();
    let whose = if ranks.len() == 1 {
        "Rank"
    } else {
        "Each of ranks"
    };
    Flow {
        title: format!("{whose} {}", runs(&numbers)),
        totals: [launches].into_iter().chain(traffic).join(", "),
        passages: passages.collect(),
    }
}

fn line(launch: &Launch) -> Line {
    let label = |call: &Call| {
        let (family, note) = match call {
            Call::Matmul { quantized, .. } | Call::Experts { quantized, .. } => {
                ("matmul", quantized.as_ref().map(packing))
            }
            Call::Quantize { keeps_input, .. } => (
                "region",
                keeps_input.then(|| "also kept unquantised".into()),
            ),
            Call::Region { origin, .. } => ("region", Some(origin.to_string())),
            Call::Exchange { bytes: size, .. } => ("exchange", Some(bytes(*size))),
            _ => ("other", None),
        };
        Label {
            text: call.to_string(),
            family,
            note,
        }
    };
    Line {
        calls: launch.calls.iter().map(label).collect(),
        beside: launch.beside,
    }
}

fn packing(
    Packing {
        format,
        slower_path,
    }: &Packing,
) -> String {
    match slower_path {
        Some(path) => format!("{format}, slower path: {path}"),
        None => format.clone(),
    }
}

//! A plan as one web page, with no script and nothing from elsewhere.

use std::path::Path;

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, context};
use serde::Serialize;
use shardwright_runtime::plan::{Collective, Plan, RankPlan};

use super::flow::{flows, traffic};
use super::words;
use crate::command::output;

#[derive(Serialize)]
struct Stage<'a> {
    ranks: &'a [RankPlan],
    /// What each rank exchanges with the others of the stage.
    collectives: Vec<String>,
    /// What all of them send to the next stage.
    sends: Option<String>,
}

pub fn write(plan: &Plan, source: &str, path: &Path) -> Result<()> {
    let layers = plan.ranks.iter().filter_map(|rank| rank.layers.clone());
    let variables = context! {
        source,
        model => plan.model,
        dtype => words::weight_types(&plan.dtype, plan.quantized.as_deref()),
        mapping => plan.mapping.to_string(),
        step => words::step(plan.step),
        ranks => plan.ranks.len(),
        layers => layers.map(|layers| layers.end).max(),
        weight_bytes => plan.ranks.iter().map(|rank| rank.weight_bytes).sum::<usize>(),
        fullest_bytes => plan.fullest().total_bytes,
        most_held_bytes => plan.ranks.iter().map(|rank| rank.total_bytes - rank.working_bytes).max(),
        axes => Serde(plan.split_axes()),
        stages => Serde(Vec::from_iter(plan.stages().map(stage))),
        flows => Serde(flows(plan)),
    };
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.add_function("bytes", words::bytes);
    environment.add_function("run", words::run);
    // The name's ending turns escaping on.
    let page =
        environment.render_named_str("picture.html", include_str!("picture.html"), variables)?;
    output::write(path, &page)
}

fn stage(ranks: &[RankPlan]) -> Stage<'_> {
    let mut within = traffic(&ranks[..1]);
    within.retain(|collective, _| ![Collective::Send, Collective::Receive].contains(collective));
    Stage {
        ranks,
        collectives: within.into_values().collect(),
        sends: traffic(ranks).remove(&Collective::Send),
    }
}

//! Plans and rankings as text.

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use shardwright_runtime::plan::{Call, Plan, RankPlan};

use super::cost::{Hardware, LAUNCH_MICROSECONDS};
use super::flow::{Flow, flows};
use super::ranking::{Candidate, Ranking};
use super::words::{bytes, run, step, weight_types};

pub fn of_plan(plan: &Plan) -> String {
    let heading = format!(
        "{} in {} at {}\nStep: {}",
        plan.model,
        weight_types(&plan.dtype, plan.quantized.as_deref()),
        plan.mapping,
        step(plan.step)
    );
    let paragraphs = [heading, of_ranks(plan)].into_iter();
    paragraphs
        .chain(flows(plan).iter().map(of_flow))
        .chain(of_inputs(plan))
        .join("\n\n")
}

/// Says why a step with quantised layers quantises nothing.
fn of_inputs(plan: &Plan) -> Option<String> {
    let launches = plan.ranks.iter().flat_map(RankPlan::launches);
    let mut calls = launches.flat_map(|(launch, _)| &launch.calls);
    let format = plan
        .quantized
        .as_ref()
        .filter(|_| !calls.any(|call| matches!(call, Call::Quantize { .. })))?;
    Some(format!(
        "In this step the {format} layers read {} inputs. FP8 inputs are quantised in steps of more than 8\ntokens (see --tokens), and all inputs with --quantize-activations always.",
        plan.dtype
    ))
}

pub fn of_ranking(ranking: &Ranking) -> String {
    let heading = format!(
        "{} in {} on {} x {}, quickest first\nStep: {}",
        ranking.model,
        weight_types(ranking.dtype, ranking.quantized),
        ranking.gpus,
        bytes(ranking.memory_bytes),
        step(ranking.step)
    );
    let header = [
        "tp",
        "pp",
        "ep",
        if ranking.step.resolution.is_some() {
            "sp"
        } else {
            "dp"
        },
        "step ms",
        "exchanges ms",
        "slowest stage ms",
        "fullest rank",
        "cache positions",
    ];
    let row = |candidate: &Candidate| {
        vec![
            candidate.mapping.tp.to_string(),
            candidate.mapping.pp.to_string(),
            candidate.mapping.ep.to_string(),
            (candidate.mapping.attention_dp * candidate.mapping.sp).to_string(),
            format!("{:.2}", candidate.step_ms),
            format!("{:.2}", candidate.exchange_ms),
            format!("{:.2}", candidate.slowest_stage_ms),
            bytes(candidate.rank_bytes),
            (candidate.cache_positions).map_or("-".into(), |positions| positions.to_string()),
        ]
    };
    let table = numbers(
        header.map(String::from).to_vec(),
        ranking.fitting.iter().map(row),
    );
    let too_large = ranking.too_large.iter().map(|candidate| {
        let needs = bytes(candidate.rank_bytes);
        format!("\n{} does not fit: a rank needs {needs}", candidate.mapping)
    });
    let too_large: String = too_large.collect();
    format!(
        "{heading}\n\n{table}{too_large}\n\n{}",
        of_hardware(ranking.hardware)
    )
}

fn of_ranks(plan: &Plan) -> String {
    let axes = plan.split_axes();
    let header = (["rank", "stage", "layers"].map(String::from).into_iter())
        .chain(axes.iter().map(|(name, size)| format!("{name} ({size})")))
        .chain(["weights", "cache", "working", "total"].map(String::from));
    let row = |rank: &RankPlan| {
        let layers = (rank.layers.as_ref()).map_or("all".into(), |of| run(of.start, of.end));
        let slices = axes.iter().map(|&(axis, _)| {
            let slice = rank.slices.iter().find(|slice| slice.axis == axis);
            slice.map_or("-".into(), |slice| run(slice.start, slice.end))
        });
        let memory = [
            rank.weight_bytes,
            rank.cache_bytes,
            rank.working_bytes,
            rank.total_bytes,
        ];
        let place = [rank.rank.to_string(), rank.stage.to_string(), layers];
        (place.into_iter().chain(slices).chain(memory.map(bytes))).collect()
    };
    numbers(header.collect(), plan.ranks.iter().map(row))
}

/// A line for each launch.
fn of_flow(flow: &Flow) -> String {
    let mut lines = vec![format!("{}: {}", flow.title, flow.totals)];
    for passage in &flow.passages {
        let indent = if passage.layers.is_empty() {
            "  "
        } else {
            "    "
        };
        match passage.times {
            _ if passage.layers.is_empty() => {}
            1 => lines.push(format!("  {}:", passage.layers)),
            times => lines.push(format!("  {}, {times} times:", passage.layers)),
        }
        for launch in &passage.launches {
            let mut calls = launch.calls.iter().map(|label| match &label.note {
                Some(note) => format!("{} ({note})", label.text),
                None => label.text.clone(),
            });
            let stream = if launch.beside { "second stream: " } else { "" };
            lines.push(format!("{indent}{stream}{}", calls.join(" + ")));
        }
    }
    lines.join("\n")
}

fn of_hardware(hardware: &Hardware) -> String {
    let Hardware {
        memory_gb_per_s,
        tflop_per_s,
        machine_gpus,
        link_gb_per_s,
        link_us,
        network_gb_per_s,
        network_us,
    } = hardware;
    format!(
        "The times are estimates. A launch takes {LAUNCH_MICROSECONDS} us, plus its bytes at \
         {memory_gb_per_s} GB/s or its matmuls\nat {tflop_per_s} TFLOP/s, whichever is longer. \
         The links are assumptions, not measurements: {link_us} us a hop and\n{link_gb_per_s} GB/s \
         within a machine of {machine_gpus} GPUs, {network_us} us and {network_gb_per_s} GB/s \
         between machines. --help lists their flags."
    )
}

/// Right-aligned columns under a header.
fn numbers(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_cell_alignment(CellAlignment::Right);
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
    }
    table.trim_fmt()
}

//! `--profile`: where the time of a job goes.

use std::num::NonZero;

use anyhow::{Context, Result, ensure};
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde::Serialize;
use shardwright::Options;
use shardwright_runtime::Ceilings;
use shardwright_runtime::plan::Timing;

/// After one that captures.
pub const RUNS: usize = 5;

#[derive(Args)]
#[command(next_help_heading = "Profile")]
pub struct Profile {
    /// Also list each kernel's time, bytes and share of its ceiling, against its .model line
    #[arg(long)]
    pub profile: bool,
    /// How fast the GPU reads its memory [default: as measured]
    #[arg(long, value_name = "N", requires = "profile")]
    memory_gb_per_s: Option<NonZero<u32>>,
    /// How fast the GPU multiplies [default: as measured]
    #[arg(long, value_name = "N", requires = "profile")]
    tflop_per_s: Option<NonZero<u32>>,
    #[arg(skip)]
    pub ceilings: Option<Ceilings>,
}

/// The launches of one run that do the same, with the figures of the mean one.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    mean: Timing,
    launches: usize,
    /// The least time that its bytes or its operations need, over its own.
    of_ceiling: f64,
}

impl Profile {
    /// Before the model takes the GPU's memory.
    pub fn measure_ceilings(&mut self, options: &Options) -> Result<()> {
        if !self.profile {
            return Ok(());
        }
        const NEEDS_GPU: &str = "--profile times kernels, so it needs a GPU";
        ensure!(options.device != Some(shardwright::Device::Cpu), NEEDS_GPU);
        let measured = Ceilings::measure(options).context(NEEDS_GPU)?;
        let or =
            |given: Option<NonZero<u32>>, measured| given.map_or(measured, |it| it.get().into());
        self.ceilings = Some(Ceilings {
            gb_per_s: or(self.memory_gb_per_s, measured.gb_per_s),
            tflop_per_s: or(self.tflop_per_s, measured.tflop_per_s),
        });
        Ok(())
    }

    /// In the order of their first launches.
    pub fn rows(&self, mut run: impl FnMut() -> Result<Vec<Timing>>) -> Result<Vec<Row>> {
        let Some(ceilings) = self.ceilings else {
            return Ok(Vec::new());
        };
        run()?;
        let timings: Vec<Timing> = (0..RUNS).map(|_| run()).flatten_ok().try_collect()?;
        let key = |it: &Timing| (it.rank, it.lines.clone(), it.kernel.clone(), it.beside);
        let alike = timings.iter().into_group_map_by(|it| key(it));
        let firsts = timings
            .iter()
            .unique_by(|it| key(it))
            .sorted_by_key(|it| it.rank);
        Ok(firsts
            .map(|first| Self::row(&alike[&key(first)], ceilings))
            .collect())
    }

    fn row(alike: &[&Timing], ceilings: Ceilings) -> Row {
        let mean = |of: fn(&Timing) -> f64| {
            alike.iter().copied().map(of).sum::<f64>() / alike.len() as f64
        };
        let mean = Timing {
            microseconds: mean(|it| it.microseconds),
            bytes: mean(|it| it.bytes),
            flops: mean(|it| it.flops),
            ..alike[0].clone()
        };
        let reading = mean.bytes / (1e3 * ceilings.gb_per_s);
        let multiplying = mean.flops / (1e6 * ceilings.tflop_per_s);
        Row {
            launches: alike.len().div_ceil(RUNS),
            of_ceiling: reading.max(multiplying) / mean.microseconds.max(1e-3),
            mean,
        }
    }
}

/// A table for each rank.
pub fn tables(rows: &[Row]) -> String {
    let ranks = Vec::from_iter(rows.chunk_by(|a, b| a.mean.rank == b.mean.rank));
    let titled = |rows: &&[Row]| match ranks.len() {
        1 => format!("\n{}\n", table(rows).trim_fmt()),
        _ => format!("\nRank {}\n{}\n", rows[0].mean.rank, table(rows).trim_fmt()),
    };
    ranks.iter().map(titled).collect()
}

fn table(rows: &[Row]) -> Table {
    let time = |row: &Row| row.launches as f64 * row.mean.microseconds;
    let total: f64 = rows.iter().map(time).sum();
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header([
        "Line",
        "Kernel",
        "Launches",
        "us",
        "Of the time",
        "MB",
        "GFLOP",
        "Of its ceiling",
    ]);
    for row in rows {
        let stream = if row.mean.beside {
            "second stream: "
        } else {
            ""
        };
        table.add_row([
            lines(&row.mean.lines),
            format!("{stream}{}", row.mean.kernel),
            row.launches.to_string(),
            format!("{:.1}", row.mean.microseconds),
            format!("{:.1}%", 100.0 * time(row) / total),
            format!("{:.1}", row.mean.bytes / 1e6),
            format!("{:.1}", row.mean.flops / 1e9),
            format!("{:.0}%", 100.0 * row.of_ceiling),
        ]);
    }
    for column in table.column_iter_mut().skip(2) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// `llama.model:38,24`
fn lines(lines: &[String]) -> String {
    let places = Vec::from_iter(lines.iter().filter_map(|line| line.rsplit_once(':')));
    let cite =
        |run: &[(&str, &str)]| format!("{}:{}", run[0].0, run.iter().map(|it| it.1).join(","));
    places.chunk_by(|a, b| a.0 == b.0).map(cite).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_that_do_the_same_share_a_row() {
        let profile = Profile {
            profile: true,
            memory_gb_per_s: None,
            tflop_per_s: None,
            ceilings: Some(Ceilings {
                gb_per_s: 1000.0,
                tflop_per_s: 100.0,
            }),
        };
        let timing = |kernel: &str, microseconds, flops| Timing {
            lines: vec!["a.model:7".into(), "a.model:3".into()],
            kernel: kernel.into(),
            microseconds,
            bytes: 2e6,
            flops,
            ..Timing::default()
        };
        let run = || {
            Ok(vec![
                timing("up", 3.0, 0.0),
                timing("down", 12.0, 9e8),
                timing("up", 5.0, 0.0),
            ])
        };
        let text = tables(&profile.rows(run).unwrap());
        let rows = text
            .lines()
            .skip(2)
            .map(|row| row.split_whitespace().join(" "));
        assert_eq!(
            Vec::from_iter(rows),
            [
                "a.model:7,3 up 2 4.0 40.0% 2.0 0.0 50%",
                "a.model:7,3 down 1 12.0 60.0% 2.0 0.9 75%"
            ]
        );
    }
}

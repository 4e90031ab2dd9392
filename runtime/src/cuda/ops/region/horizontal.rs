//! Horizontal fusion: small regions that do not depend on each other share a launch.

use super::{InputFrom, Operands, reads_from, region_lanes, threads_within_warp};
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, THREADS, TuningCandidate, fused,
};
use crate::graph::ops::{Op, Region};

const MOST_REGIONS: usize = 4;
/// A larger region takes much longer than its launch.
const MOST_ELEMENTS: usize = 1 << 20;

params! {
    struct RegionsParams {
        first: Operands<Region0>,
        second: Operands<Region1>,
        third: Operands<Region2>,
        fourth: Operands<Region3>,
        first_rows: i32,
        second_rows: i32,
        third_rows: i32,
        fourth_rows: i32,
    }
}

struct Regions<'a>(Vec<&'a Region>);

pub(crate) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let mut regions: Vec<&Region> = Vec::new();
    for (at, op) in cx.ops.iter().enumerate().take(MOST_REGIONS) {
        let Op::Fused(region) = op else { break };
        let is_small =
            row_threads(region).is_some() && region.rows() * region.width() <= MOST_ELEMENTS;
        let is_independent =
            region.combine.is_none() && !regions.iter().any(|earlier| reads_from(region, earlier));
        // These have a better use for the region before them.
        let is_wanted = matches!(
            cx.ops.get(at + 1),
            Some(
                Op::Matmul(_) | Op::Quantize(_) | Op::Dispatch(_) | Op::Rotary(_) | Op::Exchange(_)
            )
        );
        if !is_small || !is_independent || is_wanted || region.stays_apart() {
            break;
        }
        regions.push(region);
    }
    let count = regions.len();
    fused(Regions(regions), count).filter(|_| count > 1)
}

fn row_threads(region: &Region) -> Option<usize> {
    let vectors = region.width() / region_lanes(region);
    if region.reduces {
        threads_within_warp(vectors)
    } else {
        Some(vectors)
    }
}

impl Lower for Regions<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let regions: [_; MOST_REGIONS] = std::array::from_fn(|at| self.0.get(at).copied());
        let (mut source, mut blocks) = (Source::new("regions", files!["horizontal.cu"]), 0);
        for (at, region) in regions.into_iter().enumerate() {
            let (lanes, threads) = (
                region.map_or(1, region_lanes),
                region.and_then(row_threads).unwrap_or(1),
            );
            source = cx
                .with_region(
                    source,
                    &format!("Region{at}"),
                    region,
                    lanes,
                    InputFrom::Memory,
                )
                .int(&format!("ROW_THREADS_{at}"), threads);
            blocks += (region.map_or(0, Region::rows) * threads).div_ceil(THREADS);
        }
        let [first, second, third, fourth] = regions.map(|region| cx.operands(region));
        let [first_rows, second_rows, third_rows, fourth_rows] =
            regions.map(|it| it.map_or(0, Region::rows) as i32);
        let params = RegionsParams {
            first,
            second,
            third,
            fourth,
            first_rows,
            second_rows,
            third_rows,
            fourth_rows,
        };
        Ok(vec![Launch::Kernel(KernelLaunch::new(
            source, blocks, THREADS, params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

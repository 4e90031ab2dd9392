//! Each kernel against its definition, at sizes that leave a remainder everywhere.

use super::buffers::Rows;
use super::gemm::matmul;
use super::weights::Weights;
use super::*;
use crate::checkpoint::Checkpoint;
use crate::core::mapping::Mapping;
use crate::core::{Dtype, uniform};
use crate::cpu::ops::attention::attend_paged;
use crate::cpu::ops::kv_cache::Cache;
use crate::cpu::ops::region::run_region;
use crate::cpu::ops::rotary::{RopeCache, rotate};
use crate::exec::weights::WeightSource;
use crate::exec::{BlockTable, CacheCosts, CacheGroup, CacheGroups, CapacityBounds};
use crate::graph::model::{Axis, Linear, Loader};
use crate::graph::ops::{
    Angles, Attend, CacheShape, Frequencies, FusedStage, Keys, Mask, Operand, Region, Rotary,
    Softmax, Storage,
};
use crate::graph::{Kernel, Matrix, Output, WeightBuffer};

const UNUSED: Matrix = Matrix {
    buffer: 0,
    offset: 0,
    rows: 0,
    width: 0,
    pitch: 0,
};

fn random(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64)
        .map(|index| 2.0 * uniform(seed, index) - 1.0)
        .collect()
}

fn dense(values: &[f32], width: usize) -> Rows<'_> {
    Rows {
        values,
        rows: values.len() / width,
        width,
        pitch: width,
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (a, b)) in actual.iter().zip(expected).enumerate() {
        assert!((a - b).abs() < 2e-5, "element {index} is {a}, expected {b}");
    }
}

fn matrix(from: i64, to: i64, dtype: Dtype) -> WeightBuffer {
    let loader = Loader::new(Mapping::default().ranks().unwrap().remove(0));
    let [from, to] = [from, to].map(|size| [Axis::new("axis", size).unwrap()]);
    WeightBuffer::matrix(
        [&Linear::load(&loader, &from, &to, false).unwrap().weight],
        dtype,
    )
}

fn random_weights(weight_buffer: &WeightBuffer) -> Weights {
    let config = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    std::fs::write(&config, "{}").unwrap();
    let checkpoint = Checkpoint::open(config.path().to_str().unwrap()).unwrap();
    Weights::load(
        weight_buffer,
        &WeightSource::new(&checkpoint, &[weight_buffer], false).unwrap(),
    )
    .unwrap()
}

#[test]
fn matmuls_match_for_any_number_of_rows() {
    for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
        for (from, to) in [(173, 201), (3, 1), (40_000, 2)] {
            let weights = random_weights(&matrix(from as i64, to as i64, dtype));
            let bias = random(1, to);
            for rows in [1, 2, 7, 53] {
                let values = random(2, rows * (from + 5));
                let x = Rows {
                    values: &values[5..],
                    rows,
                    width: from,
                    pitch: from + 5,
                };
                let mut out = vec![f32::NAN; rows * to];
                matmul(
                    (x, &[]),
                    (&weights, 0..weights.rows()),
                    Some(&bias),
                    1,
                    Dtype::F32,
                    &mut out,
                );

                let columns = weights.as_f32().chunks(weights.pitch).zip(&bias);
                let row = |row| {
                    columns
                        .clone()
                        .map(move |(w, bias)| dot(x.row(row), w) + bias)
                };
                assert_close(&out, &Vec::from_iter((0..rows).flat_map(row)));
            }
        }
    }
}

#[test]
fn attention_matches_across_chunks_pages_and_windows() {
    let (tokens, heads, group, width) = (150, 2, 3, 10);
    let (q_width, kv_width) = (heads * group * width, heads * width);
    let q = random(1, tokens * q_width);
    let [k, v] = [2, 3].map(|seed| random(seed, tokens * kv_width));
    let ids = vec![0; tokens];
    for (window, soft_cap) in [(None, None), (Some(1), None), (Some(70), Some(1.5))] {
        let op = Attend {
            shaping: Default::default(),
            q: UNUSED,
            keys: Keys::Paged(0),
            mask: window.map_or(Mask::Causal, Mask::SlidingWindow),
            softmax: Softmax {
                scale: 0.9,
                soft_cap,
            },
            out: UNUSED,
        };
        let mut cache = Cache::new(
            CacheShape {
                window: usize::MAX,
                exponents: None,
                heads,
                head_width: width,
                value_width: width,
            },
            0,
        );
        let mut out = vec![f32::NAN; q.len()];
        for step in [&[0, 1][..], &[1, 100, 149], &[149, 150]] {
            let chunks = Vec::from_iter(step.windows(2).map(|ends| SequenceChunk {
                tokens: ids[ends[0]..ends[1]].to_vec(),
                start: ends[0],
                block_tables: vec![BlockTable {
                    first: 0,
                    pages: vec![4, 0, 2],
                }],
                ..SequenceChunk::default()
            }));
            let (start, end) = (step[0], step[step.len() - 1]);
            let [k, v] =
                [&k, &v].map(|all| dense(&all[start * kv_width..end * kv_width], kv_width));
            cache.store(&chunks, k, v, None, Dtype::F32).unwrap();
            let range = start * q_width..end * q_width;
            attend_paged(
                (&op, &Default::default()),
                &cache,
                &chunks,
                (dense(&q[range.clone()], q_width), None),
                Dtype::F32,
                &mut out[range],
            );
        }

        for (query, (q, out)) in q.chunks(width).zip(out.chunks(width)).enumerate() {
            let (token, head) = (query / (heads * group), query / group % heads);
            let (mut mixed, mut total) = (vec![0.0; width], 0.0);
            for at in (0..=token).rev().take(window.unwrap_or(tokens)) {
                let [k, v] = [&k, &v].map(|all| &all[at * kv_width + head * width..][..width]);
                let score = op.softmax.scale * dot(q, k);
                let share = soft_cap
                    .map_or(score, |cap| cap * (score / cap).tanh())
                    .exp();
                mixed
                    .iter_mut()
                    .zip(v)
                    .for_each(|(sum, v)| *sum += share * v);
                total += share;
            }
            assert_close(out, &Vec::from_iter(mixed.iter().map(|sum| sum / total)));
        }
    }
}

#[test]
fn rotary_pairs_are_halves_or_neighbours() {
    let frequencies = vec![std::f32::consts::FRAC_PI_4, 0.0];
    for (interleaved, expected) in [
        (false, [-6.0, 4.0, 2.0, 8.0, 5.0]),
        (true, [-4.0, 2.0, 6.0, 8.0, 5.0]),
    ] {
        let frequencies = Frequencies {
            of_pair: frequencies.clone(),
            magnitude: 2.0,
        };
        let cache = RopeCache::new(&frequencies, [0, 2].into_iter());
        let op = Rotary {
            x: UNUSED,
            head_width: 5,
            interleaved,
            angles: Angles::Positions(frequencies),
            out: UNUSED,
        };
        let mut out = [0.0; 5];
        let tables = cache.tables().map(|table| table.row(1));
        rotate(
            &op,
            &[1.0, 2.0, 3.0, 4.0, 5.0],
            tables,
            Dtype::F32,
            &mut out,
        );
        assert_close(&out, &expected);
    }
}

#[test]
fn a_region_broadcasts_and_reduces_over_a_leading_axis() {
    static SCALE_AND_SUM: Kernel = Kernel {
        is_gelu: false,
        stays_apart: false,
        name: "scale_and_sum",
        origin: "test",
        outputs: &[Output::Element, Output::PerRow],
        cuda: "",
        cpu: |row| {
            let ([x, scale], [shift], [scaled, sum]) = row.unpack();
            for (index, scaled) in scaled.iter_mut().enumerate() {
                *scaled = x[index] * scale[index] + shift;
            }
            sum[0] = scaled.iter().sum();
        },
    };
    let operand = |offset, outer, inner| Operand {
        storage: Storage::Buffer(0),
        offset,
        outer_strides: vec![outer],
        inner_strides: vec![inner],
    };
    // The region's rows are the columns of a 2 by 3 matrix.
    let region = Region {
        stages: FusedStage::whole(&SCALE_AND_SUM, 2),
        outer: vec![3],
        inner: vec![2],
        reduces: true,
        inputs: vec![operand(0, 1, 3), operand(1, 1, 0)],
        combine: None,
        scalars: vec![1.0 / 4096.0],
        outputs: vec![operand(0, 1, 3), operand(0, 1, 0)],
    };
    let inputs: [&[f32]; 2] = [&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[0.0, 1.0, 2.0, 3.0]];
    let mut outputs = [vec![0.0; 6], vec![0.0; 3]];
    run_region(&region, &inputs, Dtype::Bf16, &mut outputs);
    assert_eq!(outputs[0], [1.0, 4.0, 9.0, 4.0, 10.0, 18.0]);
    assert_eq!(outputs[1], [5.0, 14.0, 27.0].map(|sum| sum + 1.0 / 2048.0));
}

#[test]
fn a_model_that_does_not_fit_is_an_error() {
    let outlines = [Record {
        weight_buffers: vec![matrix(1024, 1024, Dtype::Bf16)],
        caches: vec![CacheShape {
            window: usize::MAX,
            exponents: None,
            heads: 2,
            head_width: 1024,
            value_width: 1024,
        }],
        ..Record::default()
    }];
    let pages = |least, most| {
        let [least, most] = [least, most].map(|pages| CacheCapacity { pages, slots: 1 });
        memory::capacity_within(
            &outlines,
            &CacheGroups(vec![CacheGroup::FULL]),
            CapacityBounds { least, most },
            13 << 20,
        )
        .map(|fit| fit.pages)
    };
    assert_eq!((pages(1, 99).unwrap(), pages(1, 5).unwrap()), (8, 5));
    let error = pages(9, 99).unwrap_err().to_string();
    assert!(
        error.contains("does not fit in memory: its weights take 2.00 MiB"),
        "{error}"
    );
}

#[test]
fn states_leave_half_of_the_memory_to_a_cache_that_can_use_it() {
    let capacity = |pages, slots| CacheCapacity { pages, slots };
    let fit = |most_pages, each: CacheCapacity| {
        let (least, most) = (capacity(1, 1), capacity(most_pages, 64));
        CapacityBounds { least, most }.within(
            1011,
            &CacheCosts {
                pages: vec![(each.pages, usize::MAX)],
                slot: each.slots,
            },
        )
    };
    assert_eq!(fit(9999, capacity(1, 10)), Some(capacity(501, 51)));
    assert_eq!(fit(101, capacity(1, 20)), Some(capacity(101, 45)));
    assert_eq!(fit(9999, capacity(1, 0)), Some(capacity(1011, 64)));
    assert_eq!(fit(9999, capacity(12, 1000)), None);
}

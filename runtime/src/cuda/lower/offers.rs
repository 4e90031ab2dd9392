//! Finds the places in a step that have tactics, and gives each the key that it is cached under.

use xxhash_rust::xxh3::xxh3_64;

use super::Lowering;
use super::experts::{FEW_ROWS, MANY_ROWS, has_few_rows, streams_picks};
use super::hopper_flash::PAGED_KEYS;
use super::product::Staging;
use super::tactics::{Kind, Offer, Tactic};
use super::tiled::TEAM_ROWS;
use crate::cuda::blas::MOST_ALGORITHMS;
use crate::cuda::placement::{Form, Group, PROLOGUE_TOKENS, PeerTurn};
use crate::cuda::schedule::{Fork, is_asked};
use crate::graph::ops::{Attend, Custom, Exchange, Op, Product, Routing, Storage};
use crate::graph::{Matrix, Record};

/// Where our own kernel is the default, the library's first suggestions are enough to challenge it.
const CHALLENGERS: usize = 3;
/// Of `grouped.cu`, where the default is 4.
const FEWER_STAGES: Tactic = Tactic::Stages(3);

impl Lowering<'_> {
    pub fn offers(&self) -> Vec<Offer> {
        let groups = 0..self.schedule.groups.len();
        let offers = groups.filter_map(|at| {
            let mut offer = self.offer(at).filter(|offer| offer.tactics.len() > 1)?;
            offer.groups.insert(0, at);
            Some(offer)
        });
        let forks = self.schedule.forks.iter();
        let forks = forks.filter_map(|fork| self.offer_of_fork(fork));
        offers.chain(forks).collect()
    }

    fn offer(&self, at: usize) -> Option<Offer> {
        let algorithms = (1..MOST_ALGORITHMS).map(Tactic::Library);
        let challengers = (0..CHALLENGERS).map(Tactic::Library);
        let of_product = |product, fused: &[(bool, &str)], others: Vec<Tactic>| {
            let fused = fused.iter().filter(|part| part.0).map(|part| part.1);
            let shape = fused.fold(self.product_shape(product), |all, part| all + ", " + part);
            Offer::new("product", shape, others)
        };
        Some(match self.schedule.groups[at].form {
            Form::Stream {
                prologue,
                product,
                epilogue,
            } => {
                let slab = &self.record.slabs[product.weight];
                let fewer = Staging::of(product, slab, self.target)?.fewer_stages();
                let is_open = product.x.rows > PROLOGUE_TOKENS && slab.packed().is_none();
                let others = fewer.map(Tactic::Stages).into_iter();
                let fused = [
                    (prologue.is_some(), "prologue"),
                    (epilogue.is_some(), "epilogue"),
                ];
                let others = others.chain(challengers.filter(|_| is_open));
                of_product(product, &fused, others.collect())
            }
            Form::Alone(Op::Product(product)) => {
                let is_few = has_few_rows(product) && product.coded.is_none();
                let own = is_few.then_some(Tactic::Tiles(FEW_ROWS));
                of_product(product, &[], algorithms.chain(own).collect())
            }
            Form::Tiled(product, epilogue) => {
                let usual = self.usual_tiling(product, epilogue);
                let tilings = self.tilings(product, epilogue).into_iter();
                let own = tilings.filter(|&it| Some(it) != usual).map(Tactic::Tiled);
                let library = if usual.is_some() {
                    challengers
                } else {
                    algorithms
                };
                let fused = [(epilogue.is_some(), "epilogue")];
                of_product(product, &fused, own.chain(library).collect())
            }
            Form::Gelu(product, _) => of_product(product, &[(true, "gelu")], algorithms.collect()),
            Form::Batches(product) => of_product(product, &[], challengers.collect()),
            Form::Packed(product, epilogue) => {
                let may_be_few = product.x.rows <= MANY_ROWS && product.x.is_aligned();
                let others = self.other_tiles(product, has_few_rows(product), may_be_few);
                of_product(product, &[(epilogue.is_some(), "epilogue")], others)
            }
            Form::Alone(&Op::Dispatch { routing, .. }) => self.offer_of_experts(at, routing)?,
            Form::Decode(_, attend) => {
                let splits = self.shape.tiles * self.record.caches[attend.cache].heads * 2
                    <= self.target.multiprocessors;
                let others = [128, 64].map(Tactic::Split).into_iter().filter(|_| splits);
                Offer::new("decoding attention", self.attention_shape(attend), others)
            }
            Form::Alone(Op::Attend(attend)) if attend.absorbed.is_some() => {
                let shape = self.attention_shape(attend);
                Offer::new("latent attention", shape, [Tactic::Keys(16)])
            }
            Form::Alone(Op::Attend(attend)) => {
                let width = self.record.caches[attend.cache].head_width;
                let others = match self.suits_hopper_causal(attend) {
                    // Between products that stream, what counts is the room that it leaves them,
                    // which timing it by itself cannot show.
                    true if attend.q.rows <= TEAM_ROWS => Vec::new(),
                    true => vec![Tactic::WithoutCopyEngine],
                    false => self.other_tilings(attend.q, width),
                };
                Offer::new("causal attention", self.attention_shape(attend), others)
            }
            Form::Alone(Op::AttendRecalled(attend)) => {
                let (q, k) = (attend.q[0], attend.k[0]);
                let width = k.width / attend.heads + attend.k[1].width;
                let shape = format!("{} over {}, heads of {width}", self.sized(q), self.sized(k));
                Offer::new("expanded attention", shape, self.other_tilings(q, width))
            }
            Form::Alone(Op::AttendAll(attend)) => {
                let (q, k, width) = (attend.q, attend.k, attend.head_width);
                let shape = format!("{} over {}, heads of {width}", self.sized(q), self.sized(k));
                let others = match (self.suits_hopper_unmasked(attend), self.suits_cudnn(attend)) {
                    (true, true) => vec![Tactic::Keys(PAGED_KEYS), Tactic::Cudnn],
                    (true, false) => vec![Tactic::Keys(PAGED_KEYS)],
                    (false, true) => vec![Tactic::WithoutCudnn],
                    (false, false) => self.other_tilings(q, width),
                };
                Offer::new("unmasked attention", shape, others)
            }
            Form::BetweenPeers(ref turn) if self.target.has_nccl => self.offer_of_turn(turn),
            Form::Alone(Op::Custom(custom)) => offer_of_custom(self.record, custom),
            _ => return None,
        })
    }

    /// The tiles are cut once, for all the products with one routing.
    fn offer_of_experts(&self, dispatch: usize, routing: Routing) -> Option<Offer> {
        let later = self.schedule.groups.iter().enumerate().skip(dispatch);
        let routed = later.filter_map(|(at, group)| match group.form {
            Form::Experts { product, .. } if product.routing == routing => Some((at, product)),
            _ => None,
        });
        let (groups, products): (Vec<_>, Vec<_>) = routed.unzip();
        let shapes = Vec::from_iter(products.iter().map(|it| self.product_shape(&it.product)));
        let (picks, held, experts) = (routing.weights.width, routing.held, routing.experts);
        let shape = format!("{picks} of {experts}, {held} held: {}", shapes.join("; "));
        let is_near_either = (2..=MANY_ROWS / 2).contains(&(routing.slots() / experts));
        let first = products.first()?;
        let others = match streams_picks(self.record, first, self.target) {
            true => vec![Tactic::Tiles(FEW_ROWS)],
            false => self.other_tiles(&first.product, !routing.is_crowded(), is_near_either),
        };
        Some(Offer {
            groups,
            ..Offer::new("experts", shape, others)
        })
    }

    /// Nothing here depends on the rank's slices, since all the group's ranks must find one key.
    fn offer_of_turn(&self, turn: &PeerTurn) -> Offer {
        let operation = match turn.exchange {
            Exchange::AllGather { .. } => "all-gather",
            Exchange::ReduceScatter { .. } => "reduce-scatter",
            _ => "all-reduce",
        };
        let (dtype, ranks) = (
            self.record.dtype(turn.x),
            self.addresses.peers.of_rank.len(),
        );
        let shape = format!("{} {dtype} among {ranks}", turn.x.elements());
        Offer {
            kind: Kind::Collective,
            ..Offer::new(operation, shape, [Tactic::Nccl])
        }
    }

    /// A branch that talks to other ranks, or that advances a state, cannot be run again by itself.
    fn offer_of_fork(&self, Fork { main, side }: &Fork) -> Option<Offer> {
        let branches = [main, side].map(|branch| &self.schedule.groups[branch.clone()]);
        let mut ops = branches.into_iter().flatten().flat_map(|group| group.ops);
        let is_unrepeatable = ops.any(|op| {
            matches!(
                op,
                Op::Exchange(_)
                    | Op::AllToAll(_)
                    | Op::Scan(_)
                    | Op::Convolve(_)
                    | Op::Keep(_)
                    | Op::Resume(_)
            )
        });
        if is_unrepeatable || branches.iter().all(|branch| is_asked(self.record, branch)) {
            return None;
        }
        let sizes = branches.map(|branch: &[Group]| {
            let ops = || branch.iter().flat_map(|group| group.ops);
            let flops = ops().fold(0.0, |sum, op| sum + self.record.flops(op));
            let products = ops().filter_map(|op| self.record.product_work(op));
            let bytes: f64 = products.fold(0.0, |sum, (bytes, _)| sum + bytes);
            format!(
                "{} launches of {flops:.2e} FLOP and {bytes:.2e} B",
                branch.len()
            )
        });
        Some(Offer {
            groups: (main.start..side.end).collect(),
            kind: Kind::Fork,
            ..Offer::new("two streams", sizes.join(" beside "), [Tactic::OneStream])
        })
    }

    fn other_tiles(&self, product: &Product, is_few: bool, may_change: bool) -> Vec<Tactic> {
        let is_coded = product.coded.is_some();
        let rows = if is_few { MANY_ROWS } else { FEW_ROWS };
        let tiles = (may_change && !is_coded).then_some(Tactic::Tiles(rows));
        let stages = ((is_coded || !is_few) && self.target.sm == 90).then_some(FEWER_STAGES);
        tiles.into_iter().chain(stages).collect()
    }

    fn other_tilings(&self, q: Matrix, head_width: usize) -> Vec<Tactic> {
        let size = self.record.dtype(q).size();
        let first = match self.target.has_wgmma_for(self.record.dtype(q)) {
            true => Tactic::WithoutWgmma,
            false => Tactic::Keys(32),
        };
        let single = (head_width * size <= 128).then_some(Tactic::Single);
        [first].into_iter().chain(single).collect()
    }

    fn product_shape(&self, product: &Product) -> String {
        let mut shape = format!("{} to {}", self.sized(product.x), product.out.width);
        let out = self.record.dtype(product.out);
        let packed = self.record.slabs[product.weight].packed();
        let traits = [
            (out != self.record.dtype(product.x)).then(|| format!("{out} result")),
            (product.batches > 1).then(|| format!("{} batches", product.batches)),
            packed.map(|packed| format!("{} weights", packed.format)),
            product.coded.map(|_| "quantised input".into()),
            product.bias.map(|_| "bias".into()),
        ];
        shape.extend(traits.into_iter().flatten().map(|it| format!(", {it}")));
        shape
    }

    fn attention_shape(&self, attend: &Attend) -> String {
        let cache = self.record.caches[attend.cache];
        let (heads, keys, values) = (cache.heads, cache.head_width, cache.value_width);
        let mut shape = format!(
            "{} over {heads} x ({keys} + {values})",
            self.sized(attend.q)
        );
        shape.extend(cache.exponents.map(|_| " fp8"));
        shape.extend(attend.window.map(|window| format!(", window {window}")));
        shape
    }

    fn sized(&self, rows: Matrix) -> String {
        format!("{} x {} {}", rows.rows, rows.width, self.record.dtype(rows))
    }
}

fn offer_of_custom(record: &Record, custom: &Custom) -> Offer {
    let stored = custom.inputs.iter().filter_map(Storage::buffer);
    let buffers = stored.chain(custom.outputs.iter().map(|out| out.buffer));
    let lengths = Vec::from_iter(buffers.map(|buffer| record.buffers[buffer].len));
    let shape = format!(
        "{lengths:?} {}, sizes {:?}, {} x {}, source {:016x}",
        record.dtype(custom.outputs[0]),
        custom.sizes,
        custom.default.blocks,
        custom.default.threads,
        xxh3_64(custom.kernel.cuda.as_bytes())
    );
    let others = custom.tactics.iter().copied().map(Tactic::Custom);
    Offer::new(custom.kernel.name, shape, others)
}

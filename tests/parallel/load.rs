//! The engine under load. Memory is counted by the allocator, so each test has a process.

use std::collections::BTreeMap;

use fastrand::Rng;
use peak_alloc::PeakAlloc;
use serde_json::json;
use shardwright::{AllReduce, Checkpoint, Device, Engine, Finish, Options, Request, models};
use support::remaining_tokens;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const SEQUENCES: usize = 2000;
const QUEUED: usize = 40;
const VOCABULARY: u32 = 61;

/// Each thread's first GEMM allocates a buffer of megabytes, which would look like growth.
fn use_one_thread() {
    rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build_global()
        .unwrap();
}

/// Every other layer has a sliding window.
fn engine(layers: usize, options: &Options) -> Engine {
    let kinds = ["full_attention", "sliding_attention"].into_iter().cycle();
    let config = json!({
        "model_type": "qwen2", "vocab_size": VOCABULARY, "hidden_size": 16, "head_dim": 8,
        "intermediate_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1,
        "num_hidden_layers": layers, "use_sliding_window": true, "sliding_window": 40,
        "layer_types": Vec::from_iter(kinds.take(layers)),
    });
    let checkpoint = Checkpoint::random(&config.to_string()).unwrap();
    Engine::load(&checkpoint, models::ALL, options).unwrap()
}

/// The cache has 12 pages, and a full batch wants up to 48.
fn options(device: Device, (tp, pp): (usize, usize)) -> Options {
    let mut options = Options::default();
    (options.device, options.mapping.tp, options.mapping.pp) = (Some(device), tp, pp);
    (options.max_batch, options.cache_tokens) = (16, Some(12 * 64));
    if device == Device::Cuda {
        (options.graph_tokens, options.token_budget) = (vec![16, 128, 256], Some(256));
        if tp > 1 {
            options.all_reduce = AllReduce::Streams;
        }
    }
    options
}

/// Many start alike. Many grow into another page, and so have to take one from another.
fn request(rng: &mut Rng) -> Request {
    let mut shared = Rng::with_seed(rng.u64(..3));
    let prefix = (0..[0, 0, 64, 128][rng.usize(..4)]).map(|_| shared.u32(..VOCABULARY));
    let length = [rng.usize(1..20), rng.usize(58..70)][usize::from(rng.u8(..4) == 0)];
    let prompt = prefix
        .chain((0..length).map(|_| rng.u32(..VOCABULARY)))
        .collect();
    let mut request = Request::new(prompt, rng.usize(1..8));
    (request.sampling.temperature, request.sampling.seed) = (rng.u8(..2).into(), rng.u64(..));
    request.processors.get_or_insert_default().frequency_penalty = (rng.u8(..8) == 0).into();
    request
}

fn alone(engine: &mut Engine, request: &Request) -> Vec<u32> {
    engine.add(request.clone()).unwrap();
    remaining_tokens(engine)
}

fn check(device: Device, mappings: &[(usize, usize)]) {
    use_one_thread();
    let rng = &mut Rng::with_seed(0);
    let requests = Vec::from_iter((0..SEQUENCES).map(|_| request(rng)));
    let mut plain = options(device, (1, 1));
    plain.prefix_caching = false;
    let mut quiet = engine(2, &plain);
    let expected = Vec::from_iter(requests.iter().map(|request| alone(&mut quiet, request)));
    for &degrees in mappings {
        let mut engine = engine(2, &options(device, degrees));
        let mut waiting = requests.iter().zip(&expected);
        // The length of each prompt, the tokens that it should give, and how many it has given.
        let mut running = BTreeMap::new();
        let (mut finished, mut cancelled, mut rolled_back, mut reused, mut peaks) =
            (0, 0, 0, 0, [0; 2]);
        while finished + cancelled < SEQUENCES {
            for (request, tokens) in waiting.by_ref().take(QUEUED - running.len()) {
                running.insert(
                    engine.add(request.clone()).unwrap(),
                    (request.prompt.len(), tokens, 0),
                );
            }
            let events = engine.step().unwrap();
            assert!(!events.is_empty(), "{} sequences are lost", running.len());
            for event in events {
                let (_, tokens, given) = running.get_mut(&event.sequence).unwrap();
                assert!(event.token.is_none_or(|token| token == tokens[*given]));
                *given += event.token.iter().count();
                if let Some(finish) = event.finish {
                    assert_eq!((finish, *given), (Finish::MaxTokens, tokens.len()));
                    running.remove(&event.sequence);
                    finished += 1;
                    reused += usize::from(event.cached_tokens > 0);
                }
            }
            if let Some((&id, (prompt, _, given))) = running.iter_mut().nth(rng.usize(..QUEUED)) {
                rolled_back += usize::from(*given > 0);
                *given = rng.usize(..=*given / 2);
                engine.roll_back(id, *prompt + *given).unwrap();
            }
            if let Some(&id) = running.keys().nth(rng.usize(..4 * QUEUED)) {
                engine.cancel(id).unwrap();
                running.remove(&id);
                cancelled += 1;
            }
            let peak = &mut peaks[usize::from(finished > SEQUENCES / 2)];
            *peak = HEAP.current_usage().max(*peak);
        }
        println!(
            "{degrees:?}: {cancelled} cancelled, {rolled_back} rolled back, {reused} on a cached prefix; the halves held {peaks:?} bytes"
        );
        assert!(engine.is_idle() && cancelled.min(rolled_back).min(reused) > SEQUENCES / 50);
        assert!(peaks[1] < peaks[0] + (512 << 10));
    }
}

#[test]
fn a_crowd_gives_what_each_gives_alone_in_flat_memory() {
    support::in_own_process(|| {
        check(Device::Cpu, &[(1, 1), (3, 2)]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    support::in_own_process(|| {
        check(Device::Cuda, &[(1, 1), (3, 1)]);
    });
}

#[test]
fn memory_grows_no_faster_than_the_job() {
    support::in_own_process(|| {
        use_one_thread();
        let peak = |layers, tokens| {
            let before = HEAP.current_usage();
            HEAP.reset_peak_usage();
            let mut options = options(Device::Cpu, (1, 1));
            options.cache_tokens = Some(tokens + 64);
            alone(
                &mut engine(layers, &options),
                &Request::new(vec![1; tokens], 2),
            );
            HEAP.peak_usage() - before
        };
        let [fixed, usual, deep, long] =
            [(1, 9), (8, 400), (80, 400), (8, 4000)].map(|(layers, tokens)| peak(layers, tokens));
        println!("{usual} bytes; {deep} at ten times the layers; {long} at ten times the prompt");
        assert!(deep.max(long) - fixed < 12 * (usual - fixed));
    });
}

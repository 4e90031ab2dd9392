//! An OpenAI-compatible server for shardwright's engine.

mod api;
mod choice;
mod driver;
mod error;
mod generation;
mod grammar;
mod http;
mod metrics;
mod model;
mod parsers;
mod served;
mod service;
mod worker;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::available_parallelism;
use std::time::Duration;

use shardwright_runtime::{Embedder, Engine, Error, Pipeline, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use self::api::{Embeddings, Images};
use self::driver::Driver;
pub use self::http::Access;
use self::http::Shared;
use self::metrics::Metrics;
use self::model::unix_time;
pub use self::model::{Model, ModelSettings};
#[doc(hidden)]
pub use self::parsers::check_parsers;
use self::served::{Queue, Served, Task};
use self::service::Service;
use self::worker::{Job, Worker, work};

/// llguidance recurses as deep as a schema is long. This holds the longest, and only what is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// After a failure, how long clients have to read their errors.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// How much a server takes on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The tokens of a prompt and its answer. By default, as many as the model and the cache hold.
    pub max_length: Option<usize>,
    /// Sequences that run or wait. A request for more gets a 429.
    pub max_sequences: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_length: None,
            max_sequences: 4096,
        }
    }
}

/// Listens from the start, and answers 503 until it has a model.
pub struct Server {
    runtime: Runtime,
    shared: Arc<Shared>,
    connections: JoinHandle<()>,
    address: SocketAddr,
}

impl Server {
    pub fn bind(access: &Access) -> Result<Self> {
        let cannot_listen = |cause| {
            Error::Request(format!(
                "cannot listen on {}, port {}: {cause}",
                access.host, access.port
            ))
        };
        let (address, guard) = access.resolve().map_err(cannot_listen)?;
        // The engine and its grammars need cores too. The blocking threads tokenize and compile.
        let cores = available_parallelism().map_or(1, usize::from);
        let runtime = Builder::new_multi_thread()
            .worker_threads((cores / 4).clamp(2, 8))
            .max_blocking_threads((cores / 2).clamp(4, 16))
            .thread_name("http")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()
            .map_err(cannot_listen)?;
        let listener = runtime
            .block_on(async { http::listen(address) })
            .map_err(cannot_listen)?;
        let (address, shared) = (
            listener.local_addr().map_err(cannot_listen)?,
            Arc::new(Shared::new(guard)),
        );
        let connections = runtime.spawn(http::serve(listener, shared.clone()));
        Ok(Self {
            runtime,
            shared,
            connections,
            address,
        })
    }

    /// With the port that was chosen, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What this returns makes the server take no more requests, and finish those that it has.
    pub fn stopper(&self) -> impl Fn() + Send + 'static {
        let stop = self.shared.stop.clone();
        move || stop.cancel()
    }

    /// Steps the engine on this thread, until the server has been stopped or the engine fails.
    pub fn run(
        self,
        model: Model,
        engine: &mut Engine,
        limits: &Limits,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let (sender, commands) = mpsc::channel();
        let service = Arc::new(Service::new(
            model,
            engine.summary().clone(),
            limits,
            sender,
        )?);
        let served = Served {
            names: service.model.settings.names.clone(),
            created: unix_time(),
            max_length: Some(service.max_length),
            metrics: service.metrics.clone(),
            queue: service.queue.clone(),
            task: Task::Text(service),
        };
        self.serve(served, on_ready, |metrics, is_over| {
            Driver::new(engine).run(commands, metrics, is_over)
        })
    }

    /// As [`Self::run`], for `/v1/embeddings`. Requests may call the model by any of these `names`.
    pub fn run_embedder(
        self,
        names: Vec<String>,
        embedder: &mut Embedder,
        limits: &Limits,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let (config, summary, dimensions) = (
            embedder.config().clone(),
            embedder.summary().clone(),
            embedder.dimensions(),
        );
        let max_length = summary
            .max_length
            .min(config.max_tokens())
            .min(limits.max_length.unwrap_or(usize::MAX));
        let tokenizing = rayon::ThreadPoolBuilder::new()
            .build()
            .map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        let task = |jobs| {
            Task::Embeddings(Embeddings {
                tokenizing,
                config,
                summary,
                dimensions,
                jobs,
            })
        };
        self.run_worker(names, embedder, (Some(max_length), limits), task, on_ready)
    }

    /// The same for `/v1/images/generations`.
    pub fn run_pipeline(
        self,
        names: Vec<String>,
        pipeline: &mut Pipeline,
        limits: &Limits,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let config = pipeline.config().clone();
        self.run_worker(
            names,
            pipeline,
            (None, limits),
            |jobs| Task::Images(Images { config, jobs }),
            on_ready,
        )
    }

    fn run_worker<W: Worker>(
        self,
        names: Vec<String>,
        worker: &mut W,
        (max_length, limits): (Option<usize>, &Limits),
        task: impl FnOnce(mpsc::Sender<Job<W>>) -> Task,
        on_ready: impl FnOnce(),
    ) -> Result<()> {
        let (sender, jobs) = mpsc::channel();
        let served = Served {
            metrics: Metrics::new(
                names.first().map_or("", String::as_str),
                max_length.unwrap_or(1),
            )
            .into(),
            names,
            created: unix_time(),
            max_length,
            queue: Queue::new(limits.max_sequences),
            task: task(sender),
        };
        self.serve(served, on_ready, |metrics, is_over| {
            work(worker, jobs, metrics, is_over)
        })
    }

    fn serve(
        self,
        served: Served,
        on_ready: impl FnOnce(),
        drive: impl FnOnce(&Metrics, &dyn Fn() -> bool) -> Result<()>,
    ) -> Result<()> {
        let served = self.shared.served.get_or_init(|| served.into());
        on_ready();
        let outcome = drive(&served.metrics, &|| self.connections.is_finished());
        self.shared.stop.cancel();
        self.runtime.block_on(async {
            tokio::time::timeout(LAST_WORDS, self.connections)
                .await
                .ok()
        });
        self.runtime.shutdown_background();
        outcome
    }
}

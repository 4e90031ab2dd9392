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
mod service;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::available_parallelism;
use std::time::Duration;

use shardwright_runtime::{Engine, Error, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use self::driver::Driver;
pub use self::http::Access;
use self::http::Shared;
pub use self::model::{Model, ModelSettings};
#[doc(hidden)]
pub use self::parsers::check_parsers;
use self::service::Service;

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

/// Listens from the start, and answers 503 until it has an engine.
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
        let service = self.shared.service.get_or_init(|| service);
        on_ready();
        let outcome = Driver::new(engine).run(commands, &service.metrics, || {
            self.connections.is_finished()
        });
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

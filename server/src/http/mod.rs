//! Connections: accepting them, timing them out, and closing them at the end.

mod guard;
mod routes;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::guard::Access;
use self::guard::Guard;
use crate::served::Served;

/// How long a client may take over a request's head, or leave its body or our answer stalled.
const PATIENCE: Duration = Duration::from_secs(30);
/// A load generator opens all its connections at once.
const BACKLOG: u32 = 4096;

pub struct Shared {
    guard: Guard,
    pub stop: CancellationToken,
    /// Set once the model has loaded and warmed up.
    pub served: OnceLock<Arc<Served>>,
}

impl Shared {
    pub fn new(guard: Guard) -> Self {
        Self {
            guard,
            stop: CancellationToken::new(),
            served: OnceLock::new(),
        }
    }
}

pub fn json_response(body: &Value) -> Response {
    (
        [(CONTENT_TYPE, "application/json")],
        serde_json::to_vec(body).expect("a value has only text for keys"),
    )
        .into_response()
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    // The usual soft limit is 1,024 files, and each client is one.
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// It ends when the server has been stopped, and every request has had its answer.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let (router, connections) = (routes::router(shared.clone()), TaskTracker::new());
    while let Some(accepted) = shared.stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                drop(connections.spawn(connection(stream, router.clone(), shared.stop.clone())))
            }
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// When the client goes away, hyper drops its request, and that cancels the sequences.
async fn connection(stream: TcpStream, router: Router, stop: CancellationToken) {
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(PATIENCE));
    let (router, has_asked) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut settings = http1::Builder::new();
    settings
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE);
    let mut connection = pin!(settings.serve_connection(TokioIo::new(Box::pin(stream)), service));
    // A child token, so that connections do not contend for one lock at every token.
    let is_open = stop
        .child_token()
        .run_until_cancelled(&mut connection)
        .await
        .is_none();
    // hyper would wait for the rest of a first request's head.
    if is_open && has_asked.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}

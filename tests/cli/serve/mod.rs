//! `serve`, through HTTP alone.
#![cfg(all(unix, feature = "server"))]

mod chat;
mod client;
mod completions;
mod embeddings;
mod images;
mod load;
mod operations;
mod refusals;

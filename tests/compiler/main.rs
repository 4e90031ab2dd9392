//! From a `.model` file to Rust that runs.

mod errors;
mod language;
mod passes;
mod rust;

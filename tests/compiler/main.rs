//! From a `.model` file to Rust that runs.

mod errors;
mod language;
mod layers;
mod passes;
mod rust;

//! Mappings, and the ranks that run them.

mod boundary;
mod load;
mod processes;
mod splits;

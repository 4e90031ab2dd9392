//! The procedural macros of shardwright.

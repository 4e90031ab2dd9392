//! The shardwright compiler: a checked model in, Rust out.

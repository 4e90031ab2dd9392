//! End-to-end tests of shardwright.

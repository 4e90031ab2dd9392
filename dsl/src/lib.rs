//! The shardwright model language: text in, a checked model out.

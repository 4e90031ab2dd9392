//! The architectures that ship with shardwright.

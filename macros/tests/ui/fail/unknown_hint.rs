shardwright_macros::include_model!("unknown_hint.model");

fn main() {}

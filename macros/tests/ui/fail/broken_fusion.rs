shardwright_macros::include_model!("broken_fusion.model");

fn main() {}

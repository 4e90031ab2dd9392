shardwright_macros::include_model!("unknown_names.model");

fn main() {}

shardwright_macros::include_model!("absent.model");

fn main() {}

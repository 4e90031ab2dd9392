shardwright_macros::include_model!("wrong_axis.model");

fn main() {}

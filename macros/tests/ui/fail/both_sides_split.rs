shardwright_macros::include_model!("both_sides_split.model");

fn main() {}

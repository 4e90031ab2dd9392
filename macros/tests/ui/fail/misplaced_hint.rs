shardwright_macros::include_model!("misplaced_hint.model");

fn main() {}

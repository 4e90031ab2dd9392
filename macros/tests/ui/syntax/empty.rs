shardwright_macros::model! {}

fn main() {}

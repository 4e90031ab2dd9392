shardwright_macros::include_model!("syntax.model", crate = other);

fn main() {}

shardwright_macros::include_model!(syntax.model);

fn main() {}

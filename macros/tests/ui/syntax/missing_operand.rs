shardwright_macros::model! {
    fn double(x) { x + }
}

fn main() {}

shardwright_macros::model! {
    fn half(x) { x * 0.5f32 }
}

fn main() {}

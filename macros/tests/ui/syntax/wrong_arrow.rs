shardwright_macros::model! {
    block B(x) {
        layer up: Linear[hidden => hidden]
        up(x)
    }
}

fn main() {}

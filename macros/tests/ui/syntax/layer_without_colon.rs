shardwright_macros::model! {
    block B(x) {
        /// A doc comment is a comment.
        layer up Linear[hidden -> hidden]
        up(x)
    }
}

fn main() {}

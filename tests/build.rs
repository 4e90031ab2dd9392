//! Compiles a model as a user's build script would, for `tests/rust.rs`.

fn main() -> Result<(), shardwright_build::Error> {
    shardwright_build::Build::new("models/parallel.model")
        .unfused()
        .compile()
}

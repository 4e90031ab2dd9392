// build.rs
fn main() -> Result<(), shardwright::build::Error> {
    shardwright::build::Build::new("src/tiny.model").compile()
}

//! What a user sees from rustc. After a deliberate change, `TRYBUILD=overwrite cargo test` rewrites
//! the messages.
//!
//! trybuild builds every dependency of its crate again, and here that leaves out the runtime. The
//! cases that compile need the runtime, so they are ordinary tests, in `tests/compiler/rust`.

#[test]
fn messages() {
    trybuild::TestCases::new().compile_fail("tests/ui/*/*.rs");
}

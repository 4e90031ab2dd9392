//! What a user sees from rustc. These cases live here, and not in the `tests` crate, because
//! trybuild builds every dependency of its crate again, and here that leaves out the runtime.
//! After a deliberate change, `TRYBUILD=overwrite cargo test` rewrites the messages.

#[test]
fn messages() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/ui/fail/*.rs");
    cases.pass("tests/ui/pass/*.rs");
}

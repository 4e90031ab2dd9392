//! The whole of a program that `--model` builds. It is no module of this crate.

mod model {
    include!(env!("SHARDWRIGHT_MODEL"));
}

static ARCHITECTURES: &[&shardwright::Architecture] = &[&model::ARCHITECTURE];

fn main() -> std::process::ExitCode {
    shardwright::command::main(ARCHITECTURES)
}

//! Today's command, around the release's models.

fn main() -> std::process::ExitCode {
    shardwright::command::main(compat::MODELS)
}

//! The `shardwright` command.

fn main() -> std::process::ExitCode {
    shardwright::command::main(shardwright::models::ALL)
}

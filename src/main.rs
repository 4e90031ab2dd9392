//! The `shardwright` command.

mod command;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;
use shardwright_dsl::Diagnostics;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

fn main() -> ExitCode {
    let targets = std::env::var("RUST_LOG")
        .ok()
        .and_then(|targets| targets.parse::<Targets>().ok());
    let log = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    tracing_subscriber::registry()
        .with(log)
        .with(targets.unwrap_or_default())
        .init();

    shardwright::serve_if_rank(shardwright::models::ALL);
    match command::Command::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            match error.downcast_ref::<Diagnostics>() {
                Some(errors) => anstream::eprintln!("{}", errors.render(true).join("\n\n")),
                None => eprintln!("error: {error:#}"),
            }
            shardwright_runtime::tell_other_ranks(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

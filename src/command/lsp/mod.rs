//! The language server. It keeps only the text of the open files: checking takes so little time
//! that each answer starts from that.

mod places;
mod workspace;

use anyhow::{Result, ensure};
use clap::Args;
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use serde_json::json;

use self::workspace::Workspace;

/// The protocol's number for sending a file's whole text with each change.
const FULL_SYNC: u8 = 1;

#[derive(Args)]
pub struct Lsp {
    /// Some editors pass this. There is no other transport
    #[arg(long, hide = true)]
    stdio: bool,
}

impl Lsp {
    pub fn run(self) -> Result<()> {
        let (connection, threads) = Connection::stdio();
        let (id, _) = connection.initialize_start()?;
        let greeting = json!({
            "serverInfo": {"name": "shardwright", "version": env!("CARGO_PKG_VERSION")},
            "capabilities": {
                "textDocumentSync": {"openClose": true, "change": FULL_SYNC, "save": true},
                "hoverProvider": true,
                "definitionProvider": true,
                "documentFormattingProvider": true,
            },
        });
        connection.initialize_finish(id, greeting)?;
        let was_shut_down = serve(connection)?;
        threads.join()?;
        ensure!(was_shut_down, "the editor left without a `shutdown`");
        Ok(())
    }
}

/// Returns whether the editor asked for the end.
fn serve(connection: Connection) -> Result<bool> {
    let (mut workspace, mut is_stale) = (Workspace::default(), false);
    loop {
        // Changes that came in a burst are checked once.
        let waiting = connection.receiver.try_recv().ok();
        if waiting.is_none() && std::mem::take(&mut is_stale) {
            for report in workspace.diagnostics() {
                let report = Notification::new("textDocument/publishDiagnostics".into(), report);
                connection.sender.send(report.into())?;
            }
        }
        match waiting.or_else(|| connection.receiver.recv().ok()) {
            None => return Ok(false),
            Some(Message::Request(request)) => {
                if connection.handle_shutdown(&request)? {
                    return Ok(true);
                }
                connection.sender.send(answer(&workspace, request).into())?;
            }
            Some(Message::Notification(Notification { method, params })) => {
                let outcome = match method.as_str() {
                    "textDocument/didOpen" | "textDocument/didChange" => workspace.edit(&params),
                    "textDocument/didClose" => workspace.close(&params),
                    "textDocument/didSave" | "workspace/didChangeWatchedFiles" => Ok(()),
                    _ => continue,
                };
                is_stale = true;
                if let Err(error) = outcome {
                    note!("error: {method}: {error:#}");
                }
            }
            Some(Message::Response(_)) => {}
        }
    }
}

fn answer(workspace: &Workspace, Request { id, method, params }: Request) -> Response {
    let result = match method.as_str() {
        "textDocument/hover" => workspace.hover(&params),
        "textDocument/definition" => workspace.definition(&params),
        "textDocument/formatting" => workspace.formatting(&params),
        _ => {
            let message = format!("`{method}` is not supported");
            return Response::new_err(id, ErrorCode::MethodNotFound as i32, message);
        }
    };
    match result {
        Ok(result) => Response::new_ok(id, result),
        Err(error) => Response::new_err(id, ErrorCode::RequestFailed as i32, format!("{error:#}")),
    }
}

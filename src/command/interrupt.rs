//! Ctrl-C and its like leave no temporary file, and let a server finish its requests.

use std::sync::{Mutex, PoisonError};

type Action = Box<dyn FnOnce() + Send>;

static ON_FIRST_SIGNAL: Mutex<Option<Action>> = Mutex::new(None);

/// The next signal runs `action`, and does not end the process. It returns the action that it replaces.
pub fn on_first_signal(action: Option<Action>) -> Option<Action> {
    std::mem::replace(
        &mut ON_FIRST_SIGNAL
            .lock()
            .unwrap_or_else(PoisonError::into_inner),
        action,
    )
}

/// The process still ends by the signal. One that it was told to ignore, as by `nohup`, stays ignored.
#[cfg(unix)]
pub fn discard_drafts_on_signals() {
    use shardwright_runtime::AtomicFile;
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    use signal_hook::iterator::Signals;
    use signal_hook::low_level::emulate_default_handler;

    let bit = |signal: i32| 1 << (signal - 1);
    let ignored = ignored_signals().unwrap_or(bit(SIGHUP));
    let ending = [SIGHUP, SIGINT, SIGTERM]
        .into_iter()
        .filter(move |&signal| ignored & bit(signal) == 0);
    // Without the handlers, signals end the process as usual.
    if let Ok(mut signals) = Signals::new(ending) {
        std::thread::spawn(move || {
            for signal in &mut signals {
                match on_first_signal(None) {
                    Some(action) => action(),
                    None => AtomicFile::discard_all(|| drop(emulate_default_handler(signal))),
                }
            }
        });
    }
}

/// Only Linux tells without `unsafe`.
#[cfg(unix)]
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::thread;
    use std::time::Duration;

    use shardwright_runtime::AtomicFile;
    use signal_hook::consts::SIGTERM;

    use super::*;

    /// It runs itself again as the process that is ended.
    #[test]
    fn a_signal_ends_the_process_and_leaves_no_draft() {
        if let Some(folder) = std::env::var_os("DRAFT_FOLDER") {
            discard_drafts_on_signals();
            let _draft = AtomicFile::new_in(folder.as_ref()).unwrap();
            signal_hook::low_level::raise(SIGTERM).unwrap();
            return thread::sleep(Duration::from_secs(60));
        }
        let folder = tempfile::tempdir().unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        let ended = again
            .arg("leaves_no_draft")
            .env("DRAFT_FOLDER", folder.path())
            .output()
            .unwrap();
        assert_eq!(ended.status.signal(), Some(SIGTERM));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

//! Ctrl-C and its like leave no temporary file.

use std::{fs, thread};

use shardwright_runtime::AtomicFile;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// The process still ends by the signal. One that it was told to ignore, as by `nohup`, stays ignored.
pub fn discard_drafts_on_signals() {
    let bit = |signal: i32| 1 << (signal - 1);
    let ignored = ignored_signals().unwrap_or(bit(SIGHUP));
    let ending = [SIGHUP, SIGINT, SIGTERM]
        .into_iter()
        .filter(move |&signal| ignored & bit(signal) == 0);
    // Without the handlers, signals end the process as usual.
    if let Ok(mut signals) = Signals::new(ending) {
        thread::spawn(move || {
            for signal in &mut signals {
                AtomicFile::discard_all(|| drop(emulate_default_handler(signal)));
            }
        });
    }
}

/// Only Linux tells without `unsafe`.
fn ignored_signals() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::time::Duration;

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

//! The tuning cache: a line of JSON for each choice, so that damage costs only the lines it touches.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::choices::{Choice, Key, Platform};
use crate::checkpoint::open_regular;
use crate::core::{AtomicFile, Error, Result};

const VERSION: u64 = 1;
/// As version 1 was first written. It must open in every release.
const FIRST_LINE: &str = r#"{"version":1,"device":"H100","libraries":"cuBLASLt 13.1","kernels":"0.1.0 ab","operation":"product","shape":"8 x 64","tactic":"quick","microseconds":1.5,"default_microseconds":2.0,"lockstep":false}"#;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    version: u64,
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub choice: Choice,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

impl Entry {
    pub fn new(platform: Platform, key: Key, choice: Choice) -> Self {
        Self {
            version: VERSION,
            platform,
            key,
            choice,
        }
    }

    fn parse(line: &str) -> Option<Self> {
        let entry: Self = serde_json::from_str(line).ok()?;
        let times = [entry.choice.microseconds, entry.choice.default_microseconds];
        (entry.version == VERSION && times.iter().all(|&time| time > 0.0)).then_some(entry)
    }
}

/// A file that cannot be read has no entries.
pub(super) fn read(path: &Path) -> Vec<Entry> {
    let unread = |error: &io::Error| tracing::warn!(%error, ?path, "the defaults are used");
    let text = text(path).inspect_err(unread).unwrap_or_default();
    text.lines().filter_map(Entry::parse).collect()
}

/// Adds or replaces one entry, and drops damaged lines. Those of other versions stay.
pub(super) fn write(path: &Path, entry: &Entry) -> Result<()> {
    rewrite(path, entry)
        .map_err(|error| Error::file(path, format!("the tuning cannot be saved: {error}")))
}

fn rewrite(path: &Path, entry: &Entry) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // Readers take no lock, since the rename shows them the old file or the new one.
    let lock = File::create(path.with_extension("lock"))?;
    lock.lock()?;
    let stays = |line: &&str| match Entry::parse(line) {
        Some(old) => (&old.platform, &old.key) != (&entry.platform, &entry.key),
        None => serde_json::from_str(line).is_ok_and(|it: Versioned| it.version != VERSION),
    };
    let (old, new) = (text(path)?, serde_json::to_string(entry)?);
    let lines = Vec::from_iter(old.lines().filter(stays).chain([&new, ""]));
    let mut draft = AtomicFile::new_in(folder)?;
    draft.file.write_all(lines.join("\n").as_bytes())?;
    draft.file.set_permissions(lock.metadata()?.permissions())?;
    draft.file.sync_data()?;
    draft.persist(path)
}

fn text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    match open_regular(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        file => file?.read_to_end(&mut bytes)?,
    };
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Saves an entry in a file that may hold anything, and checks that no other is lost.
pub fn check_tuning_cache(path: &Path) -> Result<()> {
    let entry = Entry::parse(FIRST_LINE).expect("it opens in every release");
    let mut expected = read(path);
    expected.retain(|old| (&old.platform, &old.key) != (&entry.platform, &entry.key));
    write(path, &entry)?;
    expected.push(entry);
    assert_eq!(read(path), expected);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{FIRST_LINE as LINE, *};

    fn entry(shape: &str) -> Entry {
        Entry::parse(&LINE.replace("8 x 64", shape)).unwrap()
    }

    #[test]
    fn an_entry_is_one_readable_line_and_replaces_its_forerunner() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/tuning.jsonl");
        write(&path, &Entry::parse(&LINE.replace("quick", "old")).unwrap()).unwrap();
        write(&path, &entry("8 x 64")).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{LINE}\n"));
    }

    #[test]
    fn damaged_lines_go_and_those_of_other_versions_stay() {
        let folder = tempfile::tempdir().unwrap();
        let (path, later) = (folder.path().join("tuning.jsonl"), r#"{"version":2}"#);
        let lines = [LINE, &LINE[..90], &LINE.replace("1.5", "-1"), later, ""];
        let text = format!("\u{feff}{}", lines.join("\r\n"));
        fs::write(&path, [text.as_bytes(), b"\xff\0"].concat()).unwrap();
        assert_eq!(read(&path), [entry("8 x 64")]);
        write(&path, &entry("1")).unwrap();
        let expected = format!("{LINE}\n{later}\n{}\n", LINE.replace("8 x 64", "1"));
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
    }

    #[test]
    fn writers_at_once_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("tuning.jsonl");
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for n in 0..10 {
                        write(path, &entry(&format!("{writer} {n}"))).unwrap();
                        assert!(read(path).len() > n);
                    }
                });
            }
        });
        assert_eq!(read(path).len(), 40);
    }

    #[test]
    fn a_file_that_cannot_be_written_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tuning.jsonl");
        fs::create_dir(&path).unwrap();
        let error = write(&path, &entry("1")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{}: the tuning cannot", path.display())));
        assert!(read(&path).is_empty());
    }
}

//! The secret that a job's ranks share.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::{array, env};

use ring::hmac;
use ring::rand::SystemRandom;

use crate::checkpoint::open_regular;
use crate::core::{Error, Result};

pub(super) const KEY: &str = "SHARDWRIGHT_KEY";
pub(super) const FILE: &str = ".shardwright/key";

/// A nonce, or an HMAC-SHA-256.
pub(super) type Block = [u8; 32];

#[derive(Clone)]
pub(super) struct Key(hmac::Key);

impl Key {
    /// `job` keeps one user's jobs apart.
    pub fn new(secret: &[u8], job: &str) -> Self {
        let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        Self(key(hmac::sign(&key(secret), job.as_bytes()).as_ref()))
    }

    /// From the variable, or else from the user's file, which is made on first use.
    pub fn of_user(job: &str) -> Result<Self> {
        if let Some(secret) = env::var_os(KEY).filter(|secret| !secret.is_empty()) {
            return Ok(Self::new(secret.as_encoded_bytes().trim_ascii(), job));
        }
        let homeless = || {
            Error::Request(format!(
                "there is no home folder for the ranks' key: set {KEY}"
            ))
        };
        let path = dirs::home_dir().ok_or_else(homeless)?.join(FILE);
        let refuse = |error| {
            Error::file(
                &path,
                format!("{error}; {KEY} can give the ranks' key instead"),
            )
        };
        Ok(Self::new(&read_or_make(&path).map_err(refuse)?, job))
    }

    pub fn sign(&self, message: &[u8]) -> Block {
        let tag = hmac::sign(&self.0, message);
        array::from_fn(|index| tag.as_ref()[index])
    }

    pub fn has_signed(&self, message: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.0, message, tag).is_ok()
    }
}

pub(super) fn nonce() -> io::Result<Block> {
    let random = ring::rand::generate(&SystemRandom::new());
    Ok(random
        .map_err(|_| io::Error::other("the system gives no random numbers"))?
        .expose())
}

pub(super) fn new_secret() -> io::Result<String> {
    Ok(String::from_iter(
        nonce()?.map(|byte| format!("{byte:02x}")),
    ))
}

fn read_or_make(path: &Path) -> io::Result<Vec<u8>> {
    if !path.try_exists()? {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        // Such a file is private from the start. Of ranks that race, the first to name its own wins.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{}", new_secret()?)?;
        file.as_file().sync_data()?;
        match file.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => return Err(lost.error),
            _ => {}
        }
    }
    let (mut file, mut secret) = (open_regular(path)?, Vec::new());
    check_is_private(&file)?;
    file.read_to_end(&mut secret)?;
    match secret.trim_ascii() {
        [] => Err(io::Error::other(
            "it is empty: delete it, and a new one is made",
        )),
        secret => Ok(secret.to_vec()),
    }
}

fn check_is_private(file: &File) -> io::Result<()> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file.metadata()?) & 0o077 != 0 {
        return Err(io::Error::other(
            "other users have access to it: delete it, and a new one is made",
        ));
    }
    Ok(())
}

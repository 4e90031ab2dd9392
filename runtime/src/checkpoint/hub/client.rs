//! The requests made of the hub: a model's list of files, a file's size and hash, and the file.
//!
//! hf-hub's clients do not serve: 1.0 checks no download against its hash and adds 136 crates to
//! the build, and 0.5 ignores the system's certificates.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::ModelId;
use super::cache::is_hash;
use crate::core::{Error, Result, progress};

const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
/// Seconds before each further try, with the usual patience.
const PAUSES: [u32; 4] = [1, 2, 4, 8];
pub(super) const USUAL_PATIENCE: u32 = 30;
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

pub(super) struct Client {
    agent: Agent,
    timeouts: Timeouts,
    endpoint: String,
    token: Option<String>,
    shows_progress: bool,
}

/// How long the server may stay silent.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    pub metadata: Duration,
    pub download: Duration,
}

/// The files of one commit.
pub(super) struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
}

/// Why there is no listing, as a clause for the caller's message.
pub(super) enum Failure {
    NoRevision(String),
    Unanswered(String),
}

/// A file on the hub. A mirror may not state its size or its hash.
pub(super) struct RemoteFile {
    repo: String,
    name: String,
    url: String,
    size: Option<u64>,
    /// The SHA-256 of a large file, or git's id of a small one.
    pub etag: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("HTTP {}", .0.status().as_u16())]
    Status(Box<Response<Body>>),
    #[error(transparent)]
    Transport(#[from] ureq::Error),
    #[error("{0}")]
    Damaged(String),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Transport(cause.into())
    }
}

impl Client {
    /// Proxies come from the environment.
    pub fn new(
        endpoint: &str,
        token: Option<String>,
        timeouts: Timeouts,
        shows_progress: bool,
    ) -> Self {
        #[allow(deprecated, reason = "the other provider takes minutes to compile")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(crypto));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("shardwright/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false);
        Self {
            agent: config.build().into(),
            timeouts,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token,
            shows_progress,
        }
    }

    /// A busy server is asked again only if the caller `insists`.
    pub fn list(&self, id: &ModelId, insists: bool) -> Result<Listing, Failure> {
        let (endpoint, revision) = (&self.endpoint, utf8_percent_encode(&id.revision, SEGMENT));
        let url = format!("{endpoint}/api/models/{}/revision/{revision}", id.repo);
        let attempt = || {
            let reply = self.call(self.agent.get(&url), self.timeouts.metadata, MOST_REDIRECTS)?;
            Ok(reply.into_body().read_to_vec()?)
        };
        let cause = match self.persevere(|fault| insists && fault.is_busy(), attempt) {
            Ok(json) => match parse_listing(&json) {
                Some(listing) => return Ok(listing),
                None => format!("{endpoint} sent no valid list of files"),
            },
            Err(Fault::Status(reply))
                if header(&reply, "x-error-code") == Some("RevisionNotFound") =>
            {
                let cause = format!("{endpoint} has no revision `{}` of that model", id.revision);
                return Err(Failure::NoRevision(cause));
            }
            Err(fault) if matches!(fault.status(), Some(401 | 403 | 404)) => {
                format!("{endpoint} has no such model ({fault}); a private one needs HF_TOKEN")
            }
            Err(fault) => format!(
                "asking {endpoint} for that model failed: {}",
                fault.explain()
            ),
        };
        Err(Failure::Unanswered(cause))
    }

    pub fn describe(&self, repo: &str, commit: &str, name: &str) -> Result<RemoteFile> {
        let path = utf8_percent_encode(name, PATH);
        let mut file = RemoteFile {
            repo: repo.into(),
            name: name.into(),
            url: format!("{}/{repo}/resolve/{commit}/{path}", self.endpoint),
            size: None,
            etag: None,
        };
        let reply = match self.persevere(Fault::may_pass, || self.head(&file.url)) {
            Ok(reply) => reply,
            Err(fault) if matches!(fault.status(), Some(404 | 405 | 501)) => return Ok(file),
            Err(fault) => return Err(self.failure(&file, fault)),
        };
        // A redirect's own headers describe only itself.
        let own = |name| header(&reply, name).filter(|_| reply.status().is_success());
        let size = header(&reply, "x-linked-size").or(own("content-length"));
        let etag = header(&reply, "x-linked-etag").or(own("etag"));
        let etag = etag.map(|etag| {
            etag.trim_start_matches("W/")
                .trim_matches('"')
                .to_lowercase()
        });
        file.size = size.and_then(|size| size.parse().ok());
        file.etag = etag.filter(|etag| is_hash(etag) && [40, 64].contains(&etag.len()));
        Ok(file)
    }

    /// Follows the hub to a model's new name, but not to a store of large files, whose ETags are its own.
    fn head(&self, url: &str) -> Result<Response<Body>, Fault> {
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let reply = self.call(self.agent.head(&url), self.timeouts.metadata, 0)?;
            let is_described = header(&reply, "x-linked-etag").is_some();
            url = match header(&reply, "location").filter(|_| !is_described) {
                Some(path) if path.starts_with('/') => {
                    Vec::from_iter(url.split('/').take(3)).join("/") + path
                }
                Some(other) if reply.status().is_redirection() && other.contains("/resolve/") => {
                    other.into()
                }
                _ => return Ok(reply),
            };
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    /// Completes the file at `partial`, which stays for a later run if the download breaks off.
    pub fn download(&self, remote: &RemoteFile, partial: &Path) -> Result<()> {
        let file = File::options().create(true).append(true).open(partial);
        let file = file.map_err(|cause| Error::file(partial, cause))?;
        let attempt = || {
            self.transfer(remote, &file)?;
            let Some(damage) = remote.damage(partial)? else {
                return Ok(file.sync_data()?);
            };
            if remote
                .size
                .is_none_or(|size| file.metadata().is_ok_and(|it| it.len() >= size))
            {
                file.set_len(0)?;
            }
            Err(Fault::Damaged(damage))
        };
        self.persevere(Fault::may_pass, attempt)
            .map_err(|fault| match fault {
                Fault::Transport(ureq::Error::Io(cause)) if is_full(&cause) => {
                    Error::file(partial, cause)
                }
                fault => self.failure(remote, fault),
            })
    }

    fn failure(&self, RemoteFile { repo, name, .. }: &RemoteFile, fault: Fault) -> Error {
        let (endpoint, cause) = (&self.endpoint, fault.explain());
        Error::Hub(format!(
            "{repo}: downloading {name} from {endpoint} failed: {cause}"
        ))
    }

    fn persevere<T>(
        &self,
        may_pass: impl Fn(&Fault) -> bool,
        attempt: impl Fn() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        for pause in PAUSES {
            let cause = match attempt() {
                Err(fault) if may_pass(&fault) && fault.asked_pause() <= Some(LONGEST_PAUSE) => {
                    fault
                }
                outcome => return outcome,
            };
            let usual = self
                .timeouts
                .download
                .min(Duration::from_secs(USUAL_PATIENCE.into()));
            let pause = cause
                .asked_pause()
                .unwrap_or(usual * pause / USUAL_PATIENCE);
            tracing::warn!(%cause, "asking the hub again in {pause:.0?}");
            std::thread::sleep(pause);
        }
        attempt()
    }

    /// Goes on from what the file has.
    fn transfer(&self, remote: &RemoteFile, mut file: &File) -> Result<(), Fault> {
        let get = |start: u64| {
            let request = self.agent.get(&remote.url);
            let request = match start {
                0 => request,
                _ => request.header("Range", format!("bytes={start}-")),
            };
            self.call(request, self.timeouts.download, MOST_REDIRECTS)
        };
        let mut start = file.metadata()?.len();
        if start > 0 && remote.size == Some(start) {
            return Ok(());
        }
        let reply = match get(start) {
            Err(fault) if fault.status() == Some(416) => get(0)?,
            reply => reply?,
        };
        if reply.status() != StatusCode::PARTIAL_CONTENT {
            start = 0;
        }
        file.set_len(start)?;

        let length = remote
            .size
            .unwrap_or(start + reply.body().content_length().unwrap_or(0));
        let progress = progress::bar(PROGRESS, length as usize, self.shows_progress);
        let progress = progress
            .with_message(remote.name.clone())
            .with_position(start);
        // One byte too many shows the damage, and an endless body fills no disk.
        let most = remote.size.map_or(u64::MAX, |size| {
            size.saturating_sub(start).saturating_add(1)
        });
        let mut body = progress.wrap_read(reply.into_body().into_reader().take(most));
        Ok(io::copy(&mut body, &mut file).map(drop)?)
    }

    /// The token goes only to the endpoint.
    fn call(
        &self,
        mut request: RequestBuilder<WithoutBody>,
        patience: Duration,
        redirects: usize,
    ) -> Result<Response<Body>, Fault> {
        let own = format!("{}/", self.endpoint).to_lowercase();
        let is_own = request
            .uri_ref()
            .is_some_and(|uri| uri.to_string().to_lowercase().starts_with(&own));
        if let Some(token) = self.token.as_ref().filter(|_| is_own) {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        let config = (request.config().max_redirects(redirects as u32))
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_per_read(Some(patience));
        let reply = config.build().call()?;
        match reply.status().as_u16() {
            400.. => Err(Fault::Status(reply.into())),
            _ => Ok(reply),
        }
    }
}

impl RemoteFile {
    /// How the file at `path` differs from what the hub has stated.
    fn damage(&self, path: &Path) -> io::Result<Option<String>> {
        let mut file = File::open(path)?;
        let length = file.metadata()?.len();
        if let Some(size) = self.size.filter(|&size| size != length) {
            return Ok(Some(format!("{length} bytes arrived, and not {size}")));
        }
        let Some(etag) = &self.etag else {
            return Ok(None);
        };
        let (mut hash, kind) = match etag.len() {
            64 => (Context::new(&SHA256), "SHA-256"),
            _ => {
                let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hash.update(format!("blob {length}\0").as_bytes());
                (hash, "git id")
            }
        };
        let mut block = vec![0; 1 << 20];
        while let read @ 1.. = file.read(&mut block)? {
            hash.update(&block[..read]);
        }
        let found = String::from_iter(
            hash.finish()
                .as_ref()
                .iter()
                .map(|byte| format!("{byte:02x}")),
        );
        Ok(
            (found != *etag)
                .then(|| format!("what arrived has the {kind} {found}, and not {etag}")),
        )
    }
}

impl Fault {
    fn status(&self) -> Option<u16> {
        match self {
            Self::Status(reply) => Some(reply.status().as_u16()),
            _ => None,
        }
    }

    fn is_busy(&self) -> bool {
        matches!(self.status(), Some(408 | 429 | 500 | 502..=504))
    }

    fn may_pass(&self) -> bool {
        match self {
            Self::Status(_) => self.is_busy(),
            Self::Transport(ureq::Error::Io(cause)) => !is_full(cause),
            Self::Transport(cause) => matches!(cause, ureq::Error::Timeout(_)),
            Self::Damaged(_) => true,
        }
    }

    /// By `Retry-After`, or by the hub's own `RateLimit: "api";r=0;t=SECONDS`.
    fn asked_pause(&self) -> Option<Duration> {
        let Self::Status(reply) = self else {
            return None;
        };
        let limit = header(reply, "ratelimit").filter(|_| self.status() == Some(429));
        let reset =
            limit.and_then(|limit| limit.split(';').find_map(|it| it.trim().strip_prefix("t=")));
        let seconds = header(reply, "retry-after")
            .or(reset)?
            .trim()
            .parse()
            .ok()?;
        Some(Duration::from_secs(seconds))
    }

    fn explain(&self) -> String {
        match (self.status(), self.asked_pause()) {
            (Some(401 | 403), _) => {
                format!("{self}; for a gated model, accept its terms on the hub and set HF_TOKEN")
            }
            (_, Some(pause)) => format!("{self}; it asks to try again in {pause:?}"),
            _ => self.to_string(),
        }
    }
}

fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn is_full(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

fn parse_listing(json: &[u8]) -> Option<Listing> {
    let json: serde_json::Value = serde_json::from_slice(json).ok()?;
    let commit = json["sha"]
        .as_str()
        .filter(|text| is_hash(text))?
        .to_owned();
    let siblings = json["siblings"].as_array()?.iter();
    let files = siblings.map(|file| Some(file["rfilename"].as_str()?.to_owned()));
    Some(Listing {
        commit,
        files: files.collect::<Option<_>>()?,
    })
}

//! Who may use the server.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};

/// Where a server listens, and for whom.
#[derive(Clone)]
#[non_exhaustive]
pub struct Access {
    pub host: String,
    pub port: u16,
    /// A request needs one of these, if there are any.
    pub api_keys: Vec<String>,
    /// Whether other machines may come in without a key.
    pub allow_no_api_key: bool,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            api_keys: Vec::new(),
            allow_no_api_key: false,
        }
    }
}

pub struct Guard {
    keys: Vec<String>,
    is_loopback: bool,
}

impl Access {
    pub(crate) fn resolve(&self) -> io::Result<(SocketAddr, Guard)> {
        let addresses = (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs()?;
        let address = addresses
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or(io::ErrorKind::AddrNotAvailable)?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        // One that was read from a file may end in a line break.
        let keys = Vec::from_iter(self.api_keys.iter().map(|key| key.trim().to_owned()));
        if keys.iter().any(String::is_empty) {
            return Err(io::Error::other("an API key is empty"));
        }
        if !is_loopback && keys.is_empty() && !self.allow_no_api_key {
            return Err(io::Error::other(
                "other machines could use the model; give --api-key, or --allow-no-api-key",
            ));
        }
        Ok((address, Guard { keys, is_loopback }))
    }
}

impl Guard {
    pub fn check(&self, headers: &HeaderMap) -> Result<()> {
        if self.keys.is_empty() {
            return self.check_site(headers);
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        let refusal = || ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key");
        self.key_of(headers).map(drop).ok_or_else(refusal)
    }

    /// Which of the keys a request has.
    pub fn key_of(&self, headers: &HeaderMap) -> Option<usize> {
        let value = headers.get(AUTHORIZATION)?.as_bytes();
        let (scheme, given) = value.split_at_checked("bearer ".len())?;
        let is_given = |key: &String| key.as_bytes().ct_eq(given.trim_ascii()).into();
        let found = self.keys.iter().position(is_given);
        found.filter(|_| scheme.eq_ignore_ascii_case(b"bearer "))
    }

    /// A browser names the page that makes a request. Under DNS rebinding that page is its own host too.
    fn check_site(&self, headers: &HeaderMap) -> Result<()> {
        let refusal = if headers.contains_key(ORIGIN) {
            "web pages cannot use a server that has no API key"
        } else if self.is_loopback
            && headers
                .get(HOST)
                .is_some_and(|host| !is_local(host.as_bytes()))
        {
            "a server that has no API key answers only to `localhost` and to IP addresses"
        } else {
            return Ok(());
        };
        Err(ApiError::new(StatusCode::FORBIDDEN, refusal))
    }
}

/// Whether no DNS server decides where it leads.
fn is_local(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}

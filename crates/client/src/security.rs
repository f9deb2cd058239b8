//! How a client checks the nodes that it talks to, and who it tells them that it is.

use std::net::IpAddr;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::{Error, ErrorCode};

/// A frozen node's kernel still accepts a connection, and pings begin only after the handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);

/// The CAs that a client trusts. A node's certificate must name the host at which the client reaches the node.
#[derive(Clone, Debug)]
pub struct Tls(ClientTlsConfig);

impl Tls {
    /// The CAs that the operating system trusts.
    pub fn system_roots() -> Self {
        Self(ClientTlsConfig::new().with_native_roots())
    }

    /// Only the CAs in this PEM text, such as the `ca.pem` of `millrace tls create`.
    pub fn ca(pem: &str) -> Result<Self, Error> {
        let message = "there is no certificate in it; give the CA's, in PEM form";
        let ca = Certificate::from_pem(pem.trim_start_matches('\u{feff}'));
        let tls = pem
            .contains("-----BEGIN CERTIFICATE-----")
            .then(|| Self(ClientTlsConfig::new().ca_certificate(ca)));
        tls.ok_or_else(|| Error::refused(ErrorCode::InvalidRequest, message))
    }

    pub(crate) fn apply(&self, endpoint: Endpoint) -> Result<Endpoint, Error> {
        let host = endpoint.uri().host().unwrap_or_default();
        let host = host.trim_matches(['[', ']']);
        let config = self.0.clone().domain_name(host).timeout(HANDSHAKE_TIMEOUT);
        endpoint.tls_config(config).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            let message = format!("TLS cannot be set up: {cause}; check the CA's certificate");
            Error::refused(ErrorCode::InvalidRequest, message)
        })
    }
}

/// How a client secures its connections and logs in.
#[derive(Clone, Debug, Default)]
pub(crate) struct Security {
    pub tls: Option<Tls>,
    pub login: Login,
    pub allows_plaintext_passwords: bool,
}

impl Security {
    pub fn may_send_password_to(&self, address: &str) -> bool {
        self.tls.is_some() || self.allows_plaintext_passwords || is_loopback(address)
    }

    pub fn check_password_route(&self, address: &str) -> Result<(), Error> {
        if self.may_send_password_to(address) {
            return Ok(());
        }
        let message = format!(
            "{address} is not on loopback, and a password would be sent to it in the clear; use TLS with `with_tls`, or on a network that you trust, `with_plaintext_passwords`"
        );
        Err(Error::refused(ErrorCode::InvalidRequest, message))
    }
}

/// Whether `HOST:PORT` is on this machine. Another name does not count, because a name server could say anything.
fn is_loopback(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip.to_canonical().is_loopback(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

/// Puts the user and its password on every call, if the client logs in.
#[derive(Clone, Debug, Default)]
pub(crate) struct Login(Option<AsciiMetadataValue>);

impl Login {
    pub fn new(user: &str, password: &str) -> Self {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
        let header = format!("Basic {credentials}");
        let mut header = AsciiMetadataValue::try_from(header).expect("base64 is printable ASCII");
        // A sensitive header is also left out of `Debug`.
        header.set_sensitive(true);
        Self(Some(header))
    }

    pub fn has_password(&self) -> bool {
        self.0.is_some()
    }
}

impl Interceptor for Login {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = self.0.clone() {
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

//! A node's certificate, which follows its files. A connection keeps the one that it began with.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_metrics::METRICS;
use parking_lot::RwLock;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::certificate::Certificate;
use crate::{Expiry, read_text};

/// How often the files are read.
const INTERVAL: Duration = Duration::from_secs(1);
/// rustls would ask the kernel for 4 KiB at a time.
const READ_BYTES: usize = 64 << 10;

/// Where the PEM files are.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// This node's certificate, and then any between it and the CA's.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
    /// The CAs of the other nodes. Missing if nodes do not use TLS among themselves.
    pub ca: Option<PathBuf>,
    /// A calling node must also show a certificate from one of these CAs.
    pub is_mutual: bool,
}

/// What a listener is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Purpose {
    Grpc,
    Kafka,
    Http,
    Peer,
}

/// The certificate, the key and the CAs.
type Contents = (String, String, Option<String>);

struct Configs {
    /// By purpose.
    servers: [Arc<ServerConfig>; 4],
    caller: Option<Arc<ClientConfig>>,
    leaf: CertificateDer<'static>,
    not_before: SystemTime,
    expiry: Expiry,
    /// Why other nodes with these CAs would reject this node's certificate, if they would.
    distrust: Option<rustls::Error>,
}

impl Configs {
    fn names(&self, host: &str) -> bool {
        let parsed = ParsedCertificate::try_from(&self.leaf)
            .ok()
            .zip(server_name(host).ok());
        parsed.is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
    }

    /// Why these must not take the place of `earlier`, on a node that is reached at `hosts`.
    fn objection(&self, earlier: &Self, hosts: &[String]) -> Option<String> {
        let now = SystemTime::now();
        if self.expiry.node < now {
            return Some("has expired".into());
        }
        if self.not_before > now {
            return Some("is not valid yet".into());
        }
        if let Some(host) = hosts.iter().find(|it| earlier.names(it) && !self.names(it)) {
            return Some(format!("does not name this node's host, {host}"));
        }
        let distrust = self
            .distrust
            .as_ref()
            .filter(|_| earlier.distrust.is_none());
        distrust.map(|cause| format!("would be refused by the other nodes: {cause}"))
    }
}

/// How a node's certificates stand.
pub struct TlsState {
    /// When the certificates in use expire.
    pub expiry: Expiry,
    /// Why the files are not in use, if they are not.
    pub fault: Option<String>,
}

/// A node's side of TLS.
pub struct Tls {
    files: TlsFiles,
    first: Contents,
    configs: RwLock<Configs>,
}

pub type Encrypted<S = TcpStream> = TlsStream<BufReader<S>>;

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other provider takes minutes to compile"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(io::Error::other)
}

/// Checks a chain as a caller does, but for the host's name.
fn check_server(roots: &RootCertStore, chain: &[CertificateDer]) -> Result<(), rustls::Error> {
    let leaf = ParsedCertificate::try_from(&chain[0])?;
    let algorithms = provider().signature_verification_algorithms.all;
    verify_server_cert_signed_by_trust_anchor(
        &leaf,
        roots,
        &chain[1..],
        UnixTime::now(),
        algorithms,
    )
}

fn certificates(pem: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let fault = || {
        format!(
            "{} has no whole certificate; give one in PEM form",
            path.display()
        )
    };
    found.ok().filter(|it| !it.is_empty()).ok_or_else(fault)
}

fn roots(pem: &str, path: &Path) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem, path)? {
        roots
            .add(certificate)
            .map_err(|cause| format!("{} has a faulty certificate: {cause}", path.display()))?;
    }
    Ok(roots.into())
}

/// What checks other nodes' certificates, once it has passed this node's own.
fn node_verifier(
    roots: Arc<RootCertStore>,
    chain: &[CertificateDer],
) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider())
        .build()
        .map_err(|it| it.to_string())?;
    let checked = verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
    checked.map(|_| verifier).map_err(|cause| cause.to_string())
}

/// Checks that nodes which trust the CAs in a file would take a certificate.
pub fn check_issued(certificate: &[u8], ca: &Path) -> Result<(), String> {
    node_verifier(roots(&read(ca)?, ca)?, &[certificate.into()]).map(drop)
}

fn read(path: &Path) -> Result<String, String> {
    read_text(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
}

impl TlsFiles {
    fn read(&self) -> Result<Contents, String> {
        Ok((
            read(&self.cert)?,
            read(&self.key)?,
            self.ca.as_deref().map(read).transpose()?,
        ))
    }

    fn build(&self, (cert, key, ca): &Contents) -> Result<Configs, String> {
        let cert_file = self.cert.display();
        let key_file = self.key.display();
        let chain = certificates(cert, &self.cert)?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
            format!("{key_file} has no private key; give one in PEM form, without a passphrase")
        })?;
        let misfit = |cause| {
            format!(
                "the key in {key_file} cannot serve the certificate in {cert_file}: {cause}; give a pair"
            )
        };
        let server = |verifier, protocol: Option<&str>| {
            let builder = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions();
            let builder = builder.map_err(misfit)?.with_client_cert_verifier(verifier);
            let mut config = builder
                .with_single_cert(chain.clone(), key.clone_key())
                .map_err(misfit)?;
            config.alpn_protocols.extend(protocol.map(Vec::from));
            Ok::<_, String>(Arc::new(config))
        };
        let anyone = WebPkiClientVerifier::no_client_auth;
        let mut peers = anyone();
        let mut caller = None;
        let mut distrust = None;
        let mut issuers = chain[1..].to_vec();
        if let Some((pem, path)) = ca.as_ref().zip(self.ca.as_ref()) {
            let roots = roots(pem, path)?;
            issuers.extend(certificates(pem, path)?);
            distrust = check_server(&roots, &chain).err();
            if self.is_mutual {
                peers = node_verifier(roots.clone(), &chain).map_err(|cause| {
                    format!(
                        "nodes that trust {} would refuse {cert_file}: {cause}; make another with `millrace tls create`",
                        path.display()
                    )
                })?;
            }
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions();
            let builder = builder.map_err(misfit)?.with_root_certificates(roots);
            caller = Some(
                builder
                    .with_client_auth_cert(chain.clone(), key.clone_key())
                    .map_err(misfit)?
                    .into(),
            );
        }
        let servers = [
            server(anyone(), Some("h2"))?,
            server(anyone(), None)?,
            server(anyone(), Some("http/1.1"))?,
            server(peers, None)?,
        ];
        let own = Certificate::parse(&chain[0])
            .ok_or_else(|| format!("the dates in {cert_file} cannot be read; make another"))?;
        Ok(Configs {
            servers,
            caller,
            leaf: chain[0].clone(),
            not_before: own.not_before,
            expiry: own.expiry(&issuers),
            distrust,
        })
    }
}

impl Tls {
    /// Reads the files. Blocks.
    pub fn load(files: TlsFiles) -> Result<Arc<Self>, String> {
        let first = files.read()?;
        let configs = files.build(&first)?.into();
        Ok(Arc::new(Self {
            files,
            first,
            configs,
        }))
    }

    /// Takes up changes to the files, for as long as the node runs. Faulty ones leave the last good ones in use.
    ///
    /// `hosts` are those at which the node is reached over TLS. `report` is called at once, and after each reading.
    pub async fn follow_files(
        self: Arc<Self>,
        hosts: Vec<String>,
        mut report: impl FnMut(TlsState),
    ) -> Infallible {
        let mut used = self.first.clone();
        let mut last_seen = Ok(used.clone());
        let mut fault = None;
        loop {
            let expiry = self.configs.read().expiry;
            report(TlsState {
                expiry,
                fault: fault.clone(),
            });
            tokio::time::sleep(INTERVAL).await;
            let tls = self.clone();
            let seen = spawn_blocking(move || tls.files.read())
                .await
                .unwrap_or_else(|it| Err(it.to_string()));
            // The files are not replaced at one instant, so they must first have stood still.
            if std::mem::replace(&mut last_seen, seen.clone()) != seen {
                continue;
            }
            let taken = seen.and_then(|contents| {
                if contents != used {
                    let configs = self.files.build(&contents)?;
                    if let Some(objection) = configs.objection(&self.configs.read(), &hosts) {
                        let file = self.files.cert.display();
                        return Err(format!("the certificate in {file} {objection}"));
                    }
                    (*self.configs.write(), used) = (configs, contents);
                    METRICS.tls_reloads.inc();
                    tracing::info!("the TLS files have changed, and new connections use them");
                }
                Ok(())
            });
            fault = taken.err();
        }
    }

    /// Answers a client's handshake. The caller bounds the time.
    pub async fn accept<S: crate::Socket>(
        &self,
        purpose: Purpose,
        socket: S,
    ) -> io::Result<Encrypted<S>> {
        let acceptor = TlsAcceptor::from(self.configs.read().servers[purpose as usize].clone());
        Ok(acceptor
            .accept(BufReader::with_capacity(READ_BYTES, socket))
            .await?
            .into())
    }

    /// Shakes hands with a node, whose certificate must name the host in `address`.
    pub(crate) async fn connect(&self, address: &str, socket: TcpStream) -> io::Result<Encrypted> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = server_name(host)?;
        let config = self.configs.read().caller.clone();
        let connector =
            TlsConnector::from(config.ok_or_else(|| io::Error::other("tls.ca.file is not set"))?);
        Ok(connector
            .connect(name, BufReader::with_capacity(READ_BYTES, socket))
            .await?
            .into())
    }
}

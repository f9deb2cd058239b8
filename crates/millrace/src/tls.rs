//! `millrace tls`: a CA for one cluster, and its nodes' certificates.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use millrace_security::check_issued;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::client_args::ClientArgs;
use crate::terminal::{print, print_json};
use crate::usage::Usage;

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 20 * 365;
/// Every certificate also has the loopback names, so that commands on a node's own machine can reach the node.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// Make certificates
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace tls create 1=node-1.example.com")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Make a CA, unless the folder has one, and a new certificate and key for each node that is named
    ///
    /// Run it again on the same folder to renew a certificate or to add a node. Keep ca-key.pem off the nodes: whoever has it
    /// can pass for one.
    #[command(
        after_help = "Example:\n  millrace tls create --dir tls 1=a.example.com,10.0.0.1 2=b.example.com 3=c.example.com"
    )]
    Create {
        /// A node's id, and every name and address by which peers and clients reach it. Loopback is added
        #[arg(required = true, value_name = "ID=HOST,...", value_parser = node)]
        nodes: Vec<(u32, Vec<String>)>,
        /// Where the files go
        #[arg(long, default_value = "tls")]
        dir: PathBuf,
        /// How long the nodes' certificates last
        #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=3650))]
        days: u32,
    },
}

fn node(text: &str) -> Result<(u32, Vec<String>), String> {
    let parts = text
        .split_once('=')
        .and_then(|(id, hosts)| Some((id.trim().parse().ok()?, hosts)));
    let (id, hosts) = parts.ok_or("write it as ID=HOST, such as 1=node-1.example.com")?;
    let host = |host: &str| {
        let host = host.trim().trim_matches(['[', ']']).to_lowercase();
        let is_label = |it: &str| {
            !it.is_empty()
                && it
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || "-_".contains(it))
        };
        let is_fit = host.parse::<IpAddr>().is_ok()
            || host
                .strip_prefix("*.")
                .unwrap_or(&host)
                .split('.')
                .all(is_label);
        is_fit.then(|| host.clone()).ok_or_else(|| {
            format!("{host:?} is not a host; give a name or an IP address, without a port")
        })
    };
    Ok((
        id,
        hosts
            .split(',')
            .chain(LOOPBACK)
            .map(host)
            .collect::<Result<BTreeSet<_>, _>>()?
            .into_iter()
            .collect(),
    ))
}

pub fn run(Args { verb }: Args, options: &ClientArgs) -> Result<()> {
    let Verb::Create { nodes, dir, days } = verb;
    if BTreeSet::from_iter(nodes.iter().map(|it| it.0)).len() < nodes.len() {
        bail!(Usage(
            "a node is named twice; join its hosts with commas, as in 1=a.example.com,10.0.0.1"
                .into()
        ));
    }
    fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let (ca_file, issuer) = authority(&dir)?;
    let mut made = Vec::new();
    for (id, hosts) in nodes {
        let key = KeyPair::generate()?;
        let mut params = params(&format!("Millrace node {id}"), hosts, days)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        let certificate = params.signed_by(&key, &issuer)?;
        check_issued(certificate.der(), &ca_file).map_err(|cause| {
            anyhow!("the CA in {} has expired, or is not from this command ({cause}); choose another --dir", dir.display())
        })?;
        let cert_file = dir.join(format!("node-{id}.pem"));
        let key_file = dir.join(format!("node-{id}-key.pem"));
        save(&key_file, &key.serialize_pem(), 0o600)?;
        save(&cert_file, &certificate.pem(), 0o644)?;
        made.push((
            id,
            cert_file.display().to_string(),
            key_file.display().to_string(),
        ));
    }
    let ca = ca_file.display().to_string();
    if options.json {
        let nodes = Vec::from_iter(
            made.iter()
                .map(|(id, cert, key)| json!({"id": id, "cert": cert, "key": key})),
        );
        return Ok(print_json(&json!({"ca": ca, "nodes": nodes}))?);
    }
    for (id, cert, key) in made {
        print(format_args!(
            "# Node {id}, for {days} days\ntls.cert.file = {cert:?}\ntls.key.file = {key:?}\ntls.ca.file = {ca:?}\n"
        ))?;
    }
    Ok(print(format_args!(
        "# Clients need only {ca}. Keep ca-key.pem off the nodes."
    ))?)
}

/// The folder's CA, which is made if there is none.
fn authority(dir: &Path) -> Result<(PathBuf, Issuer<'static, KeyPair>)> {
    let ca_file = dir.join("ca.pem");
    let key_file = dir.join("ca-key.pem");
    let is_new = !ca_file.exists() && !key_file.exists();
    let key = match is_new {
        true => KeyPair::generate()?,
        false => {
            let key = fs::read_to_string(&key_file)
                .map_err(anyhow::Error::from)
                .and_then(|pem| Ok(KeyPair::from_pem(&pem)?));
            key.map_err(|cause| {
                anyhow!(
                    "cannot use {}: {cause}; put the CA's key there, or choose another --dir",
                    key_file.display()
                )
            })?
        }
    };
    // Two CAs are trusted side by side while one replaces the other, so each has a name of its own.
    let mark = String::from_iter(
        key.public_key_raw()
            .iter()
            .rev()
            .take(4)
            .map(|it| format!("{it:02x}")),
    );
    let mut params = params(&format!("Millrace CA {mark}"), Vec::new(), CA_DAYS)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    if is_new {
        save(&key_file, &key.serialize_pem(), 0o600)?;
    }
    if !ca_file.exists() {
        save(&ca_file, &params.self_signed(&key)?.pem(), 0o644)?;
    }
    Ok((ca_file, Issuer::new(params, key)))
}

fn params(name: &str, hosts: Vec<String>, days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    let now = SystemTime::now();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // From yesterday, in case a node's clock is behind.
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

/// Whole or not at all, because a node may be reading it.
fn save(path: &Path, text: &str, mode: u32) -> Result<()> {
    let write = || {
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(".".as_ref()))?;
        file.write_all(text.as_bytes())?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path)?)
    };
    write()
        .map(drop)
        .with_context(|| format!("cannot write {}", path.display()))
}

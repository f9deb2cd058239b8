//! Tells of certificates that are about to expire, and of TLS files that cannot be used: in the log, the status and the
//! metrics.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use millrace_metrics::METRICS;
use millrace_replication::{Replication, Severity};
use millrace_security::{Purpose, Tls, TlsState};

use crate::config::Config;

const DAY: Duration = Duration::from_secs(24 * 3600);
const NOTICE: Duration = DAY.saturating_mul(30);

type Problem = (Severity, String);

/// The hosts at which a node is reached over TLS, given the addresses that it advertises to gRPC's and Kafka's clients.
pub fn hosts(config: &Config, grpc: &str, kafka: &BTreeMap<String, String>) -> Vec<String> {
    let addresses = [
        (Purpose::Grpc, Some(grpc)),
        (Purpose::Peer, config.known_host()),
        (Purpose::Http, config.http_listen.as_deref()),
    ];
    let hosts = addresses
        .into_iter()
        .filter_map(|(purpose, address)| Some((purpose, host(address?)?)));
    let consoles = config
        .http_hosts
        .iter()
        .map(|it| (Purpose::Http, it.as_str()));
    let encrypted = hosts
        .chain(consoles)
        .filter(|(purpose, _)| config.security.encrypts(*purpose));
    let endpoints = config.kafka_endpoints.iter().filter(|it| it.protocol.tls);
    let for_kafka = endpoints.filter_map(|it| host(kafka.get(&it.name)?));
    encrypted
        .map(|(_, host)| host)
        .chain(for_kafka)
        .map(Into::into)
        .collect()
}

fn host(address: &str) -> Option<&str> {
    Some(address.rsplit_once(':')?.0)
}

/// Follows the TLS files for as long as the node runs. `hosts` are those at which the node is reached over TLS.
pub async fn watch(tls: Arc<Tls>, hosts: Vec<String>, replication: Arc<Replication>) -> Infallible {
    let mut logged = HashMap::new();
    let report = move |state: TlsState| {
        measure(&state);
        for (name, problem) in problems(state, SystemTime::now()) {
            let Some((severity, text)) = problem else {
                replication.peers().health().clear(name);
                logged.remove(name);
                continue;
            };
            // The text counts the days, so an expiry is logged once a day.
            if logged.insert(name, text.clone()).as_ref() != Some(&text) {
                tracing::warn!("node {} {text}", replication.node());
            }
            replication.peers().health().raise(name, severity, text);
        }
    };
    tls.follow_files(hosts, report).await
}

fn measure(TlsState { expiry, fault }: &TlsState) {
    let seconds = |time: SystemTime| {
        time.duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs() as i64
    };
    METRICS.tls_node_expiry.set(seconds(expiry.node));
    METRICS.tls_ca_expiry.set(expiry.ca.map_or(0, seconds));
    METRICS.tls_files_unusable.set(fault.is_some().into());
}

fn problems(
    TlsState { expiry, fault }: TlsState,
    now: SystemTime,
) -> [(&'static str, Option<Problem>); 3] {
    let renew = "renew it with `millrace tls create`";
    let replace = "replace the CA, as docs/security.md shows";
    let unusable = |fault| {
        let text = format!(
            "cannot use its changed TLS files: {fault}; the earlier TLS files stay in use, so correct these before it restarts"
        );
        (Severity::Warning, text)
    };
    [
        (
            "tls.certificate",
            expiring("a certificate", expiry.node, now, renew),
        ),
        (
            "tls.ca",
            expiry
                .ca
                .and_then(|end| expiring("a CA certificate", end, now, replace)),
        ),
        ("tls.files", fault.map(unusable)),
    ]
}

fn expiring(thing: &str, end: SystemTime, now: SystemTime, remedy: &str) -> Option<Problem> {
    let (severity, tense) = match end.duration_since(now) {
        Ok(left) if left > NOTICE => return None,
        Ok(left) if left < 2 * DAY => (Severity::Warning, "expires within two days,".into()),
        Ok(left) => {
            let days = left.as_secs() / DAY.as_secs();
            (Severity::Warning, format!("expires in {days} days,"))
        }
        Err(_) => (Severity::Outage, "expired".into()),
    };
    let date = humantime::format_rfc3339_seconds(end.max(UNIX_EPOCH));
    Some((
        severity,
        format!("has {thing} that {tense} at {date}; {remedy}"),
    ))
}

//! What a node says of its own set-up and limits, for the cluster's status.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use millrace_pacing::next_tick;
use millrace_replication::{Health, Severity};
use millrace_security::Purpose;

use crate::config::Config;
use crate::kafka::Endpoint;
use crate::slots::Slots;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Tells of the settings that a client relies on at every node, and of a data folder that keeps nothing.
pub fn declare(config: &Config, health: &Health) {
    let security = &config.security;
    let choose = |is_so, yes: &str, no: &str| if is_so { yes } else { no }.to_owned();
    let size = |bytes: usize| format!("{} ({bytes})", ByteSize(bytes as u64));
    let settings = [
        (
            "TLS for gRPC (tls.cert.file, tls.listeners)",
            choose(security.encrypts(Purpose::Grpc), "on", "off"),
        ),
        (
            "logins (auth.admin.password.file)",
            choose(security.admin_password.is_some(), "on", "off"),
        ),
        ("max.request.bytes", size(config.max_request_bytes)),
        (
            "max.decompressed.bytes",
            size(config.broker.max_decompressed_bytes),
        ),
    ];
    let mut listeners = Vec::new();
    for Endpoint { name, protocol, .. } in &config.kafka_endpoints {
        let (listener, map) = (
            format!("the Kafka listener {name:?}"),
            "listener.security.protocol.map",
        );
        listeners.push((
            format!("TLS for {listener} (tls.cert.file, tls.listeners, {map})"),
            protocol.tls,
        ));
        // A node without logins disagrees on those already.
        if security.admin_password.is_some() {
            listeners.push((format!("SASL for {listener} ({map})"), protocol.sasl));
        }
    }
    let password = security.admin_password.as_ref();
    let secrets = password.map(|it| ("the password in auth.admin.password.file", it.fingerprint()));
    let listeners = listeners
        .iter()
        .map(|(name, is_on)| (name.as_str(), choose(*is_on, "on", "off")));
    health.declare(settings.into_iter().chain(listeners), secrets);

    if is_in_memory(&config.data_dir) {
        let text = format!(
            "keeps its data in memory, so nothing on it is durable: {} is on tmpfs or ramfs, which a reboot empties; put data.dir on a disk",
            config.data_dir.display()
        );
        health.raise("data.dir", Severity::Warning, text);
    }
}

/// Reports for as long as the node turns new clients away.
pub async fn watch_connections(clients: Slots, health: &Health) -> Infallible {
    loop {
        next_tick(WATCH_INTERVAL).await;
        match clients.exceeded() {
            Some(limit) => {
                let text = format!(
                    "has {limit} client connections, and refuses more; close some, or raise max.connections and `ulimit -n`"
                );
                health.raise("max.connections", Severity::Outage, text);
            }
            None => health.clear("max.connections"),
        }
    }
}

#[cfg(target_os = "linux")]
fn is_in_memory(dir: &Path) -> bool {
    // From statfs(2).
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    rustix::fs::statfs(dir).is_ok_and(|it| [TMPFS_MAGIC, RAMFS_MAGIC].contains(&(it.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &Path) -> bool {
    false
}

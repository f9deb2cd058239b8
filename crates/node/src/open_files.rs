//! Shares out the limit on open files. The store and the peers come first, and clients get what is left.

use anyhow::anyhow;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Config;

/// Standard streams, the two runtimes' own, name look-ups and certificate files.
const PROCESS_FILES: u64 = 20;
/// A listener's own, and a connection that it accepts only to close.
const FILES_PER_LISTENER: u64 = 2;
/// In each direction: four channels, and a fifth connection for calls or for one that is being replaced.
const FILES_PER_PEER: u64 = 5;
/// In each direction: the channels both ways between two peers whose own link is cut.
const RELAYED_FILES: u64 = 8;
const MAX_PEER_CONNECTIONS: u64 = 2048;
const MIN_CLIENT_CONNECTIONS: u64 = 16;

/// How many files and connections each part of a node may have open.
#[derive(Debug, PartialEq)]
pub struct OpenFiles {
    pub shrinking: u64,
    /// Connections from peers. As many again are reserved for connections to peers.
    pub peers: u64,
    /// Counted apart from the clients' connections, so that a node at its connection limit can still be monitored.
    pub http: u64,
    pub clients: u64,
}

/// What a node's settings ask for.
#[derive(Clone, Copy)]
struct Needs {
    listeners: u64,
    nodes: u64,
    max_connections: u64,
}

impl OpenFiles {
    /// Raises the limit as far as the process may, and fails if that is not enough.
    pub fn reserve(config: &Config) -> anyhow::Result<Self> {
        let needs = Needs {
            listeners: 3 + config.kafka_endpoints.len() as u64,
            nodes: config.peers.as_ref().map_or(0, |it| it.len() as u64).max(3),
            max_connections: config.max_connections.into(),
        };
        let limit = raise_limit();
        Self::within(limit, needs).ok_or_else(|| {
            let suffices = |limit: &u64| Self::within(*limit, needs).is_some();
            anyhow!(
                "this process may open {limit} files, and a node needs at least {}; raise `ulimit -n`, or LimitNOFILE under systemd",
                (limit..).find(suffices).unwrap_or(u64::MAX)
            )
        })
    }

    fn within(limit: u64, needs: Needs) -> Option<Self> {
        let shrinking = (limit / 16).min(64);
        let min_peers = FILES_PER_PEER * (needs.nodes - 1) + RELAYED_FILES;
        let peers = (limit / 8).min(MAX_PEER_CONNECTIONS).max(min_peers);
        let http = (limit / 16).clamp(8, 256);
        let own = PROCESS_FILES + FILES_PER_LISTENER * needs.listeners + millrace_store::OPEN_FILES;
        let left = limit.checked_sub(own + shrinking + 2 * peers + http)?;
        (left >= MIN_CLIENT_CONNECTIONS).then_some(Self {
            shrinking,
            peers,
            http,
            clients: left.min(limit / 2).min(needs.max_connections),
        })
    }
}

fn raise_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let raised = Rlimit {
        current: limit.maximum,
        ..limit
    };
    setrlimit(Resource::Nofile, raised)
        .map_or(limit.current, |()| limit.maximum)
        .unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_get_what_the_store_and_the_peers_leave() {
        let needs = Needs {
            listeners: 4,
            nodes: 3,
            max_connections: 10_000,
        };
        let clients = |limit| OpenFiles::within(limit, needs).map(|it| it.clients);
        assert_eq!(
            [40, 128, 1024, 65_536, u64::MAX].map(clients),
            [None, Some(16), Some(512), Some(10_000), Some(10_000)]
        );
    }
}

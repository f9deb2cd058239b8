//! Loopback ports that stay reserved for one cluster, even while its nodes are down.
//!
//! A cluster's ports are the default ones moved by an offset, as with `dev --port-offset`. They all lie below 32768, where
//! the kernel's ports for outgoing connections begin. Listening on one more port claims the offset against other
//! clusters, in this process or another.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};

use crate::wait::eventually;

/// How many nodes one claim has ports for.
pub const MAX_NODES: u16 = 5;
/// The default ports are 100 apart, which leaves room for 16 offsets. The next 16 start above the highest default.
const OFFSETS_PER_BAND: u16 = 16;
/// The band above these belongs to the Python suites; see `tests/interop/kafka/harness/ports.py`.
const BANDS: u16 = 5;

/// Each of a node's listeners, with its default port.
#[derive(Clone, Copy)]
pub enum Listener {
    /// For gRPC clients.
    Grpc = 7400,
    /// For other nodes.
    Peer = 7500,
    /// For the console, metrics and health checks.
    Http = 7600,
    /// For Kafka clients.
    Kafka = 9092,
}

impl Listener {
    /// The flags of `serve` that set them.
    pub const FLAGS: [(&str, Self); 4] = [
        ("--listen", Self::Grpc),
        ("--peer-listen", Self::Peer),
        ("--http-listen", Self::Http),
        ("--kafka-listen", Self::Kafka),
    ];
}

/// The ports of up to five nodes.
pub struct Ports {
    /// What is added to each default port.
    pub offset: u16,
    _claim: TcpListener,
}

impl Ports {
    /// Reserves unused ports until the value is dropped.
    pub async fn claim() -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(0);
        eventually("some ports are free", async || {
            let slot = NEXT.fetch_add(1, Ordering::Relaxed) % (BANDS * OFFSETS_PER_BAND);
            let offset = 12_000
                + slot / OFFSETS_PER_BAND * 2_000
                + slot % OFFSETS_PER_BAND * (MAX_NODES + 1);
            Self::at(offset).ok_or_else(|| format!("a listener at offset {offset}"))
        })
        .await
    }

    fn at(offset: u16) -> Option<Self> {
        let claim = TcpListener::bind((
            Ipv4Addr::LOCALHOST,
            Listener::Grpc as u16 + offset + MAX_NODES,
        ))
        .ok()?;
        let ports = Self {
            offset,
            _claim: claim,
        };
        ports.are_unused().then_some(ports)
    }

    /// The address of one of a node's listeners. Nodes count from 1.
    pub fn address(&self, node: u32, listener: Listener) -> SocketAddr {
        assert!((1..=MAX_NODES.into()).contains(&node));
        (
            Ipv4Addr::LOCALHOST,
            listener as u16 + self.offset + node as u16 - 1,
        )
            .into()
    }

    /// Whether nothing listens on any of the ports.
    pub fn are_unused(&self) -> bool {
        // Binding would be no test: a child that another thread is starting could hold on to the socket for a moment.
        (1..=MAX_NODES.into()).all(|node| {
            let refuses =
                |&(_, listener)| TcpStream::connect(self.address(node, listener)).is_err();
            Listener::FLAGS.iter().all(refuses)
        })
    }
}

//! What the nodes of a cluster on one machine need: addresses, and for a throwaway cluster, a smaller claim on the disk.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// Settings for a node whose folder is removed when it stops. They weaken no guarantee.
pub const THROWAWAY_SETTINGS: [(&str, &str); 1] = [("disk.reserve.bytes", "8MiB")];

/// Where a node listens.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    /// For gRPC clients.
    pub client: SocketAddr,
    /// For other nodes.
    pub peer: SocketAddr,
    /// For Kafka clients.
    pub kafka: SocketAddr,
    /// For the console and the metrics.
    pub http: SocketAddr,
}

impl Addresses {
    /// The settings that make each node of `all` listen at its addresses, and find the others. Ids count from 1.
    pub fn settings(all: &[Self]) -> impl Iterator<Item = Vec<(&'static str, String)>> {
        let numbered = || (1..).zip(all);
        let peers = Vec::from_iter(numbered().map(|(id, at)| format!("{id}={}", at.peer)));
        numbered().map(move |(id, at): (u32, _)| {
            vec![
                ("node.id", id.to_string()),
                ("listen", at.client.to_string()),
                ("peer.listen", at.peer.to_string()),
                ("kafka.listen", at.kafka.to_string()),
                ("http.listen", at.http.to_string()),
                ("peers", peers.join(",")),
            ]
        })
    }
}

/// Loopback ports that the system hands to nobody else until this is dropped, even while a node is down.
///
/// Each is bound with `SO_REUSEADDR` and never listened on, so a node can bind it too.
#[derive(Debug, Default)]
pub struct FreePorts(Vec<TcpSocket>);

impl FreePorts {
    /// Reserves the addresses of `nodes` more nodes.
    pub fn reserve(&mut self, nodes: usize) -> io::Result<Vec<Addresses>> {
        let addresses = |_| {
            Ok(Addresses {
                client: self.reserve_one()?,
                peer: self.reserve_one()?,
                kafka: self.reserve_one()?,
                http: self.reserve_one()?,
            })
        };
        (0..nodes).map(addresses).collect()
    }

    fn reserve_one(&mut self) -> io::Result<SocketAddr> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        self.0.push(socket);
        Ok(address)
    }
}

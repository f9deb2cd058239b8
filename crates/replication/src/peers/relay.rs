//! Goes round a link that is cut: a third node that reaches both ends passes the channels' bytes between them.
//!
//! The relay reads only the hello. The two ends check each other's hello and every checksum, as on a direct connection.

use std::io;
use std::sync::Arc;

use millrace_record::NodeId;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes, join};

use super::Peers;
use super::link::{Link, Route};
use super::opening::say_hello;
use crate::wire::Hello;

/// A relayed channel takes this much of the relay's memory in each direction.
const BUFFER_BYTES: usize = 64 << 10;

/// A peer that this node reaches directly, and whose last heartbeat says that it reaches `target` directly.
pub fn find(peers: &Peers, target: NodeId) -> Option<Arc<Link>> {
    let can_relay = |link: &&Arc<Link>| {
        link.route() == Route::Direct && link.routes.lock().get(&target) == Some(&Route::Direct)
    };
    let links = peers.links.borrow();
    fastrand::choice(Vec::from_iter(links.values().filter(can_relay))).cloned()
}

/// Passes `hello` on to the node that it names, and then all bytes both ways, while this node is connected to both.
pub async fn serve(
    peers: &Peers,
    mut hello: Hello,
    mut caller: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<()> {
    let ends = [
        member(peers, hello.from_node, &hello.from_incarnation),
        member(peers, hello.to_node, &hello.to_incarnation),
    ];
    let [Some(sender), Some(target)] = ends else {
        return Err(io::Error::other("it asked to be relayed for a stranger"));
    };
    let mut sender_connection = sender.connection.subscribe();
    let mut target_connection = target.connection.subscribe();
    if sender.route() == Route::Unreached || target.route() != Route::Direct {
        return Err(io::Error::other("this node does not reach both its ends"));
    }
    hello.is_for_relay = false;
    let relaying = async {
        let (input, mut output) = peers.gate.dial(&target.peer.address).await?;
        say_hello(&mut output, hello).await?;
        let mut called = join(input, output);
        copy_bidirectional_with_sizes(&mut caller, &mut called, BUFFER_BYTES, BUFFER_BYTES).await
    };
    // An end that falls silent closes no socket, so this node goes by its own heartbeats.
    tokio::select! {
        relayed = relaying => relayed.map(drop),
        _ = sender_connection.changed() => Ok(()),
        _ = target_connection.changed() => Ok(()),
    }
}

/// The link to a peer, if that peer has this data folder. Only the cluster's nodes know each other's incarnations.
fn member(peers: &Peers, node: u32, incarnation: &[u8]) -> Option<Arc<Link>> {
    let link = peers.link(NodeId(node))?;
    (link.peer.incarnation.as_bytes() == incarnation).then_some(link)
}

//! Offers a snapshot to a peer or fetches one from it, in pieces if the peer's release has them.

use millrace_record::NodeId;
use millrace_store::ReplicaId;

use super::Peers;
use super::pieces::{PATIENCE, assemble, whole};
use crate::wire::{Snapshot, reply, request};
use crate::{GroupError, Member};

/// The first version of the peer protocol that has pieces.
const FIRST_VERSION: u32 = 2;

fn has_pieces(peers: &Peers, node: NodeId) -> bool {
    let connection = peers.connection(node);
    connection.is_some_and(|connection| connection.version >= FIRST_VERSION)
}

/// The request that has a replica install a snapshot.
pub fn offer(peers: &Peers, to: Member, snapshot: Snapshot) -> Result<request::Body, GroupError> {
    if !has_pieces(peers, to.node) {
        return whole(snapshot, to.node).map(request::Body::Snapshot);
    }
    let first_piece = peers.loans.lend((to.node, to.replica), snapshot);
    Ok(request::Body::FirstPiece(first_piece))
}

/// The request for a replica's snapshot.
pub fn ask(peers: &Peers, from: NodeId) -> request::Body {
    match has_pieces(peers, from) {
        true => request::Body::FetchFirstPiece(true),
        false => request::Body::FetchSnapshot(true),
    }
}

/// Fetches the pieces that a snapshot from node `from` lacks.
pub async fn complete(peers: &Peers, from: NodeId, snapshot: Snapshot) -> Option<Snapshot> {
    // A loan belongs to the node, whichever of its replicas made it.
    let lender = Member {
        replica: ReplicaId::NODE,
        node: from,
    };
    let fetch = |wanted| async move {
        let request = request::Body::Piece(wanted);
        match peers.inquire(lender, request, PATIENCE).await? {
            reply::Body::Piece(piece) => Some(piece),
            _ => None,
        }
    };
    assemble(snapshot, fetch).await
}

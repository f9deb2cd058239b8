//! Sends a snapshot in pieces, so that its size has no limit and other calls on the channel pass between them.
//!
//! The sender puts the first piece in the message that announces the snapshot, and keeps the rest as a loan. The
//! receiver fetches the further pieces in order, and uses the snapshot only once it has the last.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::vec;

use bytes::Bytes;
use millrace_record::NodeId;
use millrace_store::ReplicaId;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::framing::MAX_MESSAGE_BYTES;
use crate::GroupError;
use crate::wire::{Pair, Piece, PieceWanted, Snapshot};

/// A piece takes no further key once it is this large.
const PIECE_BYTES: usize = 1 << 20;
/// How long each end waits for the other between pieces.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The borrowing node, and the replica that the snapshot's message was for. A new loan replaces the last with its key.
type Key = (NodeId, ReplicaId);

/// The pieces that other nodes have yet to fetch from this one.
#[derive(Default)]
pub struct Loans(Arc<Mutex<HashMap<Key, Loan>>>);

struct Loan {
    id: Bytes,
    next_piece: u32,
    rest: vec::IntoIter<Pair>,
    expiry: AbortOnDropHandle<()>,
}

impl Loans {
    /// Cuts a snapshot down to its first piece, and keeps the rest.
    pub fn lend(&self, key: Key, mut snapshot: Snapshot) -> Snapshot {
        let mut rest = std::mem::take(&mut snapshot.state).into_iter();
        snapshot.state = take_piece(&mut rest);
        if rest.len() > 0 {
            snapshot.loan = Bytes::copy_from_slice(Uuid::new_v4().as_bytes());
            let loan = Loan {
                id: snapshot.loan.clone(),
                next_piece: 1,
                rest,
                expiry: self.expire(key),
            };
            self.0.lock().insert(key, loan);
        }
        snapshot
    }

    /// A loan's next piece. Any other is refused, because a snapshot with a gap would pass for a whole one.
    pub fn piece(&self, wanted: &PieceWanted) -> Result<Piece, GroupError> {
        let mut loans = self.0.lock();
        let is_wanted = |loan: &Loan| loan.id == wanted.loan && loan.next_piece == wanted.number;
        let found = loans.iter_mut().find(|(_, loan)| is_wanted(loan));
        let (&key, loan) = found.ok_or(GroupError::Unavailable)?;
        let state = take_piece(&mut loan.rest);
        let is_last = loan.rest.len() == 0;
        if is_last {
            loans.remove(&key);
        } else {
            loan.next_piece += 1;
            loan.expiry = self.expire(key);
        }
        Ok(Piece { state, is_last })
    }

    fn expire(&self, key: Key) -> AbortOnDropHandle<()> {
        let loans = Arc::downgrade(&self.0);
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(PATIENCE).await;
            Weak::upgrade(&loans).and_then(|loans| loans.lock().remove(&key));
        }))
    }
}

fn take_piece(rest: &mut vec::IntoIter<Pair>) -> Vec<Pair> {
    let mut piece = Vec::new();
    let mut bytes = 0;
    while bytes < PIECE_BYTES
        && let Some(pair) = rest.next()
    {
        bytes += pair.encoded_len();
        piece.push(pair);
    }
    piece
}

/// Passes a snapshot for a node that takes it only whole, unless that node would drop the link over its size.
pub fn whole(snapshot: Snapshot, node: NodeId) -> Result<Snapshot, GroupError> {
    if snapshot.encoded_len() < MAX_MESSAGE_BYTES - PIECE_BYTES {
        return Ok(snapshot);
    }
    tracing::warn!(
        "a snapshot is too large for the release that node {node} runs; upgrade that node"
    );
    Err(GroupError::Unavailable)
}

/// Adds the further pieces to a snapshot, in order. Returns `None` if one cannot be fetched.
pub async fn assemble<F: Future<Output = Option<Piece>>>(
    mut snapshot: Snapshot,
    mut fetch: impl FnMut(PieceWanted) -> F,
) -> Option<Snapshot> {
    let loan = std::mem::take(&mut snapshot.loan);
    let mut number = 1;
    while !loan.is_empty() {
        let loan = loan.clone();
        let piece = fetch(PieceWanted { loan, number }).await?;
        snapshot.state.extend(piece.state);
        number += 1;
        if piece.is_last {
            tracing::info!("a snapshot has arrived in {number} pieces");
            break;
        }
    }
    Some(snapshot)
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    const KEY: Key = (NodeId(2), ReplicaId(7));

    /// Its values share their memory.
    fn snapshot(keys: u32, value_bytes: usize) -> Snapshot {
        let value = Bytes::from(vec![1; value_bytes]);
        let pair = |key: u32| Pair {
            key: Bytes::copy_from_slice(&key.to_be_bytes()),
            value: value.clone(),
        };
        Snapshot {
            state: (0..keys).map(pair).collect(),
            ..Snapshot::default()
        }
    }

    #[tokio::test]
    async fn a_snapshot_of_any_size_arrives_whole_in_small_messages() {
        let loans = Loans::default();
        for (keys, fits_one_message) in [(0, true), (1, true), (8, true), (9, true), (9_000, false)]
        {
            let sent = snapshot(keys, PIECE_BYTES / 8);
            assert_eq!(whole(sent.clone(), KEY.0).is_ok(), fits_one_message);
            let first = loans.lend(KEY, sent.clone());
            assert!(first.encoded_len() < 2 * PIECE_BYTES);
            let fetch = |wanted| {
                let piece = loans.piece(&wanted).unwrap();
                assert!(piece.encoded_len() < 2 * PIECE_BYTES);
                ready(Some(piece))
            };
            assert!(assemble(first, fetch).await == Some(sent));
            assert!(loans.0.lock().is_empty());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_next_piece_of_the_latest_loan_is_given_and_not_for_ever() {
        let loans = Loans::default();
        let [replaced, latest] = [(); 2].map(|()| loans.lend(KEY, snapshot(9, PIECE_BYTES)).loan);
        let gives = |loan: &Bytes, number| {
            let loan = loan.clone();
            loans.piece(&PieceWanted { loan, number }).is_ok()
        };
        assert!(!gives(&replaced, 1) && !gives(&latest, 2));
        for number in 1..4 {
            tokio::time::sleep(PATIENCE * 2 / 3).await;
            assert!(gives(&latest, number) && !gives(&latest, number));
        }
        tokio::time::sleep(2 * PATIENCE).await;
        assert!(!gives(&latest, 4));
    }
}

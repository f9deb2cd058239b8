//! Linearizable reads by Raft's ReadIndex: a leader has a majority confirm that it still leads, before it answers.
//!
//! Any replica may serve the committed records that it has. Every other answer is confirmed, with no lease or clock, so
//! a deposed leader cannot serve a stale read:
//!
//! 1. Leader A of term 5 is cut off. B and C elect B in term 6, which commits and acknowledges a write.
//! 2. A client starts a read at A, which still believes that it leads. A's own state lacks the write.
//! 3. A asks the voters only after the read has begun, and needs a majority that has seen no term after 5.
//! 4. Every majority includes a voter that elected B. That voter reports term 6 or is silent, and the read fails.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::ready;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use millrace_store::ReplicaId;
use openraft::ReadPolicy;
use openraft::raft::linearizable_read::LinearizerOption;
use tokio::time::timeout;

use super::{GroupError, Purpose, READ_TIMEOUT, Replica, Steady};
use crate::Member;
use crate::peers::{ChannelKind, Peers};
use crate::raft::{Metrics, Raft};
use crate::wire::{reply, request};

impl Replica {
    /// An index that this replica has applied, and that covers all that was committed before this call.
    pub(super) async fn confirm(&self) -> Result<u64, GroupError> {
        let hibernating = |steady: &Arc<Steady>, peers| match steady.as_leader() {
            Some(metrics) => Ok(confirm_hibernating(peers, metrics)),
            None => Err(peers),
        };
        let awake = |raft, _| confirm_awake(raft).map(Some);
        let confirming = async {
            let peers = self.peers.clone();
            let engine = &self.engine;
            match engine
                .call_either(Purpose::Routine, peers, awake, hibernating)
                .await?
            {
                Some(confirmed) => confirmed,
                // Only an instance can step down for a later term.
                None => self.call(confirm_awake).await,
            }
        };
        let confirmed = timeout(READ_TIMEOUT, confirming).await;
        confirmed.unwrap_or(Err(GroupError::Unavailable))
    }
}

async fn confirm_awake(raft: Arc<Raft>) -> Result<u64, GroupError> {
    let read_index = LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(READ_TIMEOUT);
    let read = raft.ensure_linearizable(read_index).await;
    Ok(read.map_err(|_| GroupError::Unavailable)?.index())
}

/// Raft's ReadIndex without an instance at either end. `None` if the voters do not confirm the leader.
///
/// This replica has applied an entry of its own term, and all that it has acknowledged or called committed. So only a
/// later leader could have shown more, and there has been no later leader if a majority has yet to see a later term.
async fn confirm_hibernating(
    peers: Arc<Peers>,
    metrics: Metrics,
) -> Option<Result<u64, GroupError>> {
    let term = metrics.current_term;
    let membership = metrics.membership_config.membership();
    let others = membership.voter_ids().filter(|&voter| voter != metrics.id);
    let asked = others.filter_map(|replica| {
        let node = *membership.get_node(&replica)?;
        let voter = Member { replica, node };
        let inquiry = request::Body::Inquire(true);
        let sent = peers.send(voter, ChannelKind::Control, inquiry).ok()?;
        Some(sent.map(move |reply| match reply {
            Ok(reply::Body::LogReport(log_report)) if !log_report.has_regressed => {
                Some((replica, log_report.term))
            }
            _ => None,
        }))
    });
    let answers = FuturesUnordered::from_iter(asked).filter_map(ready);
    let terms = stream::iter([(metrics.id, term)]).chain(answers);
    let is_confirmed = is_latest(term, membership.get_joint_config(), terms).await;
    is_confirmed.then_some(Ok(metrics.last_applied?.index))
}

/// Whether a majority of each set of voters shows no later term, before any voter shows one.
async fn is_latest(
    term: u64,
    voter_sets: &[BTreeSet<ReplicaId>],
    mut terms: impl Stream<Item = (ReplicaId, u64)> + Unpin,
) -> bool {
    let mut loyal = BTreeSet::new();
    for voters in voter_sets {
        while voters.intersection(&loyal).count() * 2 <= voters.len() {
            match terms.next().await {
                Some((voter, seen)) if seen <= term => loyal.insert(voter),
                _ => return false,
            };
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The leader's term is 5. `None` if it would wait for more answers.
    fn judge(voter_sets: &[[u64; 3]], answers: &[(u64, u64)], more: bool) -> Option<bool> {
        let voter_sets = Vec::from_iter(voter_sets.iter().map(|set| set.map(ReplicaId).into()));
        let answers = answers.iter().map(|&(id, term)| (ReplicaId(id), term));
        let terms = stream::iter(answers).chain(stream::pending().take(more.into()));
        is_latest(5, &voter_sets, terms).now_or_never()
    }

    #[test]
    fn a_hibernating_leader_needs_a_majority_of_each_set_of_voters_without_a_later_term() {
        let (plain, joint) = (&[[1, 2, 3]], &[[1, 2, 3], [1, 4, 5]]);
        assert_eq!(judge(plain, &[(1, 5), (3, 4)], true), Some(true));
        assert_eq!(judge(plain, &[(1, 5), (2, 6)], true), Some(false));
        assert_eq!(judge(plain, &[(1, 5), (9, 5)], true), None);
        assert_eq!(judge(plain, &[(1, 5)], false), Some(false));
        assert_eq!(judge(joint, &[(1, 5), (2, 5), (3, 5)], true), None);
        assert_eq!(judge(joint, &[(1, 5), (4, 5), (2, 5)], true), Some(true));
    }
}

//! How a leader makes sure that it still leads, before an answer that must be current.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use openraft::raft::linearizable_read::LinearizerOption;
use openraft::{ReadPolicy, ServerState};
use tokio::time::timeout;

use super::{GroupError, READ_TIMEOUT, Replica};
use crate::Member;
use crate::peers::LaneKind;
use crate::raft::entry_id;
use crate::wire::{reply, request};

impl Replica {
    /// An index that it has applied, and that covers all that was committed before this call.
    pub(super) async fn confirm(&self) -> Result<u64, GroupError> {
        let confirming = async {
            if let Some(index) = self.confirm_at_rest().await {
                return Ok(index);
            }
            let read_index =
                LinearizerOption::from(ReadPolicy::ReadIndex).with_wait_timeout(READ_TIMEOUT);
            let read = self.call(|raft| async move { raft.ensure_linearizable(read_index).await });
            Ok(read.await?.index())
        };
        let confirmed = timeout(READ_TIMEOUT, confirming).await;
        confirmed.unwrap_or(Err(GroupError::Unavailable))
    }

    /// Raft's ReadIndex without an instance at either end, so that watching end offsets keeps no partition awake.
    ///
    /// It has applied its whole log, which ends in its own term. So only a later leader could have committed more, and
    /// there has been none if a majority has yet to see a later term.
    async fn confirm_at_rest(&self) -> Option<u64> {
        let (metrics, log) = (self.engine.resting()?, self.peers.store.log(self.id));
        let (term, applied) = (metrics.current_term, entry_id(metrics.last_applied?));
        let is_as_it_led = metrics.state == ServerState::Leader
            && (log.vote?.term, applied.term, log.last?) == (term, term, applied);
        is_as_it_led.then_some(())?;

        let membership = metrics.membership_config.membership();
        let others = membership.voter_ids().filter(|&voter| voter != self.id);
        let asked = others.filter_map(|replica| {
            let (node, inquiry) = (
                *membership.get_node(&replica)?,
                request::Body::Inquire(true),
            );
            let sent = self
                .peers
                .send(Member { replica, node }, LaneKind::Control, inquiry);
            sent.ok().map(|reply| async move { (replica, reply.await) })
        });
        let (mut replies, mut loyal) = (
            FuturesUnordered::from_iter(asked),
            BTreeSet::from([self.id]),
        );
        for voters in membership.get_joint_config() {
            while voters.intersection(&loyal).count() * 2 <= voters.len() {
                if let (replica, Ok(reply::Body::Standing(standing))) = replies.next().await? {
                    (standing.term <= term).then(|| loyal.insert(replica))?;
                }
            }
        }
        Some(applied.index)
    }
}

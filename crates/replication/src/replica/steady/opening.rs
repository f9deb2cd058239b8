//! Opens a replica without an instance, from what the store holds of it.

use std::io;

use openraft::ServerState;

use crate::raft::{LogStore, Machine, Metrics, Vote, log_id};
use crate::wire;

/// What an instance would report of a new replica that no leader has called yet. `None` for any other.
pub fn blank_metrics(log: &LogStore, machine: &Machine) -> Option<Metrics> {
    let stored = log.store.log(log.replica);
    let is_blank =
        stored.last.is_none() && stored.vote.is_none() && machine.last_applied().is_none();
    is_blank.then(|| Metrics {
        state: ServerState::Learner,
        ..Metrics::new_initial(log.replica)
    })
}

/// What an instance would report of a replica that has applied its whole log. `None` if entries are left to apply.
pub async fn stored_metrics(log: &LogStore, machine: &mut Machine) -> io::Result<Option<Metrics>> {
    let stored = log.store.log(log.replica);
    let Some(last) = stored.last.map(log_id) else {
        return Ok(None);
    };
    // No leader replaces the founding entry, because every log of the Raft group begins with the same.
    if last.index == 0 && machine.last_applied().is_none() {
        machine.apply_run(log.read_to_apply(0..1).await?)?;
    }
    let mut metrics = Metrics::new_initial(log.replica);
    if let Some(vote) = stored.vote {
        metrics.vote = Vote::from(wire::Vote::from(vote));
        // A restarted leader may have lost entries that it has sent, and must not go on in its term.
        metrics.vote.committed &= vote.candidate != log.replica.0;
    }
    metrics.current_term = metrics.vote.leader_id.term;
    if machine.last_applied() != Some(last) || metrics.current_term < last.leader_id.term {
        return Ok(None);
    }
    let membership = machine.membership().clone();
    metrics.state = ServerState::Follower;
    metrics.last_log_index = Some(last.index);
    metrics.last_applied = Some(last);
    metrics.local_committed = Some(last);
    metrics.cluster_committed = Some(last);
    metrics.committed_membership_config = membership.clone();
    metrics.membership_config = membership;
    Ok(Some(metrics))
}

//! A shard as any node reaches it, whether or not that node leads it or holds a replica.

use std::sync::Arc;

use bytes::Bytes;
use millrace_replication::{GroupError, GroupId, Replication};
use prost::Message;

use crate::wire::{Command, Outcome, Question, Reply, Transact, command, question, transact};

/// The most groups in one shard.
const MAX_GROUPS: u32 = 10_000;

impl Command {
    /// A command for the group of this name.
    pub fn about(group: &str, kind: command::Kind) -> Self {
        Self {
            group: group.into(),
            max_groups: MAX_GROUPS,
            time_ms: 0,
            kind: Some(kind),
        }
    }
}

impl command::Kind {
    /// A step of a transactional id, which a leader takes by itself, and which so does not count as a use of the id.
    pub fn upkeep(step: transact::Step) -> Self {
        Self::Transact(Transact {
            step: Some(step),
            ..Transact::default()
        })
    }
}

/// A handle for sending commands and questions to one shard.
#[derive(Clone)]
pub struct Shard {
    replication: Arc<Replication>,
    id: GroupId,
}

impl Shard {
    /// The shard that the Raft group `id` replicates.
    pub fn new(replication: Arc<Replication>, id: GroupId) -> Self {
        Self { replication, id }
    }

    /// The command that a shard applies in place of those that it has lost. It is from level 4 on.
    pub fn resumption() -> Bytes {
        let resume = command::Kind::upkeep(transact::Step::Resume(true));
        Command::about("", resume).encode_to_vec().into()
    }

    /// Resolves once a majority has fsynced the command, and the leader has applied it.
    pub async fn propose(&self, command: &Command) -> Result<Outcome, GroupError> {
        let command = millrace_replication::Command {
            head: command.encode_to_vec().into(),
            ..Default::default()
        };
        let answer = self.replication.propose(self.id, command).await?;
        Outcome::decode(answer.body).map_err(|_| GroupError::Unknown)
    }

    /// Asks the leader. A view, a description or a list is linearizable (ReadIndex): it reflects every command
    /// acknowledged before this call.
    pub async fn ask(&self, group: &str, kind: question::Kind) -> Result<Reply, GroupError> {
        let confirmed = match &kind {
            question::Kind::Watch(_) | question::Kind::Broken(_) | question::Kind::Call(_) => false,
            // Where an epoch has one transaction, a stale answer names it too, and the partition knows if it has ended.
            question::Kind::Settle(settle) => {
                settle.enlist.as_ref().is_some_and(|it| it.only_checks)
            }
            _ => true,
        };
        self.query(group, kind, confirmed).await
    }

    /// Like [`ask`](Self::ask), but without the ReadIndex. The reply is for display, and may be a moment old.
    pub async fn glance(&self, group: &str, kind: question::Kind) -> Result<Reply, GroupError> {
        self.query(group, kind, false).await
    }

    async fn query(
        &self,
        group: &str,
        kind: question::Kind,
        confirmed: bool,
    ) -> Result<Reply, GroupError> {
        let question = Question {
            group: group.into(),
            kind: Some(kind),
        };
        let question = question.encode_to_vec().into();
        let reply = self.replication.query_leader(self.id, question, confirmed);
        Reply::decode(reply.await?).map_err(|_| GroupError::Unavailable)
    }
}

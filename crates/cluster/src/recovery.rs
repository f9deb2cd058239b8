//! What `cluster recover` does once it is allowed: it gives up nodes, and restarts each Raft group that has no
//! majority.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use millrace_error::Error;
use millrace_record::NodeId;
use millrace_replication::{GroupId, GroupPlan, GroupRecovery, Loss, Resumption};
use prost::Message;

use crate::Freshness::Current;
use crate::dialer::Dialer;
use crate::metadata::unconfirmed;
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{AbandonNodes, Command, Contact, NodeRecord, ReplaceNode};
use crate::{Catalog, Feature, MetadataClient, Topic};

/// How long the replicas that replace lost ones may take to be planned and opened.
const REVIVAL: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(100);
pub const CONCURRENT_REVIVALS: usize = 64;

/// A partition that goes on from a copy which may lack records.
pub struct PartitionLoss<'a> {
    /// The partition's topic.
    pub topic: &'a Topic,
    /// The partition's number.
    pub partition: u32,
    /// What the copy may lack.
    pub loss: Loss,
    /// Every producer so far has an id below this.
    pub next_producer_id: i64,
    /// Whether every node knows the commands of level 4.
    pub is_at_level_4: bool,
}

/// A Raft group that goes on from a copy which may lack commands.
pub enum Lost<'a> {
    /// The Raft group of a partition.
    Partition(PartitionLoss<'a>),
    /// The Raft group of a shard of the coordinator, from level 4 on.
    Shard,
}

/// Makes the command that such a Raft group applies in place of what is lost.
pub type Resume = fn(Lost<'_>) -> Bytes;

/// The command that a Raft group applies in place of what is lost, if the group needs one.
pub fn resumption(state: &State, group: GroupId, loss: Loss, resume: Resume) -> Option<Bytes> {
    let is_at_level_4 = state.supports(Feature::Level4);
    if state.shards.iter().any(|it| it.id == group) {
        return is_at_level_4.then(|| resume(Lost::Shard));
    }
    let &(topic, partition) = state.groups.get(&group)?;
    Some(resume(Lost::Partition(PartitionLoss {
        topic: state.topic(topic)?,
        partition,
        loss,
        next_producer_id: state.producer_ids().end,
        is_at_level_4,
    })))
}

/// What a recovery has done. Make up for any loss, and then [finish](crate::NodeAdmin::finish_recovery) the recovery.
pub struct Recovered {
    /// How many Raft groups the recovery has restarted.
    pub restarted: u32,
    /// The recovery has restarted some Raft groups, or an earlier recovery that was never finished may have.
    pub may_lack_records: bool,
}

pub struct Recovery<'a> {
    pub metadata: &'a MetadataClient,
    pub dialer: &'a Dialer,
    pub catalog: &'a Catalog,
    pub resume: Resume,
}

impl Recovery<'_> {
    /// Gives up the folders that the `lost` nodes had.
    pub async fn run(&self, mut lost: BTreeMap<u32, Contact>) -> Result<Recovered, Error> {
        let metadata = self.metadata;
        let has_lost_any = !lost.is_empty();
        let returning = join_all(lost.iter().map(|(&id, it)| self.returning(id, it))).await;
        let returning = Vec::from_iter(returning.into_iter().flatten());
        lost.retain(|id, _| returning.iter().all(|it| it.id != *id));
        let nodes = lost.into_iter().map(|(id, it)| (id, it.incarnation));
        let abandon = Kind::AbandonNodes(AbandonNodes {
            nodes: nodes.collect(),
        });
        let kind = Some(abandon.clone());
        let first = Resumption::Always(Command { kind }.encode_to_vec().into());
        let revived = self.revive(&self.catalog.plan(), first).await;
        let mut revived = u32::from(revived.ok_or_else(unconfirmed)?);
        let deadline = Instant::now() + REVIVAL;
        // The other survivors follow again only once the new leader has added them.
        while metadata.catalog(Current).await.is_err() {
            pause_until(deadline).await?;
        }
        let was_cut_short = self.catalog.state.read().counters.is_recovering;
        set_recovering(metadata, true).await?;
        if revived == 0 && has_lost_any {
            metadata.change(abandon).await?;
        }
        for record in returning {
            metadata.change(admission_of(metadata, record)).await?;
        }
        let mut left = Vec::from_iter(self.catalog.state.read().plans().map(|plan| plan.id));
        while !left.is_empty() {
            let attempts = Vec::from_iter(left.drain(..).map(|id| self.revive_group(id)));
            let attempts = stream::iter(attempts).buffer_unordered(CONCURRENT_REVIVALS);
            for (id, done) in attempts.collect::<Vec<_>>().await {
                revived += u32::from(done == Some(true));
                left.extend(done.is_none().then_some(id));
            }
            if !left.is_empty() {
                pause_until(deadline).await?;
            }
        }
        Ok(Recovered {
            restarted: revived,
            may_lack_records: revived > 0 || was_cut_short,
        })
    }

    /// A lost node that has set its folder aside and waits to be let in. The node keeps its place, so that it can
    /// salvage the partitions that only it had.
    async fn returning(&self, id: u32, known: &Contact) -> Option<NodeRecord> {
        self.metadata.supports(Feature::Level4).then_some(())?;
        let answer = self.dialer.probe(&known.peer_address).await;
        let waiting = answer.filter(|it| it.node == id && it.has_set_aside)?;
        waiting.founding.is_none().then(|| NodeRecord {
            id,
            incarnation: waiting.incarnation,
            peer_address: known.peer_address.clone(),
            max_level: self.catalog.state.read().counters.level,
            ..NodeRecord::default()
        })
    }

    async fn revive_group(&self, id: GroupId) -> (GroupId, Option<bool>) {
        let replication = &self.metadata.replication;
        let plan = self.catalog.state.read().plan(id).cloned();
        let resume = |loss| resumption(&self.catalog.state.read(), id, loss, self.resume);
        let done = match plan {
            // A Raft group that has lost no replica needs nothing, unless its only replica has damaged entries.
            Some(plan) if plan.moving.is_none() => {
                Some(match (&plan.members[..], resume(Loss::Entry)) {
                    (&[only], Some(command)) if self.metadata.supports(Feature::Level4) => {
                        GroupRecovery(replication).fill(only, command).await
                    }
                    _ => false,
                })
            }
            Some(plan) if plan.holders().all(|it| replication.is_up(it.node)) => {
                self.revive(&plan, Resumption::AfterLoss(&resume)).await
            }
            Some(_) => None,
            None => Some(false),
        };
        (id, done)
    }

    /// Restarts a Raft group. Returns whether the group needed that, or `None` if that is not known.
    async fn revive(&self, plan: &GroupPlan, resumption: Resumption<'_>) -> Option<bool> {
        let replication = &self.metadata.replication;
        let rewinds = self.metadata.supports(Feature::Level4);
        let survivors = Vec::from_iter(plan.holders().filter(|it| replication.is_up(it.node)));
        let recovery = GroupRecovery(replication);
        let reviving = recovery.revive(plan, &survivors, resumption, rewinds);
        reviving.await.ok()
    }
}

async fn pause_until(deadline: Instant) -> Result<(), Error> {
    tokio::time::sleep(PAUSE).await;
    (Instant::now() < deadline)
        .then_some(())
        .ok_or_else(unconfirmed)
}

pub async fn set_recovering(metadata: &MetadataClient, is_recovering: bool) -> Result<(), Error> {
    if metadata.supports(Feature::Level4) {
        metadata.change(Kind::SetRecovering(is_recovering)).await?;
    }
    Ok(())
}

/// The command that lets a node in.
pub fn admission_of(metadata: &MetadataClient, record: NodeRecord) -> Kind {
    if !metadata.supports(Feature::Level4) {
        return Kind::AdmitNode(record);
    }
    let seen = metadata.replication.peers().last_seen(NodeId(record.id));
    let node = Some(record);
    let seen = seen.to_vec();
    Kind::ReplaceNode(ReplaceNode { node, seen })
}

//! Deletes the groups that nobody uses, on the node that leads their shard.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use millrace_cluster::{Catalog, Feature};
use millrace_coordinator::ShardReplica;
use millrace_coordinator::wire::{Command, Delete, Description, Partition, Refusal, command};
use millrace_pacing::next_tick;
use millrace_record::Offset;
use millrace_replication::GroupPlan;

use super::GroupController;

const INTERVAL: Duration = Duration::from_secs(10);
/// How long a group may have neither members nor offsets.
const VACANCY: Duration = Duration::from_secs(600);
/// The most groups that one shard loses in one pass.
const DELETED_AT_ONCE: usize = 1000;

impl GroupController {
    /// Runs for as long as the node does. What fails is done in a later pass.
    pub(super) async fn expire_groups(&self, catalog: &Catalog) -> Infallible {
        loop {
            next_tick(INTERVAL.min(self.group_retention)).await;
            let mut pass = Expiry {
                controller: self,
                catalog,
                starts: HashMap::new(),
            };
            for plan in catalog.shards() {
                if self.router.leads(&plan) && self.metadata.supports(Feature::Level4) {
                    pass.sweep(&plan).await;
                }
            }
        }
    }
}

/// One pass over the shards.
struct Expiry<'a> {
    controller: &'a GroupController,
    catalog: &'a Catalog,
    /// The first offset of each partition that has been asked, if it answered.
    starts: HashMap<Partition, Option<Offset>>,
}

impl Expiry<'_> {
    async fn sweep(&mut self, plan: &GroupPlan) {
        let replication = &self.controller.replication;
        let Some(replica) = replication.replicas().machine::<ShardReplica>(plan.id) else {
            return;
        };
        let retention = self.controller.group_retention;
        let offsets_ms = replication.clock().ago(retention);
        let vacant_ms = replication.clock().ago(retention.min(VACANCY));
        let mut deletions = Vec::new();
        for group in replica.idle_groups(offsets_ms, vacant_ms) {
            if deletions.len() == DELETED_AT_ONCE {
                break;
            }
            if !self.has_kept_offset(&group).await {
                let only_vacant = group.offsets.is_empty() && group.negative_offsets.is_empty();
                let delete = Delete {
                    only_vacant,
                    idle_before_ms: Some(if only_vacant { vacant_ms } else { offsets_ms }),
                };
                deletions.push(Command::about(&group.name, command::Kind::Delete(delete)));
            }
        }
        let shard = self.controller.shards.shard(plan);
        let outcomes = join_all(deletions.iter().map(|command| shard.propose(command))).await;
        for (command, outcome) in deletions.iter().zip(outcomes) {
            if outcome.is_ok_and(|it| it.refusal() == Refusal::None) {
                let name = &command.group;
                tracing::info!(
                    "group {name:?} is deleted: it was idle, and had no offset that its topics keep"
                );
            }
        }
    }

    /// Whether the group could resume from one of its offsets. A partition that does not answer counts as a yes.
    async fn has_kept_offset(&mut self, group: &Description) -> bool {
        for offset in &group.offsets {
            let partition = offset.partition.unwrap_or_default();
            if !self.starts.contains_key(&partition) {
                let start = self.find_start(group, partition).await;
                self.starts.insert(partition, start);
            }
            if self.starts[&partition].is_none_or(|start| offset.offset >= start) {
                return true;
            }
        }
        false
    }

    /// Wakes no hibernating partition. A stale start is too low, which only keeps a group for longer.
    async fn find_start(&self, group: &Description, partition: Partition) -> Option<Offset> {
        let mut topics = group.topics.iter();
        let known = topics.find(|it| it.serial == partition.topic)?;
        let topic = self.catalog.resolve(&known.name, known.serial).found()?;
        let plan = topic.partitions.get(partition.index as usize)?;
        let partition = self.controller.partitions.partition(plan);
        Some(partition.look(false).await.ok()?.start)
    }
}

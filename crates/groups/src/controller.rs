//! A shard leader's background work: expiring members and transactions, and telling groups of changes to their topics.

mod expiry;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use millrace_cluster::{Catalog, Feature, LeaderRouter, MetadataClient, Resolved};
use millrace_coordinator::{ShardReplica, TICK};
use millrace_metrics::METRICS;
use millrace_pacing::next_tick;
use millrace_replication::{GroupPlan, Replication};
use millrace_topics::Partitions;

use crate::{Shards, fact};

/// Expires members, groups and transactions in the shards that this node leads.
#[allow(missing_docs, reason = "the types say it")]
pub struct GroupController {
    pub metadata: Arc<MetadataClient>,
    pub router: Arc<LeaderRouter>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
    pub group_retention: Duration,
}

impl GroupController {
    /// Controls the shards that this node leads, for as long as the node runs.
    pub async fn run(self) -> Infallible {
        let catalog = self.metadata.joined().await;
        let shards = catalog.shards();
        let controls = join_all(shards.iter().map(|plan| self.control(plan, catalog)));
        join(controls, self.expire_groups(catalog)).await.1
    }

    async fn control(&self, plan: &GroupPlan, catalog: &Catalog) {
        let replication = &self.replication;
        let shard = self.shards.shard(plan);
        // The term, and the version of the metadata, in which the groups were last up to date.
        let mut compared = None;
        // This shard's part of the gauge.
        let mut counted = 0;
        loop {
            next_tick(TICK).await;
            let replica = replication.replicas().machine::<ShardReplica>(plan.id);
            let leader = self.router.leadership(plan);
            let led = replica.as_ref().filter(|_| leader.is_some());
            let groups = led.map_or(0, |it| it.group_count() as i64);
            METRICS.groups.add(groups - counted);
            counted = groups;
            let Some(replica) = replica else {
                continue;
            };
            let Some(leader) = leader else {
                replica.stand_by();
                continue;
            };
            let Ok(stamp) = replication.clock().stamp() else {
                continue;
            };
            let mut commands = replica.expiries(leader.term);
            for expiry in &mut commands {
                expiry.time_ms = self.shards.command_time_ms(stamp);
            }
            commands.extend(replica.overdue());
            let present = Some((leader.term, catalog.version()));
            if replica.wants_news() || compared != present {
                let look_up = |name: &str| catalog.topic(name).map(|topic| fact(&topic));
                let is_deleted =
                    |name: &str, serial| matches!(catalog.resolve(name, serial), Resolved::Deleted);
                commands.extend(replica.news(look_up, is_deleted));
            }
            if self.metadata.supports(Feature::Level4) {
                commands.extend(replica.waits(leader.term));
            }
            let outcomes = join_all(commands.iter().map(|command| shard.propose(command))).await;
            compared = present.filter(|_| outcomes.iter().all(Result::is_ok));
        }
    }
}

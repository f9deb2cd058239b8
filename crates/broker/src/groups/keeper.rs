//! What a shard's leader does unasked: it expires members and transactions, and tells groups of changes to their topics.

use std::convert::Infallible;

use futures_util::future::join_all;
use millrace_cluster::Catalog;
use millrace_coordinator::{ShardReplica, TICK};
use millrace_replication::{GroupPlan, next_tick};

use super::fact;
use crate::{Broker, Error};

impl Broker {
    /// Keeps the shards that this node leads, for as long as it runs.
    pub async fn keep_groups(&self) -> Result<Infallible, Error> {
        self.cluster.joined().await;
        let catalog = self.cluster.catalog().await?;
        let shards = catalog.shards();
        join_all(shards.iter().map(|plan| self.keep(plan, catalog))).await;
        std::future::pending().await
    }

    async fn keep(&self, plan: &GroupPlan, catalog: Catalog<'_>) {
        let (replication, shard) = (self.cluster.replication(), self.shard(plan));
        // The term, and the version of the metadata, in which the groups were last up to date.
        let mut compared = None;
        loop {
            next_tick(TICK).await;
            let Some(replica) = replication.machine::<ShardReplica>(plan.id) else {
                continue;
            };
            let leader = replication.leader(plan.id);
            let Some(leader) = leader.filter(|it| it.member.node == replication.node()) else {
                replica.stand_by();
                continue;
            };
            let mut commands = replica.expiries(leader.term);
            commands.extend(replica.overdue());
            let present = Some((leader.term, catalog.version()));
            if replica.wants_news() || compared != present {
                let look_up = |name: &str| catalog.topic(name).map(|topic| fact(&topic));
                commands.extend(replica.news(catalog.next_serial(), look_up));
            }
            let outcomes = join_all(commands.iter().map(|command| shard.propose(command))).await;
            compared = present.filter(|_| outcomes.iter().all(Result::is_ok));
        }
    }
}

//! The rights that running transactions and looking at them need.

use std::sync::Arc;
use std::time::Duration;

use millrace_record::NodeId;

use super::Access;
use crate::groups::{Failure, GroupOffset, TopicPartition, matcher};
use crate::transactions::{Committer, Holder, Holdup, Opener, Origin, Protocol, Transaction};
use crate::{Error, Resource, Right, Topic};

impl Access {
    pub(super) fn on_transaction(&self, right: Right, id: &str) -> Result<(), Error> {
        self.require(right, Resource::Transaction, id)
    }

    /// Gives a transactional id to a producer, and aborts any transaction that it has open.
    pub async fn init_producer(
        &self,
        id: &str,
        opener: Opener,
        timeout: Duration,
    ) -> Result<Holder, Error> {
        self.on_transaction(Right::Write, id)?;
        self.broker.init_producer(id, opener, timeout).await
    }

    /// Adds partitions, or a group, to a transaction ahead of their use, for a producer whose epochs outlast transactions.
    pub async fn declare(
        &self,
        holder: &Holder,
        origin: &Origin,
        partitions: &[TopicPartition],
        group: Option<&str>,
    ) -> Result<(), Error> {
        self.on_transaction(Right::Write, &holder.transactional_id)?;
        partitions
            .iter()
            .try_for_each(|it| self.on_topic(Right::Write, &it.topic.name))?;
        group
            .iter()
            .try_for_each(|group| self.may_commit(group, &[]))?;
        self.broker.declare(holder, origin, partitions, group).await
    }

    /// Stores a group's offsets, all or none, to take effect if the transaction commits.
    pub async fn send_offsets(
        &self,
        holder: &Holder,
        protocol: &Protocol,
        group: &str,
        committer: Committer,
        offsets: &[GroupOffset],
    ) -> Result<(), Failure> {
        self.on_transaction(Right::Write, &holder.transactional_id)?;
        self.may_commit(group, offsets)?;
        self.broker
            .send_offsets(holder, protocol, group, committer, offsets)
            .await
    }

    /// Commits or aborts, and returns what the producer goes on as. It then waits up to `patience` for the markers.
    pub async fn end_transaction(
        &self,
        holder: &Holder,
        protocol: &Protocol,
        commits: bool,
        patience: Duration,
    ) -> Result<Holder, Error> {
        self.on_transaction(Right::Write, &holder.transactional_id)?;
        self.broker
            .end_transaction(holder, protocol, commits, patience)
            .await
    }

    /// Aborts an id's open transaction as its timeout would, and returns whether it had one.
    pub async fn abort_transaction(&self, id: &str) -> Result<bool, Error> {
        self.on_transaction(Right::Write, id)?;
        self.broker.abort_transaction(id).await
    }

    /// Looks up a topic in which a transaction is to be aborted, for which the caller needs no right on the topic.
    pub async fn topic_to_abort_in(&self, name: &str) -> Result<Arc<Topic>, Error> {
        self.require(Right::Alter, Resource::Cluster, "")?;
        Ok(self.broker.cluster.topic(name, |_| true).await?)
    }

    /// Aborts the whole transaction that a producer, given by id and epoch, has open in a partition.
    pub async fn abort_in_partition(
        &self,
        topic: &Topic,
        partition: u32,
        producer: (i64, i16),
    ) -> Result<(), Error> {
        self.require(Right::Alter, Resource::Cluster, "")?;
        self.broker
            .abort_in_partition(topic, partition, producer)
            .await
    }

    /// The node that leads a transactional id's shard.
    pub async fn transaction_coordinator(&self, id: &str) -> Result<NodeId, Error> {
        self.on_transaction(Right::Describe, id)?;
        self.broker.route_of_id(id).await?.leader().await
    }

    /// A transactional id, with those of its partitions and groups that the caller has a right on.
    pub async fn transaction(&self, id: &str) -> Result<Transaction, Error> {
        self.on_transaction(Right::Describe, id)?;
        Ok(self.screen(self.broker.transaction(id).await?))
    }

    /// What a transaction keeps from readers in each of its partitions. It waits for no election.
    pub async fn holdups(&self, transaction: &Transaction) -> Result<Vec<Holdup>, Error> {
        self.on_transaction(Right::Describe, &transaction.holder.transactional_id)?;
        self.broker.holdups(transaction).await
    }

    /// Up to `limit` of the ids that the caller has a right on, after `after`, in order.
    pub async fn transactions(
        &self,
        after: &str,
        limit: usize,
        only_unfinished: bool,
    ) -> Result<Vec<Transaction>, Error> {
        self.require_login()?;
        let shards = self.broker.cluster.catalog().await?.shards();
        let (mut seen, mut after) = (Vec::new(), Some(after.to_owned()));
        while let Some(start) = after.filter(|_| seen.len() < limit) {
            let page = self
                .broker
                .transactions(&shards, &start, limit, only_unfinished)
                .await?;
            after = page
                .get(limit - 1)
                .map(|last| last.holder.transactional_id.clone());
            seen.extend(self.screen_all(page));
        }
        seen.truncate(limit);
        Ok(seen)
    }

    /// Those of them that match a pattern, in the shards that this node leads. It fails while any shard has no leader.
    pub async fn transactions_led_here(
        &self,
        pattern: Option<&str>,
    ) -> Result<Vec<Transaction>, Error> {
        self.require_login()?;
        let (matcher, shards) = (matcher(pattern)?, self.broker.shards_led_here().await?);
        let mut seen = Vec::new();
        for it in self.screen_all(
            self.broker
                .transactions(&shards, "", u32::MAX as usize, false)
                .await?,
        ) {
            seen.extend(
                matcher
                    .as_ref()
                    .is_none_or(|matcher| matcher.is_match(&it.holder.transactional_id))
                    .then_some(it),
            );
            tokio::task::consume_budget().await;
        }
        Ok(seen)
    }

    fn screen_all(&self, all: Vec<Transaction>) -> impl Iterator<Item = Transaction> {
        let seen = all.into_iter().filter(|it| {
            self.may(
                Right::Describe,
                Resource::Transaction,
                &it.holder.transactional_id,
            )
        });
        seen.map(|it| self.screen(it))
    }

    fn screen(&self, mut transaction: Transaction) -> Transaction {
        transaction.shares.retain(|it| self.sees_topic(&it.name));
        transaction.groups.retain(|it| self.sees_group(it));
        transaction
    }
}

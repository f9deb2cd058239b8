//! The rights needed to run transactions and to look at them.

use std::sync::Arc;
use std::time::Duration;

use millrace_auth::Principal;
use millrace_cluster::Freshness::Trusted;
use millrace_cluster::Right::{Alter, Describe, Write};
use millrace_cluster::{MetadataClient, Resource, Topic};
use millrace_error::Error;
use millrace_groups::{Listing, Shards, check_label, matcher};
use millrace_record::NodeId;
use millrace_transactions::{TransactionAdmin, Transactions};

use super::groups::may_commit;
use crate::groups::{Failure, GroupOffset, TopicPartition};
use crate::transactions::{
    Committer, Holder, Holdup, Opener, Origin, Transaction, TransactionProtocol,
};

/// What one caller can do with transactions.
#[derive(Clone, Copy)]
pub struct TransactionsApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) metadata: &'a MetadataClient,
    pub(super) shards: &'a Shards,
    pub(super) producers: &'a Transactions,
    pub(super) admin: &'a TransactionAdmin,
}

impl TransactionsApi<'_> {
    /// Gives a transactional id to a producer, fencing the previous producer and aborting the id's open transaction.
    pub async fn init_producer(
        self,
        id: &str,
        opener: Opener,
        timeout: Duration,
    ) -> Result<Holder, Error> {
        self.who.require(Write, Resource::Transaction, id)?;
        self.producers.init_producer(id, opener, timeout).await
    }

    /// Adds partitions or a group to a transaction before their use, for a producer whose epochs outlast transactions.
    pub async fn declare(
        self,
        holder: &Holder,
        origin: &Origin,
        partitions: &[TopicPartition],
        group: Option<&str>,
    ) -> Result<(), Error> {
        let who = self.who;
        let producers = self.producers;
        who.require(Write, Resource::Transaction, &holder.transactional_id)?;
        for partition in partitions {
            who.require(Write, Resource::Topic, &partition.topic.name)?;
        }
        group.map_or(Ok(()), |group| may_commit(who, group, &[]))?;
        producers.declare(holder, origin, partitions, group).await
    }

    /// Stores a group's offsets, all or none, to take effect if the transaction commits.
    pub async fn send_offsets(
        self,
        holder: &Holder,
        protocol: &TransactionProtocol,
        group: &str,
        committer: Committer,
        offsets: &[GroupOffset],
    ) -> Result<(), Failure> {
        let who = self.who;
        let producers = self.producers;
        who.require(Write, Resource::Transaction, &holder.transactional_id)?;
        may_commit(who, group, offsets)?;
        let sending = producers.send_offsets(holder, protocol, group, committer, offsets);
        sending.await
    }

    /// Commits or aborts, waits up to `patience` for the markers, and returns the producer's next id and epoch.
    pub async fn end_transaction(
        self,
        holder: &Holder,
        protocol: &TransactionProtocol,
        commits: bool,
        patience: Duration,
    ) -> Result<Holder, Error> {
        let who = self.who;
        let producers = self.producers;
        who.require(Write, Resource::Transaction, &holder.transactional_id)?;
        let ending = producers.end_transaction(holder, protocol, commits, patience);
        ending.await
    }

    /// Aborts an id's open transaction as its timeout would, and returns whether it had one.
    pub async fn abort_transaction(self, id: &str) -> Result<bool, Error> {
        self.who.require(Write, Resource::Transaction, id)?;
        self.admin.abort_transaction(id).await
    }

    /// Looks up a topic in which a transaction is to be aborted, for which the caller needs no right on the topic.
    pub async fn topic_to_abort_in(self, name: &str) -> Result<Arc<Topic>, Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.metadata.topic(name, Trusted).await
    }

    /// Aborts the whole transaction that a producer, given by id and epoch, has open in a partition.
    pub async fn abort_in_partition(
        self,
        topic: &Topic,
        partition: u32,
        producer: (i64, i16),
    ) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        let aborting = self.admin.abort_in_partition(topic, partition, producer);
        aborting.await
    }

    /// The node that leads a transactional id's shard.
    pub async fn transaction_coordinator(self, id: &str) -> Result<NodeId, Error> {
        self.who.require(Describe, Resource::Transaction, id)?;
        check_label("transactional id", id)?;
        self.shards.coordinator(id).await
    }

    /// A transactional id, with those of its partitions and groups that the caller has a right on.
    pub async fn transaction(self, id: &str) -> Result<Transaction, Error> {
        self.who.require(Describe, Resource::Transaction, id)?;
        Ok(self.screen(self.admin.transaction(id).await?))
    }

    /// What a transaction keeps from readers in each of its partitions. Waits for no election.
    pub async fn holdups(self, transaction: &Transaction) -> Result<Vec<Holdup>, Error> {
        let id = &transaction.holder.transactional_id;
        self.who.require(Describe, Resource::Transaction, id)?;
        self.admin.holdups(transaction).await
    }

    /// A page of the transactional ids that the caller has a right on, in order.
    pub async fn list(
        self,
        listing: Listing<'_>,
        only_unfinished: bool,
    ) -> Result<Vec<Transaction>, Error> {
        self.who.require_login()?;
        let is_seen = |id: &str| self.who.sees(Resource::Transaction, id);
        let listed = self.admin.list(listing, only_unfinished, is_seen).await?;
        Ok(listed.into_iter().map(|it| self.screen(it)).collect())
    }

    /// The ids that match a pattern, in the shards that this node leads. Fails while any shard has no leader.
    pub async fn transactions_led_here(
        self,
        pattern: Option<&str>,
    ) -> Result<Vec<Transaction>, Error> {
        self.who.require_login()?;
        let matcher = matcher(pattern)?;
        let mut seen = Vec::new();
        for transaction in self.list(Listing::LED_HERE, false).await? {
            let id = &transaction.holder.transactional_id;
            if matcher.as_ref().is_none_or(|it| it.is_match(id)) {
                seen.push(transaction);
            }
            tokio::task::consume_budget().await;
        }
        Ok(seen)
    }

    fn screen(self, mut transaction: Transaction) -> Transaction {
        let topics = &mut transaction.topics;
        let groups = &mut transaction.groups;
        topics.retain(|topic| self.who.sees(Resource::Topic, &topic.name));
        groups.retain(|group| self.who.sees(Resource::Group, group));
        transaction
    }
}

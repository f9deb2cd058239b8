//! What a transactional producer asks for.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::Freshness::Local;
use millrace_cluster::{Feature, MetadataClient, ProducerIds, Topic};
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{self, Claim, EnlistedTopic, Refusal, Sender, command};
use millrace_error::{Error, ErrorKind};
use millrace_groups::{Failure, GroupOffset, OffsetStore, Shards, TopicPartition, check_label};
use millrace_partition::TransactionToken;
use millrace_record::{Batch, ProducerStamp, now_ms};
use millrace_topics::{Partitions, plan};

use crate::steps::{IdRoute, MARKER_WAIT};
use crate::{Holder, Origin};

/// The timeouts that a transaction may have.
pub const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);
/// The most transactional ids in one shard, and the most partitions and groups in one transaction.
const MAX_IDS: u32 = 100_000;
const MAX_PARTITIONS: u32 = 20_000;
const MAX_GROUPS: u32 = 100;

/// A producer's protocol. Except under `OneEpochKafka`, a partition or group joins the transaction by being used.
#[derive(Clone, Debug)]
pub enum TransactionProtocol {
    /// Each transaction has its own epoch.
    Grpc,
    /// Kafka's protocol in which each transaction has its own epoch (KIP-890).
    Kafka,
    /// Transactions share an epoch, so partitions and groups must be [declared](Transactions::declare) first.
    OneEpochKafka(Arc<Origin>),
}

impl TransactionProtocol {
    fn origin(&self) -> Option<&Origin> {
        match self {
            Self::OneEpochKafka(origin) => Some(origin),
            Self::Grpc | Self::Kafka => None,
        }
    }

    fn is_kafka(&self) -> bool {
        !matches!(self, Self::Grpc)
    }
}

/// Who asks for a transactional id.
#[derive(Clone, Copy, Debug)]
pub enum Opener {
    /// A new producer. A repeat with the same nonzero number changes nothing.
    New(u64),
    /// A new producer that is a Kafka client.
    NewInKafka,
    /// The Kafka client that holds the transactional id, given by producer id and epoch, wants a new epoch.
    Present(i64, i16),
}

/// Who sends a group's offsets.
#[derive(Clone, Debug)]
pub enum Committer {
    /// Nobody in the group, which must have no members.
    Outsider,
    /// A member with a stream.
    Streaming {
        /// Its id and attachment.
        sender: (String, u64),
        /// It has gone back by itself to the records of each transaction that it aborted.
        redoes_aborted: bool,
    },
    /// A Kafka client, with its claim if it is a member. As in Kafka, any offset will do.
    Claiming(Option<Claim>),
}

/// What becomes of the input of a producer's aborted transactions.
#[derive(Clone, Copy, PartialEq)]
enum Aborts {
    /// The client keeps its own position.
    AreLeftToClient,
    MayBeSkipped,
    AreRedone,
}

fn enlistment(
    holder: &Holder,
    topics: Vec<EnlistedTopic>,
    group: Option<&str>,
) -> Result<wire::Enlist, Error> {
    group.map_or(Ok(()), |group| check_label("group's name", group))?;
    Ok(wire::Enlist {
        producer: holder.producer(),
        topics,
        groups: Vec::from_iter(group.map(String::from)),
        max_partitions: MAX_PARTITIONS,
        max_groups: MAX_GROUPS,
        ..wire::Enlist::default()
    })
}

fn enlisted_topic(topic: &Topic, mut indexes: Vec<u32>) -> EnlistedTopic {
    indexes.sort_unstable();
    indexes.dedup();
    EnlistedTopic {
        name: topic.name.clone(),
        topic: topic.serial(),
        indexes,
    }
}

/// The refusal of a member's offset that no leader has compared with its partition's end.
fn unchecked(silence: Error) -> Error {
    let message = format!(
        "the partitions are revoked, because an offset could not be checked ({}); abort, release them, and their records come again",
        silence.message
    );
    Error::new(ErrorKind::NotOwner, message)
}

/// Serves transactional producers.
#[allow(missing_docs, reason = "the types say it")]
pub struct Transactions {
    pub metadata: Arc<MetadataClient>,
    pub partitions: Arc<Partitions>,
    pub shards: Arc<Shards>,
    pub offsets: Arc<OffsetStore>,
    pub producer_ids: Arc<ProducerIds>,
}

impl Transactions {
    /// Gives a transactional id to a producer, fencing the previous producer and aborting the id's open transaction.
    pub async fn init_producer(
        &self,
        id: &str,
        opener: Opener,
        timeout: Duration,
    ) -> Result<Holder, Error> {
        if !TIMEOUTS.contains(&timeout) {
            return Err(Error::invalid(format!(
                "a transaction timeout of {timeout:?} is out of range; give up to 1 hour"
            )));
        }
        let route = IdRoute::new(&self.shards, id).await?;
        let (producer, instance) = match opener {
            Opener::New(instance) => (None, instance),
            Opener::NewInKafka => (None, 0),
            Opener::Present(id, epoch) => {
                let epoch = epoch.into();
                (Some(wire::Producer { id, epoch }), 0)
            }
        };
        let from_kafka = !matches!(opener, Opener::New(_));
        let is_at_level_4 = self.metadata.supports(Feature::Level4);
        let init = wire::Init {
            producer,
            instance,
            timeout_ms: timeout.as_millis() as u32,
            max_ids: MAX_IDS,
            evicts: is_at_level_4,
            notes_untold_aborts: is_at_level_4 && !from_kafka,
        };
        let fresh_id = self.producer_ids.new_transactional_producer_id().await?;
        let outcome = route.step(Step::Init(init), fresh_id, from_kafka).await?;
        // The new producer expects to find the offsets that its predecessor committed.
        let settled = route.settle(MARKER_WAIT, None).await;
        settled.map_err(|error| Error::new(ErrorKind::NotConfirmed, error.message))?;
        Ok(Holder::of(id, outcome.producer))
    }

    /// Adds partitions or a group to a transaction before their use, for a producer whose epochs outlast transactions.
    pub async fn declare(
        &self,
        holder: &Holder,
        origin: &Origin,
        partitions: &[TopicPartition],
        group: Option<&str>,
    ) -> Result<(), Error> {
        let mut topics = BTreeMap::new();
        for TopicPartition { topic, partition } in partitions {
            let topic = self.partitions.topic(topic, *partition, 0).await?;
            plan(&topic, *partition)?;
            let (_, indexes) = topics.entry(topic.serial()).or_insert((topic, Vec::new()));
            indexes.push(*partition);
        }
        let topics = topics.into_values();
        let topics = topics.map(|(topic, indexes)| enlisted_topic(&topic, indexes));
        let route = IdRoute::new(&self.shards, &holder.transactional_id).await?;
        let enlist = enlistment(holder, topics.collect(), group)?;
        route.settle(MARKER_WAIT, None).await?;
        origin.note_declaration(holder, route.enlist(enlist, true).await?);
        Ok(())
    }

    /// The transaction token that lets these batches into their partitions. The call may be retried after an error.
    pub async fn token(
        &self,
        (id, protocol): &(String, TransactionProtocol),
        topic: &Topic,
        stamp: ProducerStamp,
        batches: &[(u32, &Batch)],
    ) -> Result<TransactionToken, Error> {
        let holder = Holder {
            transactional_id: id.clone(),
            producer_id: stamp.id,
            epoch: stamp.epoch,
        };
        let indexes = Vec::from_iter(batches.iter().map(|&(index, _)| index));
        let mut known = indexes.iter().map(|&index| {
            let plan = plan(topic, index).ok()?;
            self.partitions.partition(plan).open_serial(id, stamp)
        });
        let first = known.next().flatten();
        let origin = protocol.origin();
        let serial = first
            .filter(|_| known.all(|it| it == first))
            .filter(|&serial| origin.is_none_or(|it| it.writes_in(&holder, serial)));
        let serial = match serial {
            Some(serial) => serial,
            None => {
                let enlist = enlistment(&holder, vec![enlisted_topic(topic, indexes)], None)?;
                let route = IdRoute::new(&self.shards, id).await?;
                match origin {
                    Some(origin) => {
                        let open = route.declared(enlist).await?;
                        origin.admit_writes(&holder, &open, topic, batches)?;
                        open.serial
                    }
                    None => route.join(enlist, protocol.is_kafka()).await?,
                }
            }
        };
        Ok(TransactionToken {
            transactional_id: holder.transactional_id,
            serial,
            has_own_epoch: origin.is_none(),
        })
    }

    /// Returns the serial of the transaction that a group's offsets belong to.
    async fn enlist_offsets(
        &self,
        holder: &Holder,
        protocol: &TransactionProtocol,
        group: &str,
        offsets: &[GroupOffset],
        aborts: Aborts,
    ) -> Result<u64, Error> {
        let route = IdRoute::new(&self.shards, &holder.transactional_id).await?;
        let enlist = wire::Enlist {
            heeds_untold_abort: aborts == Aborts::MayBeSkipped,
            has_told_abort: aborts == Aborts::AreRedone,
            ..enlistment(holder, Vec::new(), Some(group))?
        };
        let Some(origin) = protocol.origin() else {
            return route.join(enlist, protocol.is_kafka()).await;
        };
        let open = route.declared(enlist.clone()).await?;
        origin.admit_offsets(holder, &open, group, offsets)?;
        if !origin.is_last_for(group, &open) && self.metadata.supports(Feature::Level4) {
            let note = wire::Enlist {
                only_checks: true,
                connection: origin.id(),
                ..enlist
            };
            route.enlist(note, true).await?;
        }
        Ok(open.serial)
    }

    /// Stores a group's offsets, all or none, to take effect if the transaction commits.
    pub async fn send_offsets(
        &self,
        holder: &Holder,
        protocol: &TransactionProtocol,
        group: &str,
        committer: Committer,
        offsets: &[GroupOffset],
    ) -> Result<(), Failure> {
        let route = self.shards.route(group).await?;
        let mut commit = self.offsets.prepare_commit(offsets).await?;
        let mut aborts = Aborts::AreLeftToClient;
        let mut reach = Ok(());
        match committer {
            Committer::Streaming {
                sender: (member, attachment),
                redoes_aborted,
            } => {
                commit.sender = Some(Sender::attachment(&member, attachment));
                commit.keeps_order = self.metadata.supports(Feature::Level4);
                aborts = match redoes_aborted {
                    true => Aborts::AreRedone,
                    false => Aborts::MayBeSkipped,
                };
                reach = match self.check_reach(offsets).await {
                    // A retry would wait for the leader, and hold up the member's other partitions.
                    Err(silence) if silence.is_retriable() && commit.keeps_order => {
                        Err(unchecked(silence))
                    }
                    checked => Ok(checked?),
                };
            }
            Committer::Outsider => self.check_reach(offsets).await?,
            Committer::Claiming(claim) => {
                commit.claim = claim;
                commit.from_kafka = self.metadata.supports(Feature::Level4);
            }
        }
        let mut abandon = commit.keeps_order.then(|| wire::Abandon {
            sender: commit.sender.clone(),
            offsets: commit.offsets.clone(),
            is_for_all: false,
        });
        let held = async {
            let serial = match self
                .enlist_offsets(holder, protocol, group, offsets, aborts)
                .await
            {
                Err(untold) if untold.kind == ErrorKind::NotOwner => {
                    abandon.iter_mut().for_each(|it| it.is_for_all = true);
                    return Err(Failure::Refused(Refusal::SkipsAborted));
                }
                enlisted => enlisted?,
            };
            reach?;
            commit.part = Some(wire::Part {
                serial,
                transactional_id: holder.transactional_id.clone(),
                producer_id: holder.producer_id,
                time_ms: now_ms(),
            });
            match route.submit(command::Kind::Commit(commit)).await {
                Err(ended @ Failure::Refused(Refusal::Ended)) => {
                    Err(Failure::from(ended.explain(&holder.transactional_id)))
                }
                held => held.map(drop),
            }
        };
        let held = held.await;
        if let Some(abandon) = abandon.filter(|_| held.is_err()) {
            // The member now aborts, and no marker will tell the group that these records are unprocessed. That goes for
            // every partition of the request, also if it was refused for one. A member that is gone need not be told.
            let is_for_all = abandon.is_for_all;
            match route.submit(command::Kind::Abandon(abandon)).await {
                Err(unanswered @ Failure::Failed(_)) => return Err(unanswered),
                // If this fails, the member is only rewound once more.
                Ok(_) if is_for_all => {
                    _ = self
                        .enlist_offsets(holder, protocol, group, offsets, Aborts::AreRedone)
                        .await
                }
                _ => {}
            }
        }
        held
    }

    /// Commits or aborts, waits up to `patience` for the markers, and returns the producer's next id and epoch.
    pub async fn end_transaction(
        &self,
        holder: &Holder,
        protocol: &TransactionProtocol,
        commits: bool,
        patience: Duration,
    ) -> Result<Holder, Error> {
        let route = IdRoute::new(&self.shards, &holder.transactional_id).await?;
        let fresh_id = match holder.epoch >= i16::MAX - 1 {
            true => self.producer_ids.new_transactional_producer_id().await?,
            false => 0,
        };
        // A delayed attempt from this node must not end the next transaction of the same epoch.
        let any = wire::Enlist {
            producer: holder.producer(),
            ..Default::default()
        };
        let mut serial = 0;
        if let Some(origin) = protocol.origin()
            && let Some(open) = route.settle(MARKER_WAIT, Some(any)).await?
        {
            origin.admit_end(holder, &open)?;
            serial = open.serial;
        }
        let end = wire::End {
            serial,
            producer: holder.producer(),
            commits,
            advances: protocol.origin().is_none(),
        };
        let from_kafka = protocol.is_kafka();
        let outcome = route.step(Step::End(end), fresh_id, from_kafka).await?;
        if !patience.is_zero() {
            // The verdict stands, whenever the markers come.
            _ = tokio::time::timeout(patience, route.settle(patience, None)).await;
        }
        Ok(Holder::of(route.0.group, outcome.producer))
    }

    /// Refuses an offset beyond its partition's end. This node's own replica can clear most offsets without a leader.
    async fn check_reach(&self, offsets: &[GroupOffset]) -> Result<(), Error> {
        let catalog = self.metadata.catalog(Local).await?;
        let is_reached = |it: &GroupOffset| {
            let topic = catalog.topic(&it.partition.topic.name)?;
            let plan = plan(&topic, it.partition.partition).ok()?;
            let progress = self.partitions.partition(plan).progress()?;
            Some(it.offset <= progress.offsets().end)
        };
        let unproven = Vec::from_iter(offsets.iter().filter(|it| is_reached(it) != Some(true)));
        self.offsets.check_ends(&unproven).await
    }
}

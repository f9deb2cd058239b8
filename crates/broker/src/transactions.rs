//! Transactions, for every front: what their producers ask for.
//!
//! No record or offset is stored for a transaction before its coordinator has promised that place a marker. `keeper`
//! writes the markers, `orphans` ends what a coordinator has lost, `origin` keeps late requests out of later transactions, and
//! `admin` is for operators.

mod admin;
mod keeper;
mod origin;
mod orphans;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::Feature;
use millrace_coordinator::wire::transact::Step;
use millrace_coordinator::wire::{self, Claim, Outcome, Refusal, Sender, command, question};
use millrace_partition::Ticket;
use millrace_record::{Batch, ProducerStamp, now_ms};

pub use self::admin::{Holdup, Phase, Transaction};
pub use self::origin::Origin;
pub use millrace_coordinator::wire::Share;

use crate::broker::plan;
use crate::groups::{Failure, GroupOffset, Route, TopicPartition, check_label};
use crate::{Broker, Error, ErrorKind, Topic};

/// The timeouts that a transaction may have.
pub const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(3600);
/// The most transactional ids in one shard, and the most partitions and groups in one transaction.
const MAX_IDS: u32 = 100_000;
const MAX_PARTITIONS: u32 = 20_000;
const MAX_GROUPS: u32 = 100;
/// How long a producer waits for its last transaction's markers.
const MARKER_WAIT: Duration = Duration::from_secs(1);

/// A transactional id, and the producer that has it or says so.
#[derive(Clone, Debug)]
pub struct Holder {
    /// The name that outlasts the producer's process.
    pub transactional_id: String,
    /// The producer's id.
    pub producer_id: i64,
    /// Its epoch.
    pub epoch: i16,
}

/// What a producer speaks. Unless it has only one epoch, a partition or group joins its transaction by being used.
#[derive(Clone, Debug)]
pub enum Protocol {
    /// Each transaction has its own epoch.
    Grpc,
    /// So it has here (KIP-890).
    Kafka,
    /// Transactions share an epoch, so partitions and groups must be [declared](crate::Access::declare) first.
    OneEpochKafka(Arc<Origin>),
}

impl Protocol {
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

/// An open transaction, as its coordinator has it.
struct Open {
    serial: u64,
    history: wire::History,
}

/// Who asks for a transactional id.
#[derive(Clone, Copy, Debug)]
pub enum Opener {
    /// A new producer. A repeat with the same number changes nothing, unless that is 0.
    New(u64),
    /// A new producer that is a Kafka client.
    NewInKafka,
    /// The Kafka client that has it, by id and epoch, wants a new epoch.
    Present(i64, i16),
}

/// Who sends a group's offsets.
#[derive(Clone, Debug)]
pub enum Committer {
    /// Nobody in the group, which must have no members.
    Outsider,
    /// A member with a stream, by id and attachment.
    Streaming(String, u64),
    /// A Kafka client, with its claim if it is a member. As in Kafka, any offset will do.
    Claiming(Option<Claim>),
}

impl Holder {
    fn of(transactional_id: &str, producer: Option<wire::Producer>) -> Self {
        let wire::Producer { id, epoch } = producer.unwrap_or_default();
        Self {
            transactional_id: transactional_id.into(),
            producer_id: id,
            epoch: epoch as i16,
        }
    }

    fn producer(&self) -> Option<wire::Producer> {
        Some(wire::Producer {
            id: self.producer_id,
            epoch: self.epoch.into(),
        })
    }
}

impl Route<'_> {
    async fn step(&self, step: Step, fresh_id: i64, from_kafka: bool) -> Result<Outcome, Error> {
        let transact = wire::Transact {
            time_ms: self.broker.cluster.replication().clock().now_ms(),
            fresh_id,
            from_kafka: from_kafka && self.broker.cluster.supports(Feature::Level4),
            step: Some(step),
        };
        let submitted = self.submit(command::Kind::Transact(transact)).await;
        submitted.map_err(|failure| failure.explain(self.group))
    }

    /// Waits for the last transaction's markers, and returns the open one if it has all that `enlist` names.
    async fn settle(
        &self,
        wait: Duration,
        enlist: Option<wire::Enlist>,
    ) -> Result<Option<Open>, Error> {
        let settle = wire::Settle {
            wait_ms: wait.as_millis() as u32,
            enlist,
        };
        let mut reply = self.ask(question::Kind::Settle(settle)).await?;
        match reply.refusal() {
            Refusal::None => {
                let id = reply.transactional_ids.pop_first();
                let history = id.and_then(|(_, id)| id.history).unwrap_or_default();
                let serial = Some(reply.serial).filter(|&serial| serial > 0);
                Ok(serial.map(|serial| Open { serial, history }))
            }
            refusal => Err(Failure::Refused(refusal).explain(self.group)),
        }
    }

    /// Returns the serial of the open transaction.
    async fn enlist(&self, enlist: wire::Enlist, from_kafka: bool) -> Result<u64, Error> {
        match self.step(Step::Enlist(enlist), 0, from_kafka).await {
            // What it was for has not been stored, and a marker where nothing was does no harm.
            Err(doubt) if doubt.kind == ErrorKind::NotConfirmed => {
                Err(Error::unavailable(doubt.message))
            }
            enlisted => Ok(enlisted?.serial),
        }
    }

    /// The same, with no command if the transaction has all that `enlist` names.
    async fn join(&self, enlist: wire::Enlist, protocol: &Protocol) -> Result<u64, Error> {
        match self.settle(MARKER_WAIT, Some(enlist.clone())).await? {
            Some(open) => Ok(open.serial),
            None => self.enlist(enlist, protocol.is_kafka()).await,
        }
    }

    /// The open transaction, which must have all that `enlist` names.
    async fn declared(&self, mut enlist: wire::Enlist) -> Result<Open, Error> {
        enlist.only_checks = true;
        if let Some(open) = self.settle(MARKER_WAIT, Some(enlist.clone())).await? {
            return Ok(open);
        }
        // Its refusal says why there is none.
        self.enlist(enlist, true).await?;
        Err(Error::unavailable(
            "the transaction has only just opened; try again",
        ))
    }
}

fn enlistment(
    holder: &Holder,
    shares: Vec<Share>,
    group: Option<&str>,
) -> Result<wire::Enlist, Error> {
    group
        .iter()
        .try_for_each(|group| check_label("group's name", group))?;
    Ok(wire::Enlist {
        producer: holder.producer(),
        shares,
        groups: Vec::from_iter(group.map(String::from)),
        max_partitions: MAX_PARTITIONS,
        max_groups: MAX_GROUPS,
        ..wire::Enlist::default()
    })
}

fn share(topic: &Topic, mut indexes: Vec<u32>) -> Share {
    indexes.sort_unstable();
    indexes.dedup();
    Share {
        name: topic.name.clone(),
        topic: topic.serial(),
        indexes,
    }
}

impl Broker {
    pub(crate) async fn route_of_id<'a>(&'a self, id: &'a str) -> Result<Route<'a>, Error> {
        check_label("transactional id", id)?;
        self.route(id).await
    }

    pub(crate) async fn init_producer(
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
        let route = self.route_of_id(id).await?;
        let (producer, instance) = match opener {
            Opener::New(instance) => (None, instance),
            Opener::NewInKafka => (None, 0),
            Opener::Present(id, epoch) => (
                Some(wire::Producer {
                    id,
                    epoch: epoch.into(),
                }),
                0,
            ),
        };
        let init = wire::Init {
            producer,
            instance,
            timeout_ms: timeout.as_millis() as u32,
            max_ids: MAX_IDS,
            evicts: self.cluster.supports(Feature::Level4),
        };
        let outcome = route
            .step(
                Step::Init(init),
                self.cluster.new_transactional_producer_id().await?,
                !matches!(opener, Opener::New(_)),
            )
            .await?;
        // Its caller expects to find the offsets that its predecessor committed.
        route
            .settle(MARKER_WAIT, None)
            .await
            .map_err(|error| Error::new(ErrorKind::NotConfirmed, error.message))?;
        Ok(Holder::of(id, outcome.producer))
    }

    pub(crate) async fn declare(
        &self,
        holder: &Holder,
        origin: &Origin,
        partitions: &[TopicPartition],
        group: Option<&str>,
    ) -> Result<(), Error> {
        let mut topics = BTreeMap::new();
        for TopicPartition { topic, partition } in partitions {
            let topic = self.topic(topic, *partition, 0).await?;
            plan(&topic, *partition)?;
            topics
                .entry(topic.serial())
                .or_insert((topic, Vec::new()))
                .1
                .push(*partition);
        }
        let shares = topics
            .into_values()
            .map(|(topic, indexes)| share(&topic, indexes));
        let route = self.route_of_id(&holder.transactional_id).await?;
        let enlist = enlistment(holder, shares.collect(), group)?;
        route.settle(MARKER_WAIT, None).await?;
        origin.note_declaration(holder, route.enlist(enlist, true).await?);
        Ok(())
    }

    /// What lets batches of a transaction into their partitions. After an error it may be tried again.
    pub(crate) async fn ticket(
        &self,
        (id, protocol): &(String, Protocol),
        topic: &Topic,
        stamp: ProducerStamp,
        batches: &[(u32, &Batch)],
    ) -> Result<Ticket, Error> {
        let holder = Holder {
            transactional_id: id.clone(),
            producer_id: stamp.id,
            epoch: stamp.epoch,
        };
        let indexes = Vec::from_iter(batches.iter().map(|&(index, _)| index));
        let mut known = indexes.iter().map(|&index| {
            self.partition(plan(topic, index).ok()?)
                .open_serial(id, stamp)
        });
        let (first, origin) = (known.next().flatten(), protocol.origin());
        let serial = first
            .filter(|_| known.all(|it| it == first))
            .filter(|&serial| origin.is_none_or(|it| it.writes_in(&holder, serial)));
        let serial = match serial {
            Some(serial) => serial,
            None => {
                let enlist = enlistment(&holder, vec![share(topic, indexes)], None)?;
                let route = self.route_of_id(id).await?;
                match origin {
                    Some(origin) => {
                        let open = route.declared(enlist).await?;
                        origin.admit_writes(&holder, &open, topic, batches)?;
                        open.serial
                    }
                    None => route.join(enlist, protocol).await?,
                }
            }
        };
        Ok(Ticket {
            transactional_id: holder.transactional_id,
            serial,
            has_own_epoch: origin.is_none(),
        })
    }

    /// Returns the serial of the transaction that a group's offsets belong to.
    async fn enlist_offsets(
        &self,
        holder: &Holder,
        protocol: &Protocol,
        group: &str,
        offsets: &[GroupOffset],
    ) -> Result<u64, Error> {
        let route = self.route_of_id(&holder.transactional_id).await?;
        let enlist = enlistment(holder, Vec::new(), Some(group))?;
        let Some(origin) = protocol.origin() else {
            return route.join(enlist, protocol).await;
        };
        let open = route.declared(enlist.clone()).await?;
        origin.admit_offsets(holder, &open, group, offsets)?;
        if !origin.is_last_for(group, &open) && self.cluster.supports(Feature::Level4) {
            let note = wire::Enlist {
                only_checks: true,
                connection: origin.id(),
                ..enlist
            };
            route.enlist(note, true).await?;
        }
        Ok(open.serial)
    }

    pub(crate) async fn send_offsets(
        &self,
        holder: &Holder,
        protocol: &Protocol,
        group: &str,
        committer: Committer,
        offsets: &[GroupOffset],
    ) -> Result<(), Failure> {
        let (route, mut commit) = (
            self.route(group).await?,
            self.prepare_commit(offsets).await?,
        );
        match committer {
            Committer::Streaming(member, attachment) => {
                self.check_reach(offsets).await?;
                commit.sender = Some(Sender::attachment(&member, attachment));
                commit.keeps_order = self.cluster.supports(Feature::Level4);
            }
            Committer::Outsider => self.check_reach(offsets).await?,
            Committer::Claiming(claim) => {
                commit.claim = claim;
                commit.from_kafka = self.cluster.supports(Feature::Level4);
            }
        }
        let abandon = commit.keeps_order.then(|| wire::Abandon {
            sender: commit.sender.clone(),
            offsets: commit.offsets.clone(),
        });
        let held = async {
            let enlisted = self.enlist_offsets(holder, protocol, group, offsets);
            commit.part = Some(wire::Part {
                serial: enlisted.await?,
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
            let abandoned = route.submit(command::Kind::Abandon(abandon)).await;
            if let Err(unanswered @ Failure::Failed(_)) = abandoned {
                return Err(unanswered);
            }
        }
        held
    }

    pub(crate) async fn end_transaction(
        &self,
        holder: &Holder,
        protocol: &Protocol,
        commits: bool,
        patience: Duration,
    ) -> Result<Holder, Error> {
        let route = self.route_of_id(&holder.transactional_id).await?;
        let fresh_id = match holder.epoch >= i16::MAX - 1 {
            true => self.cluster.new_transactional_producer_id().await?,
            false => 0,
        };
        // An attempt of this node's that is held up must not end the next transaction of the same epoch.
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
        let outcome = route
            .step(Step::End(end), fresh_id, protocol.is_kafka())
            .await?;
        if !patience.is_zero() {
            // The verdict stands, whenever the markers come.
            _ = tokio::time::timeout(patience, route.settle(patience, None)).await;
        }
        Ok(Holder::of(route.group, outcome.producer))
    }

    /// Refuses an offset beyond its partition's end. This node's own replica mostly shows that it is not.
    async fn check_reach(&self, offsets: &[GroupOffset]) -> Result<(), Error> {
        let catalog = self.cluster.catalog().await?;
        let is_reached = |it: &GroupOffset| {
            let topic = catalog.topic(&it.partition.topic.name)?;
            let progress = self
                .partition(plan(&topic, it.partition.partition).ok()?)
                .progress()?;
            Some(it.offset <= progress.offsets().end)
        };
        let unproven = Vec::from_iter(offsets.iter().filter(|it| is_reached(it) != Some(true)));
        self.check_ends(&unproven).await.or_else(|error| {
            if error.is_retriable() {
                Ok(())
            } else {
                Err(error)
            }
        })
    }
}

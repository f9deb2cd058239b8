//! Carries out a member's requests in order, with one command in flight. `assignment` follows the coordinator.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::Peekable;
use millrace_budget::Feeds;
use millrace_cluster::Freshness::{Latest, Local};
use millrace_cluster::{Feature, Resource, Right};
use millrace_coordinator::wire::{self, Partition, Sender, command};
use millrace_error::{Error, ErrorKind};
use millrace_record::Offset;
use millrace_topics::plan;
use tokio::time::{MissedTickBehavior, interval};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::Session;
use super::feeder::Feeder;
use super::messages::{Event, Request, SeekTarget, Transactor};
use crate::{GroupOffset, MAX_MEMBERS, Route, TopicPartition, fact, new_stream};

const TICK: Duration = Duration::from_millis(500);

/// The requests that wait for the actor.
pub type Requests = Peekable<ReceiverStream<Box<Result<Request, Error>>>>;

pub struct Actor<'a> {
    pub session: &'a Arc<Session>,
    pub route: &'a Route<'a>,
    pub held: BTreeMap<Partition, Feeder>,
    /// Counts the partitions that the member owns against the node's budget.
    pub feeds: Feeds,
    /// The serials of the held partitions' topics.
    pub serials: HashMap<String, u64>,
    /// The member owns partitions that it has not been told of, because their start could not be found or is pending.
    pub has_unplaced: bool,
    sequence: u64,
    owing_since: Option<Instant>,
}

impl<'a> Actor<'a> {
    pub async fn run(
        session: &'a Arc<Session>,
        route: &'a Route<'a>,
        mut requests: Requests,
        mut transactor: Box<dyn Transactor>,
    ) -> Result<(), Error> {
        let mut actor = Self {
            session,
            route,
            held: BTreeMap::new(),
            feeds: session.caller.receive_budget.feeds(),
            serials: HashMap::new(),
            has_unplaced: false,
            sequence: 0,
            owing_since: None,
        };
        // A task is as large as its largest step, so the steps are boxed. That keeps a waiting member small.
        Box::pin(actor.join()).await?;
        let mut watcher = AbortOnDropHandle::new(tokio::spawn(session.clone().watch()));
        Box::pin(actor.take_up_held()).await?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                failure = &mut watcher => return failure.map_err(|_| Error::stopping())?,
                () = session.changed.notified() => Box::pin(actor.refresh()).await?,
                _ = ticks.tick() => Box::pin(actor.tick()).await?,
                request = requests.next() => match request.map(|it| *it).transpose()? {
                    Some(Request::Leave) => return Box::pin(actor.leave()).await,
                    Some(Request::Transact(first)) => {
                        Box::pin(actor.transact(first, &mut requests, &mut *transactor)).await?;
                    }
                    Some(request) => Box::pin(actor.carry_out(request)).await?,
                    None => return Ok(()),
                },
            }
        }
    }

    /// The sender of the next command.
    pub fn next_sender(&mut self) -> Option<Sender> {
        self.sequence += 1;
        Some(Sender {
            sequence: self.sequence,
            ..self.session.sender()
        })
    }

    /// Which of the held partitions a request names.
    pub fn find(&self, named: &TopicPartition) -> Option<Partition> {
        let partition = Partition {
            topic: *self.serials.get(&named.topic.name)?,
            index: named.partition,
        };
        let held = &self.held.get(&partition)?.partition.topic;
        (named.topic.id.is_none() || named.topic.id == held.id).then_some(partition)
    }

    pub fn feeder(&mut self, named: &TopicPartition) -> Option<&mut Feeder> {
        self.held.get_mut(&self.find(named)?)
    }

    async fn join(&mut self) -> Result<(), Error> {
        let join = &self.session.join;
        let services = &self.session.services;
        let metadata = &services.metadata;
        let asked = boot_time::Instant::now();
        let mut catalog = metadata.catalog(Local).await?;
        // A topic that the group learned of only later would be read from its start.
        if !join.resume {
            catalog = metadata.catalog(Latest).await?;
        }
        let topics = Vec::from_iter(join.topics.iter().filter_map(|name| catalog.topic(name)));
        if !join.resume {
            let most = topics.iter().map(|it| it.partitions.len()).sum();
            self.feeds.admit(most)?;
        }
        let ms = |timeout: Duration| timeout.as_millis().try_into().unwrap_or(u32::MAX);
        let address = self.session.caller.address;
        let address = address.filter(|_| metadata.supports(Feature::Level4));
        let command = wire::Join {
            host: address.map(|it| format!("/{it}")).unwrap_or_default(),
            member: join.member_id.clone(),
            attachment: join.attachment,
            stream: new_stream(),
            resume: join.resume,
            profile: Some(wire::Profile {
                client_id: join.client_id.clone(),
                topics: join.topics.clone(),
                assignor: join.assignor.into(),
                session_timeout_ms: ms(join.session_timeout),
                release_timeout_ms: ms(join.processing_timeout),
                abstains: false,
            }),
            topics: topics.iter().map(|topic| fact(topic)).collect(),
            max_members: MAX_MEMBERS,
        };
        self.route.propose(command::Kind::Join(command)).await?;
        self.session.has_joined.store(true, Relaxed);
        self.session.renew_lease(asked);
        let joined = Event::Joined {
            member_id: join.member_id.clone(),
            addresses: services.health.addresses().into_values().collect(),
        };
        self.session.tell(joined).await;
        Ok(())
    }

    async fn leave(&mut self) -> Result<(), Error> {
        self.held.clear();
        let sender = self.next_sender().unwrap_or_default();
        match self.route.propose(command::Kind::Leave(sender)).await {
            Err(error) if error.kind == ErrorKind::MemberFenced => Ok(()),
            left => left,
        }
    }

    async fn tick(&mut self) -> Result<(), Error> {
        let session = self.session;
        let join = &self.session.join;
        let has_credit_out = session.credit.available_permits() < join.credit as usize;
        let owes = !join.sends_heartbeats && has_credit_out;
        self.owing_since = owes.then(|| self.owing_since.unwrap_or_else(Instant::now));
        let stalled = self.owing_since.map(|it| it.max(session.requested.last()));
        if self.session.is_deaf.load(Relaxed)
            || stalled.is_some_and(|since| since.elapsed() > join.processing_timeout)
        {
            self.leave().await?;
            let message = format!(
                "group {:?} has dropped this member, which made no progress for {:?}; join again, with fewer `max_records` or a longer processing timeout",
                join.group, join.processing_timeout
            );
            return Err(Error::new(ErrorKind::MemberFenced, message));
        }
        if self.has_unplaced {
            self.refresh().await?;
        }
        Ok(())
    }

    async fn carry_out(&mut self, request: Request) -> Result<(), Error> {
        let session = self.session;
        let is_move = request.is_move();
        match request {
            Request::Commit(offsets) => return self.commit(offsets).await,
            Request::Release(named) => {
                let mut partitions: Vec<_> = named.iter().filter_map(|it| self.find(it)).collect();
                partitions.retain(|partition| self.held[partition].revoked);
                return self.release(partitions).await;
            }
            Request::Seek(named, place) => {
                let sought = self.seek(&named, place).await;
                session.tell(Event::Sought(named.clone(), sought)).await;
                if let Some(feeder) = self.feeder(&named) {
                    feeder.start(session);
                }
            }
            Request::Pause(named) => {
                for named in &named {
                    if let Some(feeder) = self.feeder(named) {
                        feeder.paused = true;
                        feeder.stop().await;
                    }
                }
            }
            Request::Resume(named) => {
                for named in &named {
                    if let Some(feeder) = self.feeder(named) {
                        feeder.paused = false;
                        feeder.start(session);
                    }
                }
            }
            Request::Credit(more) => self.take_credit(more).await?,
            Request::Heartbeat(_) | Request::Leave | Request::Transact(_) => {}
        }
        session.moves.fetch_sub(is_move.into(), Relaxed);
        Ok(())
    }

    /// A member that has just aborted must get the aborted records next, so the coordinator is asked first.
    pub async fn take_credit(&mut self, more: u32) -> Result<(), Error> {
        let session = self.session;
        if session.credits_transactions.load(Relaxed) {
            self.refresh().await?;
        }
        session.add_credit(more);
        let done = self.held.iter();
        let done = done.filter(|(_, it)| it.is_released_by_credit && !it.is_in_hand(session));
        let done = done.map(|(&partition, _)| partition).collect();
        self.release(done).await
    }

    pub async fn release(&mut self, partitions: Vec<Partition>) -> Result<(), Error> {
        if partitions.is_empty() {
            return Ok(());
        }
        for partition in &partitions {
            self.held.remove(partition);
        }
        let sender = self.next_sender();
        let release = command::Kind::Release(wire::Release { sender, partitions });
        self.route.propose(release).await
    }

    async fn commit(&mut self, offsets: Vec<GroupOffset>) -> Result<(), Error> {
        for it in &offsets {
            if let Some(feeder) = self.feeder(&it.partition) {
                feeder.processed = feeder.processed.max(it.offset.min(feeder.position()));
            }
        }
        let outcome = match self.admit(offsets).await {
            Ok(offsets) => {
                let commit = wire::Commit {
                    sender: self.next_sender(),
                    offsets,
                    ..wire::Commit::default()
                };
                self.route.propose(command::Kind::Commit(commit)).await
            }
            Err(refusal) => Err(refusal),
        };
        // The member hears what it has lost before it hears the refusal, and so knows what to commit again.
        let ending = match &outcome {
            Ok(()) => Ok(()),
            Err(error) if error.is_retriable() => Err(error.clone()),
            Err(_) => self.refresh().await,
        };
        self.session.tell(Event::Committed(outcome)).await;
        ending
    }

    async fn admit(&self, offsets: Vec<GroupOffset>) -> Result<Vec<wire::Offset>, Error> {
        let mut partitions = Vec::new();
        let mut unproven = Vec::new();
        for offset in &offsets {
            let Some(partition) = self.find(&offset.partition) else {
                return Err(self.not_owned(&offset.partition).await);
            };
            partitions.push(partition);
            if !self.held[&partition].has_reached(offset.offset) {
                unproven.push(offset);
            }
        }
        // A partition without a leader must not keep the others from being committed, so the position at which the member
        // took it up is believed. No record can have brought the member to a higher offset.
        let is_believed = |it: &&GroupOffset| {
            let held = self.find(&it.partition).map(|it| &self.held[&it]);
            held.is_some_and(|held| it.offset <= held.first_position)
        };
        let store = &self.session.services.offsets;
        match store.check_ends(&unproven).await {
            Err(error) if !error.is_retriable() => return Err(error),
            Err(_) => {
                unproven.retain(|it| !is_believed(it));
                store.check_ends(&unproven).await?;
            }
            Ok(()) => {
                let proven = offsets.iter().zip(&partitions);
                proven.for_each(|(it, partition)| self.held[partition].reaches(it.offset));
            }
        }
        let offsets = offsets.into_iter().zip(partitions);
        let stored = offsets.map(|(it, partition)| it.into_stored(partition));
        stored.collect()
    }

    async fn seek(&mut self, named: &TopicPartition, place: SeekTarget) -> Result<Offset, Error> {
        let Some(held) = self.feeder(named).map(|it| it.partition.clone()) else {
            return Err(self.not_owned(named).await);
        };
        let offset = match place {
            SeekTarget::Offset(offset) => offset,
            SeekTarget::Target(target) => {
                let session = self.session;
                let indexes = vec![held.partition];
                let partitions = &session.services.partitions;
                let isolation = session.join.isolation;
                let found = partitions.find_offsets(&held.topic, indexes, target, isolation);
                found.await?.remove(0).1?.offset
            }
        };
        if let Some(feeder) = self.feeder(named) {
            feeder.seek(offset).await;
        }
        Ok(offset)
    }

    /// Why the member may not touch a partition that it does not hold.
    pub async fn not_owned(&self, named: &TopicPartition) -> Error {
        let partition = named.partition;
        let principal = &self.session.principal;
        let partitions = &self.session.services.partitions;
        let exists = async {
            principal.require(Right::Describe, Resource::Topic, &named.topic.name)?;
            let topic = partitions.topic(&named.topic, partition, 0).await?;
            let found = plan(&topic, partition).map(drop);
            found.map_err(|error| error.about(&topic.name, partition))
        };
        match exists.await {
            Err(error) if !error.is_retriable() => error,
            _ => Error::new(
                ErrorKind::NotOwner,
                format!(
                    "this member of group {:?} does not own partition {partition} of topic {:?}; use only partitions that it was assigned and has not released",
                    self.route.group, named.topic.name
                ),
            ),
        }
    }
}

//! Resizes topics. Any node begins a resize, and the metadata's leader carries the resize on: the leader seals the
//! partitions, and then publishes their barriers or undoes the resize. The leader also frees drained partitions.

use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_cluster::Freshness::Current;
use millrace_cluster::{
    Assignment, Deadline, Feature, Layouts, LeaderRouter, MetadataClient, Placer, Repeat, Topic,
    Underway,
};
use millrace_error::{Error, ErrorKind};
use millrace_pacing::next_tick;
use millrace_partition::{Partition, PartitionStatus, Seal};
use millrace_record::Offset;
use millrace_replication::{GroupError, GroupPlan, Replication};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_util::task::JoinMap;

use crate::{CONCURRENT_PARTITIONS, Partitions};

/// How often the topics that are being resized or have draining partitions are looked at.
const TICK: Duration = Duration::from_millis(250);
/// How long a partition may take to answer at all, and then to take its seal while writes wait.
const WAKING_TIME: Duration = Duration::from_secs(10);
const SEALING_TIME: Duration = Duration::from_secs(5);
/// This many partitions first take a seal that changes nothing, which wakes them and shows that the disks work. The
/// others only answer, since waking is most of a seal's cost, and they would hibernate again before the real seal.
const TRIAL_SEALS: u32 = 256;
/// A command to a leader that has frozen is sent again after this long.
const ATTEMPT_TIME: Duration = Duration::from_secs(1);
/// A topic that a Kafka client has written to within this time is taken to have Kafka's producers.
const KAFKA_MEMORY: Duration = Duration::from_secs(24 * 3600);

/// Which objections to a resize its caller overrides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Override {
    /// None.
    Nothing,
    /// Allows growing a compacted topic, and shrinking a topic that Kafka's producers use.
    Force,
    /// Allows growing any topic, and shrinking none.
    AsInKafka,
}

/// What a topic's layout can be waiting for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Chore {
    CarryOn,
    EndGrace,
    Free,
}

impl Chore {
    fn all_of(topic: Arc<Topic>) -> impl Iterator<Item = (Self, Arc<Topic>)> {
        let is_resizing = topic.resize().is_some();
        let drains = topic.partitions.len() > topic.partition_count() as usize;
        let due = [
            (Self::CarryOn, is_resizing),
            (Self::EndGrace, topic.is_in_grace()),
            (Self::Free, drains && !is_resizing),
        ];
        let due = due.into_iter().filter(|&(_, is_due)| is_due);
        due.map(move |(chore, _)| (chore, topic.clone()))
    }
}

/// Begins resizes, and carries them on while this node leads the metadata.
#[allow(missing_docs, reason = "the types say it")]
pub struct ResizeController {
    pub metadata: Arc<MetadataClient>,
    pub router: Arc<LeaderRouter>,
    pub replication: Arc<Replication>,
    pub partitions: Arc<Partitions>,
    pub placer: Arc<Placer>,
    pub layouts: Arc<Layouts>,
    pub grace: Duration,
}

impl ResizeController {
    /// Has `count` partitions take a topic's writes, after any resize that is under way.
    pub async fn resize(
        &self,
        name: &str,
        count: u32,
        overrides: Override,
        assignment: &Assignment,
    ) -> Result<Arc<Topic>, Error> {
        loop {
            let topic = self.metadata.topic(name, Current).await?;
            let target = match topic.resize() {
                Some(underway) => underway.count,
                None if count == topic.partition_count() => return Ok(topic),
                None => {
                    self.check_resize(&topic, count, overrides).await?;
                    if !self.layouts.begin_resize(&topic, count, assignment).await? {
                        continue;
                    }
                    count
                }
            };
            let resized = self.layouts.await_resize(&topic).await?;
            if resized.partitions_in(topic.layout_epoch() + 1) == Some(count) {
                return Ok(resized);
            }
            if target == count {
                let unknown = "another has followed it; see `millrace topic describe`";
                let kept = resized.partition_count();
                let why = resized.undone().unwrap_or(unknown);
                let message = format!(
                    "the resize was undone, and topic {name:?} goes on with its {kept} partitions: {why}"
                );
                return Err(Error::new(ErrorKind::ResizeUndone, message));
            }
        }
    }

    async fn check_resize(
        &self,
        topic: &Topic,
        count: u32,
        overrides: Override,
    ) -> Result<(), Error> {
        let name = &topic.name;
        let shrinks = count < topic.partition_count();
        let present = topic.partitions.len();
        self.placer.check_growth(present, count).await?;
        let force = overrides != Override::Nothing;
        let objection = if shrinks && overrides == Override::AsInKafka {
            "has more partitions already; ask for more"
        } else if topic.config.is_compacted() && shrinks {
            "is compacted, so its partitions would never drain; copy it to a new topic instead"
        } else if topic.config.is_compacted() && !force {
            "is compacted, and a key's value in its old partition would be neither replaced nor deleted by those in its new one; copy it to a new topic, or pass --force"
        } else if shrinks && !force && self.has_kafka_writes(topic, KAFKA_MEMORY, true).await? {
            "has been written by a Kafka client in the last day. Those pick partitions themselves, and would go on writing to the ones that are to drain; move them to another topic, or pass --force"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("topic {name:?} {objection}")))
    }

    /// Whether a Kafka client has written to any partition `within` this time. Unless `confirmed`, wakes no partition.
    async fn has_kafka_writes(
        &self,
        topic: &Topic,
        within: Duration,
        confirmed: bool,
    ) -> Result<bool, Error> {
        let since = Some(Instant::now());
        let ask = move |it: Partition| async move { it.status(confirmed).await };
        let statuses = stream::iter(0..topic.partitions.len() as u32)
            .map(|partition| self.partitions.ask(topic, partition, since, ask));
        let statuses = statuses.buffered(CONCURRENT_PARTITIONS);
        let statuses: Vec<_> = statuses.try_collect().await?;
        let mut times_ms = statuses.iter().filter_map(|it| it.kafka_write_ms);
        Ok(times_ms.any(|time_ms| time_ms >= self.replication.clock().ago(within)))
    }

    /// Runs for as long as the node does. Every step may be repeated, by any node and however late.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let catalog = self.metadata.joined().await;
        let mut jobs = JoinMap::new();
        let mut version = None;
        let mut chores = Vec::new();
        let mut pause = Duration::ZERO;
        loop {
            if version.replace(catalog.version()) != version {
                let topics = catalog.topics();
                // Where topics come and go by the thousand, one pass over all of them serves many changes.
                pause = Duration::from_micros(5 * topics.len() as u64);
                chores = Vec::from_iter(topics.into_iter().flat_map(Chore::all_of));
            }
            let leads = self.metadata.is_controller();
            for (chore, topic) in chores.iter().filter(|it| leads || it.0 == Chore::EndGrace) {
                let job = (*chore, topic.id, topic.layout_epoch());
                if !jobs.contains_key(&job) {
                    jobs.spawn(job, self.clone().carry_out(*chore, topic.clone()));
                }
            }
            tokio::select! {
                // A job's panic stops the node, so that another node takes the job over.
                Some((_, ended)) = jobs.join_next() => drop(ended.map_err(|error| resume_unwind(error.into_panic()))),
                () = catalog.passes(version.unwrap_or(0)) => tokio::time::sleep(pause).await,
                () = next_tick(TICK), if !chores.is_empty() => {}
            }
        }
    }

    async fn carry_out(self: Arc<Self>, chore: Chore, topic: Arc<Topic>) {
        match (chore, topic.resize()) {
            (Chore::EndGrace, _) => self.end_grace(&topic).await,
            (_, Some(underway)) => self.carry_on(&topic, underway).await,
            (_, None) => self.free_drained(&topic).await,
        }
        next_tick(TICK).await;
    }

    /// Every node times the grace for itself, so that neither a clock's jump nor a restart can cut the grace short.
    async fn end_grace(&self, topic: &Topic) {
        let catalog = self.metadata.joined().await;
        tokio::time::sleep(self.grace).await;
        let is_due = |it: &Arc<Topic>| it.epoch_of_repeats() < topic.layout_epoch();
        while let Some(latest) = catalog.topic_by_id(topic.id).filter(is_due) {
            _ = self.layouts.end_grace(&latest, topic.layout_epoch()).await;
            next_tick(TICK).await;
        }
    }

    /// If the metadata does not take the outcome, the whole step is repeated.
    async fn carry_on(&self, topic: &Topic, underway: Underway) {
        let name = &topic.name;
        let count = underway.count;
        match self.find_barriers(topic, underway).await {
            Ok((barriers, first_needed)) => {
                let published = self.layouts.publish_resize(topic, barriers, first_needed);
                if published.await == Ok(true) {
                    tracing::info!("topic {name:?} has been resized to {count} partitions");
                }
            }
            Err(why) => {
                if self.layouts.undo_resize(topic, why.clone()).await == Ok(true) {
                    tracing::warn!(
                        "the resize of topic {name:?} to {count} partitions is undone: {why}"
                    );
                }
            }
        }
    }

    /// Also returns the first epoch whose boundary is still needed.
    async fn find_barriers(
        &self,
        topic: &Topic,
        underway: Underway,
    ) -> Result<(Vec<Offset>, u32), String> {
        let all = underway.count.max(topic.partition_count());
        let next = topic.layout_epoch() + 1;
        // No client can have a route to the partitions beyond `known`, so those need no seal.
        let known = all.min(topic.most_partitions());
        let seal = |partition, layout_epoch| Seal {
            layout_epoch,
            closes: layout_epoch > 0 && partition >= underway.count,
            initial_offset: topic.initial_offset(partition),
            former_producers: underway.former_producers,
            retires: false,
        };
        // Elections and most failures come here, before any write has to wait.
        let trial = |partition| (partition < known.min(TRIAL_SEALS)).then(|| seal(partition, 0));
        let ready = self.reach_all(topic, all, trial, WAKING_TIME).await?;
        let start = |(partition, status): (u32, PartitionStatus)| {
            status.offsets.start.max(topic.initial_offset(partition))
        };
        let starts = Vec::from_iter((0..).zip(ready).map(start));
        let first_needed = topic.first_needed_epoch(&starts)?;
        let real = |partition| Some(seal(partition, next));
        let sealed = self.reach_all(topic, known, real, SEALING_TIME).await?;
        if sealed.iter().any(|it| it.layout_epoch != next) {
            let why = "a partition is in a later layout epoch than the metadata; try again";
            return Err(why.into());
        }
        let mut barriers = Vec::from_iter(sealed.iter().map(|it| it.barrier));
        barriers.resize(all as usize, 0);
        Ok((barriers, first_needed))
    }

    /// Has each of the first `count` partitions take its seal, if it has one, and answer within `patience` of its turn.
    async fn reach_all(
        &self,
        topic: &Topic,
        count: u32,
        seal: impl Fn(u32) -> Option<Seal>,
        patience: Duration,
    ) -> Result<Vec<PartitionStatus>, String> {
        let each = (0..count).zip(topic.plans()).map(|(partition, plan)| {
            let seal = seal(partition);
            async move {
                let reached = timeout(patience, self.reach(plan, seal)).await;
                reached.ok().and_then(Result::ok).ok_or_else(|| {
                    let why = self.router.why_unled(plan);
                    format!("partition {partition} did not answer for {patience:?}, as {why}")
                })
            }
        });
        let statuses = stream::iter(Vec::from_iter(each)).buffered(CONCURRENT_PARTITIONS);
        statuses.try_collect().await
    }

    async fn reach(&self, plan: &GroupPlan, seal: Option<Seal>) -> Result<PartitionStatus, Error> {
        // Earlier attempts are still listened for, in case the partition is only slow.
        let way = &self.partitions.partition(plan);
        let pending = &Mutex::new(FuturesUnordered::new());
        let attempt = |_| async move {
            let mut pending = pending.lock().await;
            pending.push(async move {
                match seal {
                    Some(seal) => way.seal(seal).await.ok(),
                    None => way.status(true).await.ok(),
                }
            });
            let answer = timeout(ATTEMPT_TIME, pending.next()).await.ok().flatten();
            answer.flatten().ok_or(GroupError::Unavailable)
        };
        let router = &self.router;
        let deadline = Deadline::Never;
        router.call(plan, Repeat::Always, deadline, attempt).await
    }

    /// Frees as many of a topic's last partitions as have drained, so that the others keep their numbers.
    async fn free_drained(&self, topic: &Topic) {
        let retires = self.metadata.supports(Feature::Level4);
        let mut ends = Vec::new();
        let mut is_quiet = None;
        for (partition, plan) in topic.partitions.iter().enumerate().rev() {
            let Some(status) = self.emptied(topic, partition as u32, plan).await else {
                break;
            };
            // A retired partition refuses Kafka's producers, so it has to go whatever they do.
            if !status.is_retired && is_quiet.is_none() {
                // The default grace outlasts the ten minutes for which a Kafka client may keep its list of partitions.
                is_quiet = Some(self.has_kafka_writes(topic, self.grace, false).await == Ok(false));
            }
            if !status.is_retired && is_quiet == Some(false) {
                break;
            }
            let Some(end) = self.close(topic, plan, retires).await else {
                break;
            };
            ends.push(end);
        }
        ends.reverse();
        let first = topic.partitions.len() - ends.len();
        let last = topic.partitions.len() - 1;
        if !ends.is_empty() && self.layouts.free_partitions(topic, ends, retires).await == Ok(true)
        {
            tracing::info!(
                "partitions {first} to {last} of topic {:?} have drained, and are freed",
                topic.name
            );
        }
        if is_quiet == Some(false) {
            // Each look asks every partition, so the next is not due at once.
            tokio::time::sleep(self.grace / 15).await;
        }
    }

    /// A partition's status, if the partition is past use and looks empty.
    async fn emptied(
        &self,
        topic: &Topic,
        partition: u32,
        plan: &GroupPlan,
    ) -> Option<PartitionStatus> {
        topic.is_past_use(partition).then_some(())?;
        let status = self.partitions.partition(plan).status(false).await.ok()?;
        status.offsets.is_empty().then_some(status)
    }

    /// Where a partition ends, if it is empty and stays so for as long as the topic's epoch lasts.
    async fn close(&self, topic: &Topic, plan: &GroupPlan, retires: bool) -> Option<Offset> {
        let way = self.partitions.partition(plan);
        // A growth that was undone may have reopened the partition.
        let seal = Seal {
            layout_epoch: topic.layout_epoch(),
            closes: true,
            retires,
            ..Seal::default()
        };
        let closed = way.seal(seal).await.ok()?;
        (closed.offsets.is_empty() && !closed.awaits_marker).then_some(closed.offsets.end)
    }
}

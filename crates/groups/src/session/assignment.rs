//! Reconciles the partitions that a member has been told of with the partitions that the coordinator has assigned.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use millrace_cluster::Freshness::Local;
use millrace_coordinator::unpack;
use millrace_coordinator::wire::{self, Partition, Refusal, command, question};
use millrace_error::Error;
use millrace_record::Offset;
use millrace_topics::Target;

use super::actor::Actor;
use super::feeder::Feeder;
use super::messages::{Event, SeekTarget};
use crate::{Failure, TopicPartition};

/// Keeps an event under gRPC's default 4 MiB.
const PARTITIONS_PER_EVENT: usize = 10_000;

/// One partition that the member owns.
struct Owned {
    named: TopicPartition,
    revoked: bool,
    committed: Option<Offset>,
    /// A transaction may yet commit another offset.
    is_pending: bool,
    /// The member's highest offset in an aborted transaction, which the group's commits have yet to reach.
    aborted: Option<Offset>,
}

impl Owned {
    /// Whether a position that the member brings from its last stream may lie past records that must be sent again.
    ///
    /// The last stream may have released the partition for the member, and broken before announcing the new position.
    fn may_skip_aborted(&self, place: Offset) -> bool {
        self.aborted.is_some() && !self.revoked && Some(place) > self.committed
    }
}

type View = BTreeMap<Partition, Owned>;

impl Actor<'_> {
    /// Goes on with the partitions that a member brings from its last stream, if it still owns them.
    pub async fn take_up_held(&mut self) -> Result<(), Error> {
        let view = self.view().await?;
        let join = &self.session.join;
        let mut lost = Vec::new();
        for claim in &join.held {
            let TopicPartition { topic, partition } = &claim.partition;
            let index = *partition;
            let owned = (self.serials.get(&topic.name))
                .and_then(|&topic| view.get_key_value(&Partition { topic, index }))
                .filter(|(_, owned)| topic.id.is_none() || topic.id == owned.named.topic.id)
                .filter(|(_, owned)| !owned.may_skip_aborted(claim.offset));
            match owned {
                Some((&partition, owned)) => {
                    let feeder = Feeder::new(owned.named.clone(), claim.offset);
                    self.held.insert(partition, feeder);
                }
                None => lost.push(claim.partition.clone()),
            }
        }
        for named in &join.paused {
            if let Some(feeder) = self.feeder(named) {
                feeder.paused = true;
            }
        }
        self.announce(lost, Event::Lost).await;
        self.follow(view).await
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        let view = self.view().await?;
        self.follow(view).await
    }

    async fn view(&mut self) -> Result<View, Error> {
        let reply = self.route.ask(question::Kind::View(self.session.sender()));
        let group = reply.await?.groups.pop().unwrap_or_default();
        let Some(member) = group.members.into_values().next() else {
            return Err(Failure::Refused(Refusal::NoMember).explain(self.route.group));
        };
        let topics: HashMap<_, _> = group.topics.iter().map(|it| (it.serial, it)).collect();
        let offsets = group.offsets.iter().map(|it| (it.partition, it.offset));
        let (offsets, revoked) = (HashMap::<_, _>::from_iter(offsets), unpack(&member.revoked));
        let pending: HashSet<_> = group.pending.iter().filter_map(|it| it.partition).collect();
        let aborted = member.aborted.iter().map(|it| (it.partition, it.highest));
        let aborted = HashMap::<_, _>::from_iter(aborted);
        // A member that sends heartbeats may give credit long before processing the records.
        let credits = member.transacts && !self.session.join.sends_heartbeats;
        self.session.credits_transactions.store(credits, Relaxed);
        let view = unpack(&member.owned).into_iter().filter_map(|partition| {
            let owned = Owned {
                named: TopicPartition::of(topics.get(&partition.topic)?, partition.index),
                revoked: revoked.contains(&partition),
                committed: offsets.get(&Some(partition)).copied(),
                is_pending: pending.contains(&partition),
                aborted: aborted.get(&Some(partition)).copied(),
            };
            Some((partition, owned))
        });
        let serials = group.topics.iter().map(|it| (it.name.clone(), it.serial));
        self.serials = serials.collect();
        let view = View::from_iter(view);
        self.feeds.resize(view.len())?;
        Ok(view)
    }

    async fn follow(&mut self, mut view: View) -> Result<(), Error> {
        let mut lost = Vec::new();
        let mut revoked = Vec::new();
        for (partition, mut feeder) in std::mem::take(&mut self.held) {
            let Some(owned) = view.remove(&partition) else {
                feeder.stop().await;
                lost.push(feeder.partition);
                continue;
            };
            if owned.revoked && !std::mem::replace(&mut feeder.revoked, true) {
                feeder.stop().await;
                revoked.push(owned.named);
            }
            // The member has no record but those of its aborted transactions, so it has nothing left to commit.
            feeder.is_released_by_credit |= feeder.revoked
                && self.session.credits_transactions.load(Relaxed)
                && owned.aborted >= Some(feeder.position())
                && feeder.is_in_hand(self.session);
            feeder.start(self.session);
            self.held.insert(partition, feeder);
        }
        self.announce(lost, Event::Lost).await;
        self.announce(revoked, Event::Revoked).await;

        // The member does not hold what is left, so there is nobody to wait for.
        let unwanted = view.extract_if(.., |_, owned| owned.revoked);
        let unwanted = unwanted.map(|(partition, _)| partition).collect();
        self.release(unwanted).await?;

        let wanted = view.len();
        view.retain(|_, owned| !owned.is_pending);
        let starts = self.find_starts(&view).await?;
        self.has_unplaced = starts.len() < wanted;
        let assigned = starts.iter();
        let assigned = assigned.map(|(partition, start)| view[partition].named.clone().at(*start));
        self.announce(assigned.collect(), Event::Assigned).await;
        for (partition, start) in starts {
            let mut feeder = Feeder::new(view[&partition].named.clone(), start);
            feeder.start(self.session);
            self.held.insert(partition, feeder);
        }
        Ok(())
    }

    /// Where to read each partition from. A partition that has to be asked and does not answer is left out.
    ///
    /// A moving start, such as the end, is committed, or the next owner would start later and skip what lies between.
    async fn find_starts(&mut self, view: &View) -> Result<BTreeMap<Partition, Offset>, Error> {
        let place = self.session.join.start;
        let partitions = &self.session.services.partitions;
        let isolation = self.session.join.isolation;
        let catalog = self.session.services.metadata.catalog(Local).await?;
        let mut starts = BTreeMap::new();
        let mut unknown = BTreeMap::new();
        for (&partition, owned) in view {
            let named = &owned.named;
            match (&owned.committed, place) {
                (Some(offset), _) => drop(starts.insert(partition, *offset)),
                (None, SeekTarget::Target(Target::Start)) => {
                    let topic = catalog.resolve(&named.topic.name, partition.topic).found();
                    let start =
                        topic.map_or(0, |topic| partitions.known_start(&topic, partition.index));
                    starts.insert(partition, start);
                }
                (None, _) => {
                    let topic = unknown.entry(partition.topic);
                    let (_, indexes) = topic.or_insert((&named.topic, Vec::new()));
                    indexes.push(partition.index);
                }
            }
        }
        let target = match place {
            SeekTarget::Offset(_) => Target::End,
            SeekTarget::Target(target) => target,
        };
        let unknown = unknown.into_iter();
        let asked = unknown.map(|(serial, (topic, indexes))| async move {
            let found = partitions.find_offsets(topic, indexes, target, isolation);
            (serial, found.await.unwrap_or_default())
        });
        let mut offsets = Vec::new();
        for (topic, answers) in join_all(Vec::from_iter(asked)).await {
            for (index, found) in answers {
                let (partition, Ok(found)) = (Partition { topic, index }, found) else {
                    continue;
                };
                let start = match place {
                    SeekTarget::Offset(offset) => offset,
                    SeekTarget::Target(_) => found.offset,
                };
                starts.insert(partition, start);
                // A start beyond the end is left for the feeder to report.
                if start <= found.offset {
                    let offset = view[&partition].named.clone().at(start);
                    offsets.push(offset.into_stored(partition)?);
                }
            }
        }
        if !offsets.is_empty() {
            let commit = wire::Commit {
                sender: self.next_sender(),
                offsets,
                only_first: true,
                ..wire::Commit::default()
            };
            match self.route.propose(command::Kind::Commit(commit)).await {
                Err(error) if error.is_retriable() => return Err(error),
                // The view is out of date, and the next view will show what has changed.
                Err(_) => starts.clear(),
                Ok(()) => {}
            }
        }
        Ok(starts)
    }

    async fn announce<T: Clone>(&self, items: Vec<T>, event: fn(Vec<T>) -> Event) {
        for part in items.chunks(PARTITIONS_PER_EVENT) {
            self.session.tell(event(part.to_vec())).await;
        }
    }
}

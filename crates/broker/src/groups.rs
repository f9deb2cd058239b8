//! Consumer groups, for every front: this is where the coordinator, the metadata and the partitions meet.
//!
//! `session` serves a member's stream, `admin` what needs no membership, and `keeper` what no client asks for.

mod admin;
mod keeper;
mod session;

use std::collections::BTreeMap;
use std::time::Instant;

use millrace_coordinator::Shard;
use millrace_coordinator::wire::{self, Command, Outcome, Refusal, Reply, command, question};
use millrace_record::{Offset, now_ms};
use millrace_replication::{GroupError, GroupPlan};

pub use self::admin::{GroupDescription, GroupMember, Progress};
pub use self::session::{Event, Join, Place, Request};
pub use millrace_coordinator::wire::{Assignor, Description as GroupSummary, Phase};

use crate::{Broker, Error, ErrorKind, Target, Topic, TopicName};

const MAX_NAME_BYTES: usize = 255;
const MAX_METADATA_BYTES: usize = 4 << 10;

/// One partition of one topic.
#[derive(Clone, Debug)]
pub struct TopicPartition {
    /// The topic.
    pub topic: TopicName,
    /// The partition.
    pub partition: u32,
}

/// The next offset to read in a partition.
#[derive(Clone, Debug)]
pub struct GroupOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// The offset.
    pub offset: Offset,
    /// The application's own text.
    pub metadata: String,
}

impl TopicPartition {
    fn of(topic: &wire::Topic, partition: u32) -> Self {
        let (name, id) = (topic.name.clone(), topic.id.parse().ok());
        Self {
            topic: TopicName { name, id },
            partition,
        }
    }

    /// The partition at `offset`, without metadata.
    pub fn at(self, offset: Offset) -> GroupOffset {
        GroupOffset {
            partition: self,
            offset,
            metadata: String::new(),
        }
    }
}

impl GroupOffset {
    fn into_stored(self, partition: wire::Partition) -> Result<wire::Offset, Error> {
        if self.metadata.len() > MAX_METADATA_BYTES {
            let message = format!(
                "an offset's metadata has {} bytes; keep it to {MAX_METADATA_BYTES}",
                self.metadata.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(wire::Offset {
            partition: Some(partition),
            offset: self.offset,
            metadata: self.metadata,
            time_ms: now_ms(),
        })
    }
}

/// What the coordinator is told of a topic.
fn fact(topic: &Topic) -> wire::Topic {
    wire::Topic {
        name: topic.name.clone(),
        id: topic.id.to_string(),
        serial: topic.serial(),
        layout_epoch: topic.layout_epoch(),
        partitions: topic.partitions.len() as u32,
    }
}

/// `what` is the field that gave the text.
fn check_label(what: &str, text: &str) -> Result<(), Error> {
    let fault = if text.is_empty() {
        "is empty".into()
    } else if text.len() > MAX_NAME_BYTES {
        format!("has {} bytes", text.len())
    } else if let Some(bad) = text.chars().find(|c| c.is_control()) {
        format!("{text:?} has {bad:?}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the {what} {fault}; use 1 to {MAX_NAME_BYTES} bytes without control characters"
    )))
}

/// The way to one group, through changes of its shard's leader.
struct Route<'a> {
    broker: &'a Broker,
    group: &'a str,
    plan: GroupPlan,
}

impl Broker {
    async fn route<'a>(&'a self, group: &'a str) -> Result<Route<'a>, Error> {
        check_label("group's name", group)?;
        Ok(Route {
            broker: self,
            group,
            plan: self.cluster.catalog().await?.shard_of(group),
        })
    }

    fn shard(&self, plan: &GroupPlan) -> Shard {
        Shard::new(self.cluster.replication().clone(), plan.id)
    }

    /// Refuses an offset beyond its partition's end: the records written up to it later would be skipped.
    async fn check_ends(&self, offsets: &[&GroupOffset]) -> Result<(), Error> {
        let mut by_topic = BTreeMap::<_, Vec<&GroupOffset>>::new();
        for offset in offsets {
            let TopicName { name, id } = &offset.partition.topic;
            by_topic.entry((name, id)).or_default().push(offset);
        }
        for offsets in by_topic.into_values() {
            let topic = &offsets[0].partition.topic;
            let partitions = offsets.iter().map(|it| it.partition.partition).collect();
            let ends = self.find_offsets(topic, partitions, Target::End).await?;
            for (GroupOffset { offset, .. }, (partition, end)) in offsets.into_iter().zip(ends) {
                let end = end?.offset;
                if *offset > end {
                    let message = format!(
                        "offset {offset} is out of range: partition {partition} of topic {:?} ends at {end}; commit at most that",
                        topic.name
                    );
                    return Err(Error::new(ErrorKind::OffsetOutOfRange, message));
                }
            }
        }
        Ok(())
    }
}

impl Route<'_> {
    async fn ask(&self, kind: question::Kind) -> Result<Reply, Error> {
        let (shard, mut failing) = (self.broker.shard(&self.plan), None);
        loop {
            match shard.ask(self.group, kind.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(_) => self.await_leader(&mut failing).await?,
            }
        }
    }

    /// Commits a command. A member's commands are numbered, so they are repeated even if their outcome is unknown.
    ///
    /// A refusal is an error, and says that nothing was changed only if no attempt is in doubt.
    async fn propose(&self, kind: command::Kind) -> Result<(), Error> {
        let is_numbered = match &kind {
            command::Kind::Commit(commit) => commit.sender.is_some(),
            other => !matches!(other, command::Kind::Delete(_)),
        };
        let is_commit = matches!(kind, command::Kind::Commit(_));
        let command = Command::about(self.group, kind);
        let (shard, mut failing, mut in_doubt) = (self.broker.shard(&self.plan), None, false);
        let failure = loop {
            match shard.propose(&command).await {
                Ok(outcome) => match self.explain(outcome) {
                    Err(refusal) if is_commit => break refusal,
                    done => return done,
                },
                Err(GroupError::Overloaded) => {
                    let message = "the coordinator has too much waiting; try again";
                    break Error::new(ErrorKind::Overloaded, message);
                }
                Err(error) => in_doubt |= error == GroupError::Unknown,
            }
            if in_doubt && !is_numbered {
                break Error::unavailable("see `millrace cluster status`");
            }
            if let Err(unled) = self.await_leader(&mut failing).await {
                break unled;
            }
        };
        if !in_doubt {
            return Err(failure);
        }
        let message = format!(
            "no majority confirmed a change to group {:?}, which may have taken effect; {failure}",
            self.group
        );
        Err(Error::new(ErrorKind::NotConfirmed, message))
    }

    async fn await_leader(&self, failing: &mut Option<Instant>) -> Result<(), Error> {
        let since = *failing.get_or_insert_with(Instant::now);
        let led = self.broker.cluster.leader_again(&self.plan, since).await;
        let unled = |why| format!("the coordinator of consumer groups is unavailable: {why}");
        led.map(drop).map_err(|why| Error::unavailable(unled(why)))
    }

    fn explain(&self, outcome: Outcome) -> Result<(), Error> {
        let (kind, cause) = match outcome.refusal() {
            Refusal::None => return Ok(()),
            Refusal::NoGroup => (
                ErrorKind::GroupNotFound,
                "does not exist; see `millrace group list`",
            ),
            Refusal::HasMembers => (
                ErrorKind::GroupNotEmpty,
                "has members; stop its consumers first",
            ),
            Refusal::NoMember => (
                ErrorKind::MemberFenced,
                "no longer has this member, which left, or was silent or held on for too long; join as a new member",
            ),
            Refusal::Superseded => (
                ErrorKind::MemberFenced,
                "has a later stream of this member; use that, or a member id of your own",
            ),
            Refusal::NotOwner => (
                ErrorKind::NotOwner,
                "has taken a partition from this member; commit only those that it still owns",
            ),
            Refusal::TopicDeleted => (
                ErrorKind::TopicNotFound,
                "knows a later topic of that name; the one that was meant has been deleted",
            ),
            Refusal::TooManyGroups => (
                ErrorKind::InvalidRequest,
                "cannot be created, because its shard of the coordinator is full; delete groups that are no longer used",
            ),
            Refusal::TooManyMembers => (
                ErrorKind::InvalidRequest,
                "has as many members as it may; run fewer consumers",
            ),
        };
        Err(Error::new(kind, format!("group {:?} {cause}", self.group)))
    }
}

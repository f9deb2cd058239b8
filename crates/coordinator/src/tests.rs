//! One group, driven by commands and a made-up clock.

mod classic;
mod migration;
mod polling;
mod properties;
mod reconciling;
mod transactions;
mod transcripts;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_replication::StateKeys;

use crate::TICK;
use crate::group::Group;
use crate::member::{Member, Partitions};
use crate::state::State;
use crate::timers::Timers;
use crate::wire::command::Kind;
use crate::wire::{
    Assignor, Claim, Command, Commit, Join, Offset, Outcome, Partition, Profile, Quit, Refusal,
    Release, Sender, Topic,
};

const GROUP: &str = "workers";
const SESSION: Duration = Duration::from_secs(10);
const RELEASE: Duration = Duration::from_secs(60);

/// A shard's leader, with the metadata and the store around it.
struct Leader {
    state: State,
    timers: Timers,
    term: u64,
    now: Instant,
    topics: BTreeMap<String, Topic>,
    /// Serials, streams and sequences all come from this.
    counter: u64,
    stored: StateKeys,
}

/// A member such as "x", or a static one such as "x@host".
fn claim(name: &str, epoch: i32) -> Claim {
    let mut parts = name.split('@').map(String::from);
    Claim {
        member: parts.next().unwrap(),
        instance: parts.next(),
        epoch,
        is_classic: false,
    }
}

impl Leader {
    fn new(topics: &[(&str, u32)]) -> Self {
        let mut leader = Self {
            state: State::default(),
            timers: Timers::default(),
            term: 1,
            now: Instant::now(),
            topics: BTreeMap::new(),
            counter: 0,
            stored: StateKeys::new(),
        };
        for &(name, partitions) in topics {
            leader.grow(name, partitions);
        }
        leader
    }

    fn count(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Applies a command, and checks that its changed keys are all that a restart needs.
    fn apply(&mut self, command: Command) -> Refusal {
        self.outcome(command).refusal()
    }

    fn outcome(&mut self, command: Command) -> Outcome {
        let (groups, ids) = (&self.state.groups, &self.state.transactions.ids);
        let before = (groups.clone(), ids.clone());
        let outcome = self.state.apply(command, self.term).unwrap();
        assert!(
            outcome.refusal() == Refusal::None
                || (&self.state.groups, &self.state.transactions.ids) == (&before.0, &before.1)
        );
        for (key, value) in self.state.take_changes() {
            match value {
                Some(value) => self.stored.insert(key, value),
                None => self.stored.remove(&key),
            };
        }
        assert_eq!(self.stored, self.state.export());
        let restored = State::restore(&self.stored).unwrap();
        assert_eq!(restored.groups, self.state.groups);
        assert_eq!(
            (&restored.transactions, &restored.marked),
            (&self.state.transactions, &self.state.marked)
        );
        outcome
    }

    fn send(&mut self, kind: Kind) -> Refusal {
        self.apply(Command::about(GROUP, kind))
    }

    fn group(&self) -> &Group {
        &self.state.groups[GROUP]
    }

    fn member(&self, id: &str) -> Option<&Member> {
        self.state.groups.get(GROUP)?.members.get(id)
    }

    /// The command that adds a member, or attaches it anew.
    fn joining(&mut self, id: &str, topics: &[&str], assignor: Assignor) -> Join {
        let facts = topics.iter().filter_map(|&name| self.topics.get(name));
        Join {
            member: id.into(),
            attachment: self.member(id).map_or(0, |member| member.attachment + 1),
            topics: facts.cloned().collect(),
            stream: self.count(),
            resume: false,
            profile: Some(Profile {
                client_id: String::new(),
                topics: topics.iter().map(|&name| name.into()).collect(),
                assignor: assignor.into(),
                session_timeout_ms: SESSION.as_millis() as u32,
                release_timeout_ms: RELEASE.as_millis() as u32,
                abstains: false,
            }),
            max_members: 8,
            host: String::new(),
        }
    }

    fn join_with(&mut self, id: &str, topics: &[&str], assignor: Assignor) {
        let join = self.joining(id, topics, assignor);
        assert_eq!(self.send(Kind::Join(join)), Refusal::None);
    }

    fn join(&mut self, id: &str, topics: &[&str]) {
        self.join_with(id, topics, Assignor::Sticky);
    }

    fn sender(&mut self, id: &str) -> Sender {
        Sender {
            member: id.into(),
            attachment: self.member(id).map_or(0, |member| member.attachment),
            sequence: self.count(),
        }
    }

    fn leave(&mut self, id: &str) -> Refusal {
        let sender = self.sender(id);
        self.send(Kind::Leave(sender))
    }

    fn release(&mut self, id: &str, partitions: Partitions) -> Refusal {
        let (sender, partitions) = (Some(self.sender(id)), partitions.into_iter().collect());
        self.send(Kind::Release(Release { sender, partitions }))
    }

    /// Every member releases what is revoked, once.
    fn settle(&mut self) {
        let members = self.state.groups.get(GROUP).map(|it| it.members.clone());
        for (id, member) in members.unwrap_or_default() {
            assert_eq!(self.release(&id, member.revoked), Refusal::None);
        }
    }

    /// Commits `offset` in each of `partitions`, which are written as "a0".
    fn commit(&mut self, sender: Option<Sender>, partitions: &[&str], offset: u64) -> Refusal {
        let offsets = partitions.iter().map(|name| Offset {
            partition: Some(self.partition(name)),
            offset,
            ..Offset::default()
        });
        let topics = partitions
            .iter()
            .map(|name| self.topics[&name[..1]].clone());
        self.send(Kind::Commit(Commit {
            topics: topics.filter(|_| sender.is_none()).collect(),
            offsets: offsets.collect(),
            sender,
            ..Commit::default()
        }))
    }

    fn commit_as(&mut self, id: &str, partitions: &[&str], offset: u64) -> Refusal {
        let sender = self.sender(id);
        self.commit(Some(sender), partitions, offset)
    }

    fn partition(&self, name: &str) -> Partition {
        Partition {
            topic: self.topics[&name[..1]].serial,
            index: name[1..].parse().unwrap(),
        }
    }

    /// Creates or grows a topic in the metadata.
    fn grow(&mut self, name: &str, more: u32) {
        let serial = self.count();
        let topic = self.topics.entry(name.into()).or_insert(Topic {
            name: name.into(),
            serial,
            ..Topic::default()
        });
        topic.partitions += more;
        topic.layout_epoch += 1;
    }

    /// Tells the groups of the metadata.
    fn learn(&mut self) {
        let news = |it: &Self| (it.state).news(|name| it.topics.get(name).cloned(), |_, _| true);
        for command in news(self) {
            assert_eq!(self.apply(command), Refusal::None);
        }
        assert_eq!(news(self), []);
    }

    /// Lets time pass, in which only the members in `alive` are heard.
    fn pass(&mut self, time: Duration, alive: &[&str]) {
        let end = self.now + time;
        loop {
            let timed = |id: &&str| crate::waits::timed(self.state.groups.get(GROUP)?, id);
            for member in alive.iter().filter_map(timed) {
                self.timers.renew(member, Duration::ZERO, self.now);
            }
            for expiry in self.timers.expiries(&self.state, self.term, self.now) {
                assert_eq!(self.apply(expiry), Refusal::None);
            }
            for wait in self.timers.waits(&self.state, self.term) {
                assert_eq!(self.apply(wait), Refusal::None);
            }
            if self.now >= end {
                return;
            }
            self.now += TICK;
        }
    }

    fn name(&self, partition: &Partition) -> String {
        let mut topics = self.group().topics.values();
        let topic = topics
            .find(|topic| topic.serial == partition.topic)
            .unwrap();
        format!("{}{}", topic.name, partition.index)
    }

    /// Who owns what, as in "x: a0 a1! | y: a2". A mark means revoked.
    fn owners(&self) -> String {
        let members = self.group().members.iter().map(|(id, member)| {
            let revoked = &member.revoked;
            let mark = |partition| if revoked.contains(partition) { "!" } else { "" };
            let owned = member.owned.iter();
            let owned = owned.map(|it| format!(" {}{}", self.name(it), mark(it)));
            format!("{id}:{}", String::from_iter(owned))
        });
        Vec::from_iter(members).join(" | ")
    }

    /// Commits 1 in a partition, as a member without a stream.
    fn commit_by(&mut self, claim: Claim, partition: &str) -> Refusal {
        let offset = Offset {
            partition: Some(self.partition(partition)),
            offset: 1,
            ..Offset::default()
        };
        self.send(Kind::Commit(Commit {
            claim: Some(claim),
            topics: vec![self.topics[&partition[..1]].clone()],
            offsets: vec![offset],
            ..Commit::default()
        }))
    }

    fn quit(&mut self, claim: Claim, away: bool) -> Refusal {
        let claim = Some(claim);
        self.send(Kind::Quit(Quit { claim, away }))
    }

    /// As in "a0=5 a1=0".
    fn offsets(&self) -> String {
        let offsets = self.group().offsets.iter();
        let offsets = offsets.map(|(it, offset)| format!("{}={}", self.name(it), offset.offset));
        Vec::from_iter(offsets).join(" ")
    }
}

//! One group's state, and the assignment of its partitions. The commands are in `membership`, `commits` and `classic`.
//!
//! There is no barrier. A change computes a target for each member. A partition that a member must give up is
//! revoked, and a partition that the member is to get is granted as soon as nobody owns it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use crate::assignor::{assign, elect, sort_members};
use crate::member::{Member, Partitions};
use crate::wire::{
    Assignor, ClassicMember, Description, Learn, Offset, Outcome, Partition, Pending, Phase,
    Rebalance, Refusal, Sender, Stage, Topic, Wait,
};

/// One of a group's keys in the store.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Rebalance,
    Group,
    Classic(String),
    Invited(String),
    Member(String),
    Offset(Partition),
    Pending(i64),
    /// Kept apart from the member's key, so that a commit does not store the member's partitions again.
    Sequence(String),
    Topic(String),
    Wait(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub epoch: u64,
    /// When a command last left the group without members. 0 if no command has since level 4.
    pub idle_since_ms: i64,
    /// The last member to join, classic ones apart, was a polling one.
    pub polled: bool,
    /// Rises with each rebalance. It stays 0 until a polling member reconciles.
    pub assignment_epoch: i32,
    /// Set while the targets are from this earlier assignment epoch, because members have left and none has polled since.
    pub stale_since: Option<i32>,
    pub members: BTreeMap<String, Member>,
    /// Set while the latest members are classic ones. Then `members` is empty, and otherwise `classic` is.
    pub rebalance: Option<Rebalance>,
    pub classic: BTreeMap<String, ClassicMember>,
    /// The clients that have been given an id for a classic group, and have yet to join with that id.
    pub invited: BTreeMap<String, ClassicMember>,
    /// The topics that have a subscriber, an owner or an offset, by name.
    pub topics: BTreeMap<String, Topic>,
    pub offsets: BTreeMap<Partition, Offset>,
    /// By producer id.
    pub pending: BTreeMap<i64, Pending>,
    /// By member id.
    pub waits: BTreeMap<String, Wait>,
    /// Who gets each partition that its owner has yet to release. Derived from the members.
    pub heirs: BTreeMap<Partition, String>,
    pub changed: BTreeSet<Key>,
}

impl From<Refusal> for Outcome {
    fn from(refusal: Refusal) -> Self {
        Self {
            refusal: refusal.into(),
            ..Self::default()
        }
    }
}

impl Topic {
    /// Each of the topic's partitions.
    pub fn all(&self) -> impl Iterator<Item = Partition> + use<> {
        let topic = self.serial;
        (0..self.partitions).map(move |index| Partition { topic, index })
    }

    pub(crate) fn is_newer_than(&self, other: &Self) -> bool {
        (self.serial, self.layout_epoch, self.frees)
            > (other.serial, other.layout_epoch, other.frees)
    }
}

impl Group {
    /// Takes those of `partitions` that are revoked from a member, and grants them to their heirs.
    pub fn hand_on(&mut self, id: &str, partitions: Vec<Partition>) {
        let epoch = self.next_epoch();
        for partition in partitions {
            if !self.members[id].revoked.contains(&partition) {
                continue;
            }
            let heir = self.heirs.remove(&partition);
            let member = self.change(id, epoch);
            member.revoked.remove(&partition);
            member.owned.remove(&partition);
            member.revoked_since = epoch;
            if heir.as_deref() != Some(id) {
                member.aborted.remove(&partition);
            }
            if let Some(heir) = heir {
                self.change(&heir, epoch).owned.insert(partition);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.classic.is_empty() && !self.is_gathering()
    }

    /// Whether the group has neither members nor offsets.
    pub fn is_vacant(&self) -> bool {
        self.is_empty() && self.offsets.is_empty() && self.pending.is_empty()
    }

    pub fn learn(&mut self, Learn { topics, deleted }: Learn) {
        let gone = self.topics.values();
        let gone = gone.filter(|topic| deleted.contains(&topic.serial));
        for name in Vec::from_iter(gone.map(|topic| topic.name.clone())) {
            self.forget(&name);
        }
        self.learn_of(topics);
        self.reassign();
    }

    /// The member, unless the sender is fenced: by the member's removal, by a later attachment or by a later command.
    ///
    /// [`commit`](crate::commits::commit) also checks that the member owns each partition. Without these checks:
    ///
    /// 1. Member A owns partition 0 and commits offset 10, but the command is held up.
    /// 2. A expires. B gets the partition, reads on and commits 90.
    /// 3. A's command arrives and sets the offset back to 10, so the next owner reads 10 to 89 again.
    ///
    /// In step 3, A is fenced because it is no longer a member. If A has instead attached anew or sent a later command,
    /// the attachment or the sequence fences the old command. If A has only lost the partition, the owner's check does.
    pub fn member(&self, sender: &Sender) -> Result<&Member, Refusal> {
        let member = self.members.get(&sender.member).ok_or(Refusal::NoMember)?;
        if member.attachment != sender.attachment || member.sequence > sender.sequence {
            return Err(Refusal::Superseded);
        }
        Ok(member)
    }

    pub fn assignor(&self) -> Assignor {
        elect(self.members.values())
    }

    pub fn phase(&self) -> Phase {
        let is_moving = |member: &Member| !member.is_settled(self.assignment_epoch);
        let rebalance = self.rebalance.as_ref();
        let in_rebalance = rebalance.is_some_and(|it| it.stage() != Stage::Stable);
        if self.is_empty() {
            Phase::Empty
        } else if in_rebalance || self.members.values().any(is_moving) {
            Phase::Rebalancing
        } else {
            Phase::Stable
        }
    }

    /// The group's description without topics, members and offsets.
    pub fn summary(&self, name: &str) -> Description {
        Description {
            name: name.into(),
            phase: self.phase().into(),
            epoch: self.epoch,
            assignor: self.assignor().into(),
            member_count: (self.members.len() + self.classic.len()) as u32,
            rebalance: self.rebalance.clone(),
            polled: self.polled,
            assignment_epoch: self.assignment_epoch,
            stale_since: self.stale_since,
            ..Description::default()
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let members = self.members.keys().flat_map(|id| Self::keys_of(id));
        members
            .chain(self.offsets.keys().copied().map(Key::Offset))
            .chain(self.pending.keys().copied().map(Key::Pending))
            .chain(self.topics.keys().cloned().map(Key::Topic))
            .chain(self.classic.keys().cloned().map(Key::Classic))
            .chain(self.invited.keys().cloned().map(Key::Invited))
            .chain(self.waits.keys().cloned().map(Key::Wait))
            .chain([Key::Rebalance, Key::Group])
    }

    pub fn find_heirs(&mut self) {
        self.heirs.clear();
        for (id, member) in &self.members {
            let awaited = member.awaited();
            self.heirs
                .extend(awaited.map(|partition| (partition, id.clone())));
        }
    }

    pub fn keys_of(member: &str) -> [Key; 2] {
        [Key::Member(member.into()), Key::Sequence(member.into())]
    }

    pub fn next_epoch(&mut self) -> u64 {
        self.changed.insert(Key::Group);
        self.epoch += 1;
        self.epoch
    }

    pub fn follow(&mut self, sender: &Sender) {
        if let Some(member) = self.members.get_mut(&sender.member) {
            member.sequence = sender.sequence;
            self.changed.insert(Key::Sequence(sender.member.clone()));
        }
    }

    /// A member whose partitions are about to change.
    pub fn change(&mut self, id: &str, epoch: u64) -> &mut Member {
        self.changed.insert(Key::Member(id.into()));
        let member = self.members.get_mut(id);
        let member = member.expect("only members send commands and inherit");
        member.epoch = epoch;
        member
    }

    pub fn has_subscriber(&self, topic: &String) -> bool {
        self.members.values().any(|member| member.subscribes(topic))
    }

    /// Stores those of `topics` that are new or have changed, and returns whether there were any.
    ///
    /// A partition that appears while the group subscribes is read from its initial offset, wherever new members begin.
    pub fn learn_of(&mut self, topics: Vec<Topic>) -> bool {
        let mut news = false;
        for topic in topics {
            let old_partitions = match self.topics.get(&topic.name) {
                Some(known) if !topic.is_newer_than(known) => continue,
                Some(known) if known.serial == topic.serial => known.partitions,
                _ => {
                    self.forget(&topic.name);
                    match self.has_subscriber(&topic.name) {
                        true => 0,
                        false => topic.partitions,
                    }
                }
            };
            for partition in topic.all().skip(old_partitions as usize) {
                let initial = topic.initial_offsets.get(partition.index as usize);
                let start = Offset {
                    partition: Some(partition),
                    offset: initial.copied().unwrap_or(0),
                    ..Offset::default()
                };
                self.offsets.insert(partition, start);
                self.changed.insert(Key::Offset(partition));
            }
            self.drop_offsets(topic.serial, topic.partitions..old_partitions);
            self.changed.insert(Key::Topic(topic.name.clone()));
            self.topics.insert(topic.name.clone(), topic);
            news = true;
        }
        news
    }

    fn forget(&mut self, name: &str) {
        let Some(topic) = self.topics.remove(name) else {
            return;
        };
        self.changed.insert(Key::Topic(name.into()));
        self.drop_offsets(topic.serial, 0..topic.partitions);
    }

    fn drop_offsets(&mut self, topic: u64, indexes: Range<u32>) {
        self.drop_pending(|_, it| it.topic == topic && indexes.contains(&it.index));
        for partition in indexes.map(|index| Partition { topic, index }) {
            if self.offsets.remove(&partition).is_some() {
                self.changed.insert(Key::Offset(partition));
            }
        }
    }

    /// By the topic's serial.
    pub fn partition_counts(&self) -> HashMap<u64, u32> {
        let topics = self.topics.values();
        topics.map(|it| (it.serial, it.partitions)).collect()
    }

    pub fn forget_unused_topics(&mut self) {
        let pending = self.pending_offsets().filter_map(|it| it.partition);
        let pending: HashSet<_> = pending.map(|partition| partition.topic).collect();
        let unused = self.topics.values().filter(|topic| {
            let is_used = |partition| {
                let owns = |member: &Member| member.owned.contains(&partition);
                self.offsets.contains_key(&partition) || self.members.values().any(owns)
            };
            !self.has_subscriber(&topic.name)
                && !pending.contains(&topic.serial)
                && !topic.all().any(is_used)
        });
        for name in Vec::from_iter(unused.map(|topic| topic.name.clone())) {
            self.forget(&name);
        }
    }

    /// Begins the next assignment epoch, and assigns for it.
    pub fn reassign(&mut self) {
        self.raise_assignment_epoch();
        self.assign();
    }

    pub fn raise_assignment_epoch(&mut self) {
        if self.assignment_epoch > 0 {
            self.assignment_epoch = self.assignment_epoch.saturating_add(1);
            self.changed.insert(Key::Group);
        }
    }

    /// Computes the targets anew, revokes what must move, and grants what is free.
    pub fn assign(&mut self) {
        self.forget_unused_topics();
        self.stale_since = None;
        let epoch = self.next_epoch();
        let assignor = self.assignor();
        let counts = self.partition_counts();
        let mut members: Vec<_> = self.members.iter_mut().collect();
        sort_members(assignor, &mut members);
        let seen: Vec<_> = members.iter().map(|(_, member)| &**member).collect();
        let targets = assign(assignor, &seen, self.topics.values());
        let taken = seen.iter().flat_map(|member| &member.owned);
        let taken: HashSet<_> = taken.copied().collect();
        let exists = |it: &Partition| counts.get(&it.topic).is_some_and(|&count| it.index < count);

        for ((id, member), target) in members.into_iter().zip(targets) {
            let lost = !member.owned.iter().all(exists);
            let free = target.iter().filter(|partition| !taken.contains(partition));
            let granted: Vec<_> = free.copied().collect();
            if target == member.target && granted.is_empty() && !lost {
                continue;
            }
            member.owned.retain(exists);
            member.revoked.retain(exists);
            member.aborted.retain(|partition, _| exists(partition));
            let revoked_before = member.revoked.len();
            if revoked_before == 0 {
                member.revoked_since = epoch;
            }
            member.revoked.extend(member.owned.difference(&target));
            if lost || !granted.is_empty() || member.revoked.len() > revoked_before {
                member.epoch = epoch;
            }
            member.owned.extend(granted);
            member.target = target;
            self.changed.insert(Key::Member(id.clone()));
        }
        self.find_heirs();
    }

    /// Whether a rebalance is waiting for members to join.
    pub fn is_gathering(&self) -> bool {
        let stage = self.rebalance.as_ref().map(Rebalance::stage);
        stage == Some(Stage::Gathering)
    }

    /// `test` is given each pending offset's order and partition.
    pub fn drop_pending(&mut self, test: impl Fn(u64, Partition) -> bool) {
        for (&id, Pending { order, offsets, .. }) in &mut self.pending {
            let is_dropped = |it: &mut Offset| test(*order, it.partition.unwrap_or_default());
            if offsets.extract_if(.., is_dropped).count() > 0 {
                self.changed.insert(Key::Pending(id));
            }
        }
    }

    pub fn pending_offsets(&self) -> impl Iterator<Item = &Offset> {
        self.pending.values().flat_map(|it| &it.offsets)
    }

    /// Wakes each streaming member that has since got a partition of these pending offsets, and waits to read it.
    pub fn wake_heirs(&mut self, pending: &Pending) {
        let sender = self.members.get(&pending.member);
        let partitions = pending.offsets.iter().filter_map(|it| it.partition);
        let has_moved = |it: &Partition| sender.is_none_or(|sender| !sender.owned.contains(it));
        let moved = Partitions::from_iter(partitions.filter(has_moved));
        if moved.is_empty() {
            return;
        }
        let members = self.members.iter();
        let heirs = members.filter(|(_, it)| it.polling.is_none() && !it.owned.is_disjoint(&moved));
        for heir in Vec::from_iter(heirs.map(|(id, _)| id.clone())) {
            let epoch = self.next_epoch();
            self.change(&heir, epoch);
        }
    }

    /// A partition's offset, unless that offset is negative.
    pub fn offset(&self, partition: &Partition) -> Option<&Offset> {
        let offset = self.offsets.get(partition);
        offset.filter(|it| it.negative.is_none())
    }

    /// Since when the group has had no member, no commit and no offset that waits for a transaction.
    pub fn idle_since_ms(&self) -> Option<i64> {
        let last_commit_ms = || self.offsets.values().map(|it| it.time_ms).max();
        (self.is_empty() && self.pending.is_empty()).then(|| match self.idle_since_ms {
            0 => last_commit_ms().unwrap_or(0),
            since_ms => since_ms,
        })
    }
}

//! Whose commit counts in a group, and which of its offsets may be removed.

use std::collections::BTreeSet;

use millrace_record::is_planted;

use crate::group::{Group, Key};
use crate::wire::{Commit, Forget, Offset, Outcome, Partition, Refusal, Stage, Topic};

impl Group {
    pub fn commit(&mut self, mut commit: Commit) -> Result<(), Outcome> {
        let owner = match (&commit.sender, &commit.claim) {
            (None, Some(_)) if is_planted("unfenced-commits") => None,
            (Some(sender), _) => Some(self.member(sender)?),
            (None, Some(claim)) if self.round.is_none() => match self.members.get(&claim.member) {
                Some(member) if !member.reconciles() => Some(self.polling_member(claim)?.0),
                _ => self
                    .check_epoch_of_commit(claim, &commit.offsets)
                    .map(|()| None)?,
            },
            (None, Some(claim)) => match self.present_member(claim)? {
                // Kafka's producers cannot take this refusal, and the next owner waits for their marker.
                (_, round) if round.stage() == Stage::Dealing && commit.part.is_none() => {
                    Err(Refusal::Rebalancing)?
                }
                _ => None,
            },
            (None, None) if self.takes_from_outside(&commit) => None,
            (None, None) => Err(Refusal::HasMembers)?,
        };
        let mut partitions = commit.offsets.iter().filter_map(|offset| offset.partition);
        let is_anothers = |it: &Partition| owner.is_some_and(|owner| !owner.owned.contains(it));
        let is_replaced = |topic: &Topic| {
            let known = self.topics.get(&topic.name);
            known.is_some_and(|known| known.serial > topic.serial)
        };
        let mut has_new_partitions = false;
        if let Some(other) = partitions.find(is_anothers) {
            return Err(Outcome {
                partition: Some(other),
                ..Refusal::NotOwner.into()
            });
        } else if commit.topics.iter().any(is_replaced) {
            return Err(Refusal::TopicDeleted.into());
        } else if owner.is_none() {
            let topics = commit.topics.into_iter();
            let (subscribed, others) = topics.partition(|it| self.has_subscriber(&it.name));
            has_new_partitions = self.learn_of(subscribed);
            self.learn_of(others);
            let counts = self.partition_counts();
            let is_freed = |it: Partition| {
                counts
                    .get(&it.topic)
                    .is_some_and(|&count| it.index >= count)
            };
            commit
                .offsets
                .retain(|it| !it.partition.is_some_and(is_freed));
        } else if let Some(sender) = &commit.sender {
            self.check_order(&sender.member, &commit)?;
            match commit.part {
                Some(_) if commit.keeps_order => self.note_transacting(&sender.member),
                Some(_) => {}
                None => self.follow(sender),
            }
        }
        if let Some(part) = commit.part {
            let member = commit
                .sender
                .map(|it| it.member)
                .or(commit.claim.map(|it| it.member));
            self.hold(part, member.unwrap_or_default(), commit.offsets);
        } else if commit.only_first {
            commit
                .offsets
                .retain(|it| self.offset(&it.partition.unwrap_or_default()).is_none());
            self.store(commit.offsets, 0);
        } else {
            self.store(commit.offsets, u64::MAX);
            if let Some(sender) = &commit.sender {
                self.forget_aborts(&sender.member);
            }
        }
        // The leader sends no news of a topic that the group has learned of from a commit.
        if has_new_partitions {
            self.rebalance();
        }
        Ok(())
    }

    pub fn forget_offsets(&mut self, Forget { topic, indexes }: Forget) -> Result<(), Outcome> {
        if self
            .round
            .as_ref()
            .is_some_and(|it| !self.is_empty() && !it.is_of_consumers())
        {
            return Err(Refusal::HasMembers.into());
        }
        let mut classic = self.classic.values();
        if self.has_subscriber(&topic) || classic.any(|it| it.topics().contains(&topic)) {
            return Err(Refusal::Subscribed.into());
        }
        if let Some(topic) = self.topics.get(&topic).map(|topic| topic.serial) {
            let partitions =
                BTreeSet::from_iter(indexes.into_iter().map(|index| Partition { topic, index }));
            self.drop_pending(|_, it| partitions.contains(&it));
            for partition in partitions {
                self.offsets.remove(&partition);
                self.changed.insert(Key::Offset(partition));
            }
        }
        self.forget_unused_topics();
        Ok(())
    }

    /// A partition's offset, unless it has none or a negative one.
    pub fn offset(&self, partition: &Partition) -> Option<&Offset> {
        self.offsets
            .get(partition)
            .filter(|it| it.negative.is_none())
    }

    /// Whether a commit that names no member counts.
    ///
    /// Many of Kafka's producers cannot name one, and are fenced by their epoch alone. A member with a stream is fed
    /// from a place that only its own commits and aborts move, so its partitions stay closed to them.
    fn takes_from_outside(&self, commit: &Commit) -> bool {
        let is_streamed = |partition: Partition| {
            let mut members = self.members.values();
            members.any(|it| it.polling.is_none() && it.owned.contains(&partition))
        };
        let mut partitions = commit.offsets.iter().filter_map(|it| it.partition);
        self.is_empty()
            || commit.from_kafka && commit.part.is_some() && !partitions.any(is_streamed)
    }
}

//! Whose commit counts in a group and whose is fenced, and which of the group's offsets may be removed.

use std::collections::BTreeSet;

use millrace_record::is_planted;

use crate::group::{Group, Key};
use crate::wire::{Commit, Forget, Offset, Outcome, Partition, Refusal, Stage, Topic};
use crate::{classic, pending, polling, reconciling, rewinding};

/// Stores a commit's offsets, unless its sender is fenced. [`Group::member`] shows what the checks prevent.
pub fn commit(group: &mut Group, mut commit: Commit) -> Result<(), Outcome> {
    let owner = match (&commit.sender, &commit.claim) {
        (None, Some(_)) if is_planted("unfenced-commits") => None,
        // A gRPC member.
        (Some(sender), _) => Some(group.member(sender)?),
        // A member of Kafka's consumer protocol (KIP-848).
        (None, Some(claim)) if group.rebalance.is_none() => {
            match group.members.get(&claim.member) {
                Some(member) if !member.reconciles() => {
                    Some(polling::polling_member(group, claim)?.0)
                }
                _ => reconciling::check_epoch_of_commit(group, claim, &commit.offsets)
                    .map(|()| None)?,
            }
        }
        // A member of Kafka's classic protocol.
        (None, Some(claim)) => match classic::present_member(group, claim)? {
            // A transaction's commit passes, because Kafka's producers fail on `Rebalancing`. The next owner awaits its marker.
            (_, rebalance) if rebalance.stage() == Stage::Syncing && commit.part.is_none() => {
                Err(Refusal::Rebalancing)?
            }
            _ => None,
        },
        (None, None) if takes_from_outside(group, &commit) => None,
        (None, None) => Err(Refusal::HasMembers)?,
    };
    let mut partitions = commit.offsets.iter().filter_map(|offset| offset.partition);
    // A member is fenced from each partition that it does not own.
    let is_anothers = |it: &Partition| owner.is_some_and(|owner| !owner.owned.contains(it));
    let is_replaced = |topic: &Topic| {
        let known = group.topics.get(&topic.name);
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
        let (subscribed, others) = topics.partition(|it| group.has_subscriber(&it.name));
        has_new_partitions = group.learn_of(subscribed);
        group.learn_of(others);
        let counts = group.partition_counts();
        let is_freed = |it: Partition| counts.get(&it.topic).is_some_and(|&end| it.index >= end);
        let offsets = &mut commit.offsets;
        offsets.retain(|it| !it.partition.is_some_and(is_freed));
    } else if let Some(sender) = &commit.sender {
        rewinding::check_order(group, &sender.member, &commit)?;
        match commit.part {
            Some(_) if commit.keeps_order => rewinding::note_transacting(group, &sender.member),
            Some(_) => {}
            None => group.follow(sender),
        }
    }
    if let Some(part) = commit.part {
        let sender = commit.sender.map(|it| it.member);
        let member = sender.or(commit.claim.map(|it| it.member));
        pending::hold(group, part, member.unwrap_or_default(), commit.offsets);
    } else if commit.only_first {
        let is_first = |it: &Offset| group.offset(&it.partition.unwrap_or_default()).is_none();
        commit.offsets.retain(is_first);
        pending::store(group, commit.offsets, 0);
    } else {
        pending::store(group, commit.offsets, u64::MAX);
        if let Some(sender) = &commit.sender {
            rewinding::forget_aborts(group, &sender.member);
        }
    }
    // The leader sends no news of a topic that the group has learned of from a commit.
    if has_new_partitions {
        group.reassign();
    }
    Ok(())
}

pub fn forget_offsets(group: &mut Group, Forget { topic, indexes }: Forget) -> Result<(), Outcome> {
    let rebalance = group.rebalance.as_ref();
    if rebalance.is_some_and(|it| !group.is_empty() && !it.is_of_consumers()) {
        return Err(Refusal::HasMembers.into());
    }
    let mut classic = group.classic.values();
    if group.has_subscriber(&topic) || classic.any(|it| it.topics().contains(&topic)) {
        return Err(Refusal::Subscribed.into());
    }
    if let Some(topic) = group.topics.get(&topic).map(|topic| topic.serial) {
        let partitions =
            BTreeSet::from_iter(indexes.into_iter().map(|index| Partition { topic, index }));
        group.drop_pending(|_, it| partitions.contains(&it));
        for partition in partitions {
            group.offsets.remove(&partition);
            group.changed.insert(Key::Offset(partition));
        }
    }
    group.forget_unused_topics();
    Ok(())
}

/// Whether a commit that names no member counts.
///
/// Many of Kafka's producers cannot name one, and are fenced by their epoch alone. A member with a stream is fed
/// from a place that only its own commits and aborts move, so its partitions stay closed to them.
fn takes_from_outside(group: &Group, commit: &Commit) -> bool {
    let is_streamed = |partition: Partition| {
        let mut members = group.members.values();
        members.any(|it| it.polling.is_none() && it.owned.contains(&partition))
    };
    let mut partitions = commit.offsets.iter().filter_map(|it| it.partition);
    group.is_empty() || commit.from_kafka && commit.part.is_some() && !partitions.any(is_streamed)
}

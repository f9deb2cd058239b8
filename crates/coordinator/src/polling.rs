//! Members that poll for their partitions, as in Kafka's consumer protocol. They share a group with those that stream.
//!
//! Such a member is told its whole assignment, and releases a partition by reporting what it holds without it.
//! From level 4 on, `reconciling` decides what the member is told.

use crate::group::Group;
use crate::member::{Member, Partitions, pack, unpack};
use crate::wire::{Claim, Outcome, Poll, Polling, Refusal};
use crate::{classic, reconciling};

/// The member, which must poll. A zombie, which claims an epoch that no longer counts, is fenced.
pub fn polling_member<'a>(
    group: &'a Group,
    claim: &Claim,
) -> Result<(&'a Member, &'a Polling), Refusal> {
    let (member, polling) = claimed(group, claim)?;
    if polling.away || !(polling.first_epoch..=polling.last_epoch).contains(&claim.epoch) {
        return Err(Refusal::WrongEpoch);
    }
    Ok((member, polling))
}

/// Adds or updates a member whose claim has been checked, in the place of `predecessor` if it has one.
pub fn take_poll(
    group: &mut Group,
    claim: &Claim,
    predecessor: Option<String>,
    poll: Poll,
    must_rebalance: bool,
) -> Outcome {
    let id = &claim.member;
    let joins = claim.epoch == 0;
    let mut changed = group.learn_of(poll.topics) || must_rebalance;
    let joined = group.next_epoch();
    let assignor = group.assignor();
    if group.rebalance.is_some() {
        group.assignment_epoch = 0;
        classic::end_classic(group);
    }
    if let Some(member) = predecessor.as_ref().and_then(|it| group.members.remove(it)) {
        group.members.insert(id.clone(), member);
        let keys = predecessor.iter().flat_map(|it| Group::keys_of(it));
        group.changed.extend(keys);
        group.find_heirs();
    }
    group.changed.extend(Group::keys_of(id));
    let member = group.members.entry(id.clone()).or_insert(Member {
        joined,
        epoch: joined,
        ..Member::default()
    });
    // A node that has yet to hear of level 4 does not take a member back to the earlier rules.
    let reconciles = poll.reconciles || member.reconciles();
    let before = member.polling.take().unwrap_or_default();
    let last_epoch = before.last_epoch;
    let said = poll.polling.unwrap_or_default();
    member.polling = Some(Polling {
        first_epoch: before.first_epoch,
        last_epoch,
        told: before.told,
        offered: before.offered,
        reconciliation: before.reconciliation.or(reconciles.then(Default::default)),
        away: false,
        rack: said.rack.or(before.rack.filter(|_| reconciles)),
        ..said
    });
    if joins {
        member.stream = poll.stream;
    }
    let had = std::mem::replace(&mut member.profile, poll.profile.unwrap_or_default());
    if reconciles {
        changed |= had.topics != member.profile.topics || assignor != group.assignor();
        group.assignment_epoch = group.assignment_epoch.max(last_epoch).max(1);
    } else {
        changed |= had != member.profile || predecessor.is_some();
    }
    if changed {
        group.reassign();
    } else if group.stale_since.is_some() {
        group.assign();
    }
    // A member that joins holds nothing unless it says so, whatever it or its predecessor was told.
    let holds = (poll.reports || joins).then(|| Partitions::from_iter(poll.reported));
    let generation = match reconciles {
        true => reconciling::reconcile(group, claim, holds.as_ref()),
        false => offer_owned(group, id, joins, holds.as_ref()),
    };
    Outcome {
        generation,
        ..Outcome::default()
    }
}

/// Before level 4, a member is offered all that it owns, and has an epoch of its own. Returns that epoch.
fn offer_owned(group: &mut Group, id: &str, joins: bool, holds: Option<&Partitions>) -> i32 {
    let member = &group.members[id];
    let offered = member.polling.iter().flat_map(|it| unpack(&it.offered));
    let offered = Partitions::from_iter(offered.filter(|_| !joins));
    let may_hold = |it: &_| offered.contains(it) && holds.is_none_or(|all| all.contains(it));
    let released = member.revoked.iter().copied().filter(|it| !may_hold(it));
    group.hand_on(id, released.collect());

    let member = group.members.get_mut(id).expect("only members poll");
    let polling = member.polling.get_or_insert_default();
    let has_news = joins || member.epoch != polling.told;
    polling.last_epoch = polling.last_epoch.saturating_add(has_news.into());
    if joins {
        polling.first_epoch = polling.last_epoch;
    }
    (polling.told, polling.offered) = (member.epoch, pack(&member.owned));
    polling.last_epoch
}

/// The member that has the claim's instance id.
pub fn holder_of<'a>(group: &'a Group, claim: &Claim) -> Option<(&'a String, &'a Polling)> {
    let instance = claim.instance.as_ref()?;
    let members = group.members.iter();
    let mut polling = members.filter_map(|(id, it)| Some((id, it.polling.as_ref()?)));
    polling.find(|(_, polling)| polling.instance.as_ref() == Some(instance))
}

/// The member, if it polls, whatever its epoch.
pub fn claimed<'a>(group: &'a Group, claim: &Claim) -> Result<(&'a Member, &'a Polling), Refusal> {
    let member = group.members.get(&claim.member);
    let found = member.and_then(|member| Some((member, member.polling.as_ref()?)));
    let has_instance = |(member, polling): &(&Member, &Polling)| {
        !member.reconciles() || claim.instance.is_none() || claim.instance == polling.instance
    };
    match found.filter(has_instance) {
        Some(found) => Ok(found),
        None if holder_of(group, claim).is_some() => Err(Refusal::InstanceTaken),
        None => Err(Refusal::NoMember),
    }
}

/// Checks that a member may join, and returns the member whose place it takes.
pub fn find_place(
    group: &Group,
    claim: &Claim,
    max_members: u32,
) -> Result<Option<String>, Refusal> {
    let known = group.members.get(&claim.member);
    // A classic member that stops does not say so.
    let may_have_stopped = |polling: &Polling| polling.away || polling.classic.is_some();
    match holder_of(group, claim).filter(|(id, _)| **id != claim.member) {
        _ if !group.classic.is_empty() => Err(Refusal::OtherProtocol),
        _ if known.is_some_and(|it| it.polling.is_none()) => Err(Refusal::Superseded),
        Some((id, polling)) if may_have_stopped(polling) && known.is_none() => Ok(Some(id.clone())),
        Some(_) => Err(Refusal::InstanceTaken),
        None if known.is_none() && group.members.len() >= max_members as usize => {
            Err(Refusal::TooManyMembers)
        }
        None => Ok(None),
    }
}

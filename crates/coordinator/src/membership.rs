//! The commands by which members come and go, whichever protocol they speak.

use crate::group::{Group, Key};
use crate::member::Member;
use crate::wire::{Claim, Join, Outcome, Poll, Refusal, Release, Sender};
use crate::{classic, migration, polling, reconciling};

pub fn join(group: &mut Group, join: Join) -> Result<(), Outcome> {
    match group.members.get(&join.member) {
        None if !group.classic.is_empty() => Err(Refusal::OtherProtocol),
        Some(known) if known.stream == join.stream => return Ok(()),
        Some(known) if known.attachment >= join.attachment => Err(Refusal::Superseded),
        None if join.resume => Err(Refusal::NoMember),
        None if group.members.len() >= join.max_members as usize => Err(Refusal::TooManyMembers),
        _ => Ok(()),
    }?;
    // Before the member counts as a subscriber: these topics were there first.
    let mut changed = group.learn_of(join.topics);
    let profile = join.profile.unwrap_or_default();
    let epoch = group.next_epoch();
    let member = group.members.entry(join.member.clone()).or_insert(Member {
        joined: epoch,
        epoch,
        ..Member::default()
    });
    changed |= member.profile != profile;
    (member.profile, member.stream) = (profile, join.stream);
    (member.attachment, member.sequence, member.polling) = (join.attachment, 0, None);
    member.host = join.host;
    group.polled = false;
    classic::end_classic(group);
    group.changed.extend(Group::keys_of(&join.member));
    if changed {
        group.reassign();
    }
    Ok(())
}

pub fn release(group: &mut Group, release: Release) -> Result<(), Outcome> {
    let sender = release.sender.unwrap_or_default();
    group.member(&sender)?;
    group.follow(&sender);
    group.hand_on(&sender.member, release.partitions);
    Ok(())
}

/// Removes a member without a stream, or keeps its place for its successor.
pub fn quit(group: &mut Group, claim: &Claim, away: bool) -> Result<(), Outcome> {
    match group.rebalance {
        Some(_) => classic::leave_classic(group, claim),
        None => stop_polling(group, claim, away),
    }
}

/// Removes a member that leaves or has expired.
pub fn remove(group: &mut Group, sender: &Sender) -> Result<(), Outcome> {
    if group.classic.contains_key(&sender.member) || group.invited.contains_key(&sender.member) {
        classic::drop_classic(group, &sender.member);
        return Ok(());
    }
    group.member(sender)?;
    group.members.remove(&sender.member);
    group.changed.extend(Group::keys_of(&sender.member));
    if migration::downgrade(group) {
        return Ok(());
    }
    if group.members.is_empty() || !group.members.values().all(Member::reconciles) {
        group.reassign();
        return Ok(());
    }
    // Nobody would hear of new targets before the next poll, so members that leave together cost one assignment.
    group.stale_since.get_or_insert(group.assignment_epoch);
    group.raise_assignment_epoch();
    group.find_heirs();
    Ok(())
}

pub fn poll(group: &mut Group, mut poll: Poll) -> Result<Outcome, Outcome> {
    let claim = poll.claim.take().unwrap_or_default();
    if claim.epoch != 0 {
        polling::polling_member(group, &claim)?;
        return Ok(polling::take_poll(group, &claim, None, poll, false));
    }
    let mut must_rebalance = false;
    let predecessor = match poll.upgrade.take().filter(|_| !group.classic.is_empty()) {
        None => polling::find_place(group, &claim, poll.max_members)?,
        Some(upgrade) => {
            let mut upgraded = group.clone();
            must_rebalance = migration::upgrade(&mut upgraded, upgrade)?;
            let predecessor = polling::find_place(&upgraded, &claim, poll.max_members)?;
            *group = upgraded;
            predecessor
        }
    };
    let outcome = polling::take_poll(group, &claim, predecessor, poll, must_rebalance);
    Ok(outcome)
}

/// An operator names a static member by its instance alone.
pub fn stop_polling(group: &mut Group, claim: &Claim, away: bool) -> Result<(), Outcome> {
    let holder = polling::holder_of(group, claim).filter(|_| claim.member.is_empty());
    let member = holder.map_or(&claim.member, |(id, _)| id).clone();
    let claim = &Claim {
        member,
        ..claim.clone()
    };
    let (member, polling) = polling::claimed(group, claim)?;
    if !(away && polling.instance.is_some()) {
        return remove(group, &Sender::attachment(&claim.member, member.attachment));
    }
    if member.reconciles() {
        reconciling::release_for_absent(group, &claim.member);
    }
    let member = group.members.get_mut(&claim.member);
    if let Some(polling) = member.and_then(|member| member.polling.as_mut()) {
        polling.away = true;
    }
    group.changed.insert(Key::Member(claim.member.clone()));
    Ok(())
}

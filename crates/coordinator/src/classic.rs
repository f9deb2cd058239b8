//! Kafka's classic groups. Every change starts a rebalance: all members join, and then their leader syncs assignments.
//!
//! The coordinator runs the rebalances, and passes the members' metadata and assignments on. `consumers` parses both.

pub mod consumers;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use bytes::Bytes;

use crate::group::{Group, Key};
use crate::wire::{Claim, ClassicMember, JoinGroup, Outcome, Rebalance, Refusal, Stage, SyncGroup};

impl Rebalance {
    /// Whether the members' metadata and assignments are in the format of Kafka's consumers.
    pub fn is_of_consumers(&self) -> bool {
        self.family == "consumer"
    }
}

impl JoinGroup {
    /// Stored logs replay under the rules of the level that wrote them.
    pub fn is_of_level_4(&self) -> bool {
        self.initial_delay_ms.is_some()
    }

    pub(crate) fn claim(&self, joiner: &ClassicMember) -> Claim {
        Claim {
            member: self.member.clone(),
            instance: joiner.instance.clone(),
            ..Claim::default()
        }
    }
}

impl ClassicMember {
    /// The member's metadata for a protocol, if the member supports that protocol.
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        let found = self.protocols.iter().find(|it| it.name == protocol);
        found.map(|found| &found.metadata)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let protocols = self.protocols.iter();
        let sizes = protocols.map(|it| it.name.len() + it.metadata.len());
        sizes.sum::<usize>() as u64
    }
}

/// The claimed member, whatever generation it claims.
pub fn classic_member<'a>(
    group: &'a Group,
    claim: &Claim,
) -> Result<(&'a ClassicMember, &'a Rebalance), Refusal> {
    let member = group.classic.get(&claim.member);
    if claim.instance.is_some() && member.is_none_or(|it| it.instance != claim.instance) {
        let holder = classic_instance(group, claim.instance.as_ref());
        return Err(holder.map_or(Refusal::NoMember, |_| Refusal::InstanceTaken));
    }
    member
        .zip(group.rebalance.as_ref())
        .ok_or(Refusal::NoMember)
}

/// The member. A zombie, which claims an earlier generation, is fenced with Kafka's `ILLEGAL_GENERATION`.
pub fn present_member<'a>(
    group: &'a Group,
    claim: &Claim,
) -> Result<(&'a ClassicMember, &'a Rebalance), Refusal> {
    let found = classic_member(group, claim)?;
    (found.1.generation == claim.epoch)
        .then_some(found)
        .ok_or(Refusal::WrongGeneration)
}

/// Notes an id with which a new member is to join. A rebalance waits for an invited id as for a member.
pub fn invite(group: &mut Group, join_group: JoinGroup) -> Result<(), Outcome> {
    if admit(group, &join_group)?.is_some() {
        return Ok(());
    }
    let joiner = join_group.joiner.unwrap_or_default();
    let invited = ClassicMember {
        session_timeout_ms: joiner.session_timeout_ms,
        rebalance_timeout_ms: joiner.rebalance_timeout_ms,
        stream: joiner.stream,
        ..ClassicMember::default()
    };
    group.rebalance.get_or_insert_default();
    let key = Key::Invited(join_group.member.clone());
    group.changed.extend([Key::Rebalance, key]);
    group.invited.insert(join_group.member, invited);
    Ok(())
}

pub fn join_group(group: &mut Group, join_group: JoinGroup) -> Result<Outcome, Outcome> {
    let former = admit(group, &join_group)?;
    let is_of_level_4 = join_group.is_of_level_4();
    let id = join_group.member;
    let mut joiner = join_group.joiner.unwrap_or_default();
    let joined = group.next_epoch();
    let mut rebalance = group.rebalance.take().unwrap_or_default();
    let before = former.as_ref().and_then(|id| group.classic.remove(id));
    joiner.joined = before.as_ref().map_or(joined, |it| it.joined);
    let succeeds = former.as_ref().is_some_and(|former| *former != id);
    let unchanged = before.as_ref().map(|it| &it.protocols) == Some(&joiner.protocols);
    let stays = match (rebalance.stage(), &before) {
        // A leader rejoins to have the partitions assigned anew.
        (Stage::Stable, _) if !succeeds => unchanged && rebalance.leader != id,
        (Stage::Stable, Some(before)) if is_of_level_4 => {
            suits_successor(group, &rebalance, before, &joiner)
        }
        (Stage::Stable, _) => joiner.metadata(&rebalance.protocol).is_some(),
        (Stage::Syncing, _) => unchanged && !succeeds,
        (Stage::Empty | Stage::Gathering, _) => false,
    };
    let generation = rebalance.generation.saturating_add((!stays).into());
    let replaces_leader = succeeds && former.as_ref() == Some(&rebalance.leader);
    if replaces_leader {
        rebalance.leader = id.clone();
    }
    let before = before.unwrap_or_default();
    (joiner.joined_generation, joiner.assignment) = (generation, before.assignment);
    if is_of_level_4 {
        joiner.instance = joiner.instance.or(before.instance);
        joiner.keeps_place = joiner.instance.is_some();
        let timeouts = group.classic.values().map(|it| it.rebalance_timeout_ms);
        rebalance.rebalance_timeout_ms = timeouts.fold(joiner.rebalance_timeout_ms, u32::max);
    }
    let is_first = rebalance.stage() == Stage::Empty;
    if is_first {
        rebalance.delay_ms = join_group.initial_delay_ms.unwrap_or(0);
    }
    rebalance.family = join_group.family;
    group.rebalance = Some(rebalance);
    withdraw_invitation(group, &id);
    let ids = former.iter().chain([&id]).cloned();
    group.changed.extend(ids.map(Key::Classic));
    group.changed.insert(Key::Rebalance);
    group.classic.insert(id, joiner);
    if !stays {
        gather_after(group, is_first);
    }
    Ok(Outcome {
        generation,
        replaced_leader: former.filter(|_| replaces_leader && stays),
        ..Outcome::default()
    })
}

/// Lets the rebalance that follows `generation` end without waiting for more members.
pub fn end_delay(group: &mut Group, generation: i32) {
    let rebalance = group.rebalance.as_mut();
    if let Some(rebalance) = rebalance.filter(|it| it.generation == generation && it.delay_ms > 0) {
        rebalance.delay_ms = 0;
        gather_after(group, true);
    }
}

/// Lets a rebalance end without a static member, which gets its partitions as if it had joined.
pub fn excuse(group: &mut Group, id: &str) -> Result<(), Refusal> {
    let found = group.classic.get_mut(id).zip(group.rebalance.as_ref());
    let (member, rebalance) = found.ok_or(Refusal::NoMember)?;
    if rebalance.stage() == Stage::Gathering && member.joined_generation <= rebalance.generation {
        (member.joined_generation, member.absent) = (rebalance.generation.saturating_add(1), true);
        group.changed.insert(Key::Classic(id.into()));
        gather(group);
    }
    Ok(())
}

/// Stores the leader's assignments. Changes nothing if another member sends them, or if the group is not syncing.
pub fn sync_group(group: &mut Group, mut sync_group: SyncGroup) -> Result<(), Outcome> {
    let claim = sync_group.claim.unwrap_or_default();
    let (_, rebalance) = present_member(group, &claim)?;
    if rebalance.stage() != Stage::Syncing || rebalance.leader != claim.member {
        return Ok(());
    }
    group.rebalance = Some(Rebalance {
        stage: Stage::Stable.into(),
        is_synced: true,
        skipped_sync: false,
        ..rebalance.clone()
    });
    for (id, member) in &mut group.classic {
        member.assignment = sync_group.assignments.remove(id).unwrap_or_default();
        group.changed.insert(Key::Classic(id.clone()));
    }
    group.changed.insert(Key::Rebalance);
    Ok(())
}

/// An operator names a static member by its instance alone.
pub fn leave_classic(group: &mut Group, claim: &Claim) -> Result<(), Outcome> {
    let id = match classic_instance(group, claim.instance.as_ref()) {
        Some(holder) if claim.member.is_empty() => holder.clone(),
        _ if group.invited.contains_key(&claim.member) => claim.member.clone(),
        _ => classic_member(group, claim).map(|_| claim.member.clone())?,
    };
    drop_classic(group, &id);
    Ok(())
}

/// Removes a member, or an id that has only been invited.
pub fn drop_classic(group: &mut Group, id: &str) {
    if withdraw_invitation(group, id) && !group.is_gathering() {
        return;
    }
    group.classic.remove(id);
    group.changed.insert(Key::Classic(id.into()));
    let timeouts = group.classic.values().map(|it| it.rebalance_timeout_ms);
    if let Some(rebalance) = &mut group.rebalance {
        let longest_ms = timeouts.max().unwrap_or(0);
        rebalance.rebalance_timeout_ms = rebalance.rebalance_timeout_ms.min(longest_ms);
    }
    gather(group);
}

/// Turns an empty classic group into a group that the coordinator assigns.
pub fn end_classic(group: &mut Group) {
    let key = group.rebalance.take().map(|_| Key::Rebalance);
    group.changed.extend(key);
    let invited = std::mem::take(&mut group.invited).into_keys();
    group.changed.extend(invited.map(Key::Invited));
}

/// Returns whether `id` was invited.
fn withdraw_invitation(group: &mut Group, id: &str) -> bool {
    let was_invited = group.invited.remove(id).is_some();
    let key = was_invited.then(|| Key::Invited(id.into()));
    group.changed.extend(key);
    was_invited
}

/// Whether a static member's assignment will do for its successor. Neither of the two is in the group.
fn suits_successor(
    group: &Group,
    rebalance: &Rebalance,
    before: &ClassicMember,
    successor: &ClassicMember,
) -> bool {
    let topics = |member: &ClassicMember| BTreeSet::from_iter(member.topics());
    let members = Vec::from_iter(group.classic.values().chain([successor]));
    elect_protocol(&members) == Some(&rebalance.protocol)
        && (!rebalance.is_of_consumers() || topics(before) == topics(successor))
}

fn classic_instance<'a>(group: &'a Group, instance: Option<&String>) -> Option<&'a String> {
    let instance = instance?;
    let mut members = group.classic.iter();
    let holder = members.find(|(_, member)| member.instance.as_ref() == Some(instance));
    holder.map(|(id, _)| id)
}

/// Checks that a member may join, and returns the id under which it or its predecessor is in the group.
fn admit(group: &Group, join_group: &JoinGroup) -> Result<Option<String>, Refusal> {
    let joiner = join_group.joiner.as_ref().ok_or(Refusal::OtherProtocol)?;
    let family = &join_group.family;
    let is_of_family = group.rebalance.iter().all(|it| it.family == *family);
    let suits_all = (is_of_family || group.is_empty())
        && shares_protocol(&Vec::from_iter(group.classic.values()), join_group);
    if join_group.is_of_level_4() && !suits_all {
        return Err(Refusal::OtherProtocol);
    }
    let id = &join_group.member;
    let is_invited = group.invited.contains_key(id);
    let former = if (join_group.is_new || is_invited) && !group.classic.contains_key(id) {
        classic_instance(group, joiner.instance.as_ref())
    } else {
        classic_member(group, &join_group.claim(joiner))?;
        Some(id)
    };
    let others = group.classic.iter().filter(|(id, _)| Some(*id) != former);
    let others: Vec<_> = others.map(|(_, member)| member).collect();
    let is_alike = others.is_empty() || is_of_family;
    let bytes = others.iter().map(|it| it.bytes()).sum::<u64>() + joiner.bytes();
    let count = others.len() + group.invited.len() - usize::from(is_invited);
    if !is_alike || !shares_protocol(&others, join_group) {
        Err(Refusal::OtherProtocol)
    } else if count >= join_group.max_members as usize || bytes > join_group.max_bytes {
        Err(Refusal::TooManyMembers)
    } else {
        Ok(former.cloned())
    }
}

/// Starts a rebalance if none is under way, and ends its join stage if there is nobody to wait for.
fn gather(group: &mut Group) {
    gather_after(group, false);
}

/// Like [`gather`]. After an `initial_delay`, the rebalance no longer waits for ids that have only been invited.
fn gather_after(group: &mut Group, initial_delay: bool) {
    let Some(rebalance) = &mut group.rebalance else {
        return;
    };
    group.changed.insert(Key::Rebalance);
    let is_of_level_4 = rebalance.rebalance_timeout_ms > 0;
    rebalance.skipped_sync |= is_of_level_4 && rebalance.stage() == Stage::Syncing;
    let members = &group.classic;
    let next = rebalance.generation.saturating_add(1);
    let present = members.iter().filter(|(_, member)| !member.absent);
    let oldest = present.min_by_key(|(_, member)| member.joined);
    let is_complete = members
        .values()
        .all(|member| member.joined_generation == next);
    let may_begin = oldest.is_some() && rebalance.delay_ms == 0;
    let awaits_invited = !group.invited.is_empty() && !initial_delay;
    if awaits_invited || !(members.is_empty() || is_complete && may_begin) {
        return rebalance.set_stage(Stage::Gathering);
    }
    rebalance.generation = next;
    (rebalance.is_synced, rebalance.delay_ms) = (false, 0);
    let protocol = elect_protocol(&Vec::from_iter(members.values()));
    rebalance.protocol = protocol.unwrap_or_default().into();
    if members.get(&rebalance.leader).is_none_or(|it| it.absent) {
        rebalance.leader = oldest.map(|(id, _)| id.clone()).unwrap_or_default();
    }
    rebalance.set_stage(if members.is_empty() {
        Stage::Empty
    } else {
        Stage::Syncing
    });
}

/// Whether the joining member has a protocol that all of `members` support.
pub fn shares_protocol(members: &[&ClassicMember], join_group: &JoinGroup) -> bool {
    let mut protocols = join_group.joiner.iter().flat_map(|it| &it.protocols);
    let is_shared = |name: &str| members.iter().all(|it| it.metadata(name).is_some());
    protocols.any(|protocol| is_shared(&protocol.name))
}

/// Of the protocols that all members support, the most common first choice. The oldest member's order breaks a tie.
pub fn elect_protocol<'a>(members: &[&'a ClassicMember]) -> Option<&'a str> {
    let oldest = members.iter().min_by_key(|member| member.joined)?;
    let names = oldest.protocols.iter().map(|it| it.name.as_str());
    let shared = names.filter(|name| members.iter().all(|it| it.metadata(name).is_some()));
    let mut votes: Vec<_> = shared.map(|name| (name, 0)).collect();
    for member in members {
        let rank = |name: &str| votes.iter().position(|vote| vote.0 == name);
        let first = member.protocols.iter().find_map(|it| rank(&it.name))?;
        votes[first].1 += 1;
    }
    let winner = votes.into_iter().min_by_key(|&(_, count)| Reverse(count));
    winner.map(|(name, _)| name)
}

//! Moves a running group from Kafka's classic protocol to its consumer protocol, and back. This is from level 4 on.
//!
//! The first member of the consumer protocol upgrades the group. From then on the coordinator assigns, and each classic
//! member is kept as a polling member: its JoinGroup is a poll that reports what it owns, its generation is its epoch,
//! its SyncGroup fetches what it is assigned, and its Heartbeat asks it to join again when it has news.
//!
//! Once only classic members are left, and they have one generation, the group is a classic group again.

use std::collections::{BTreeMap, BTreeSet};

use crate::classic::consumers::{ByTopic, Subscription};
use crate::classic::{elect_protocol, shares_protocol};
use crate::group::{Group, Key};
use crate::member::{Member, Partitions};
use crate::reconciling::Offer;
use crate::wire::{
    Claim, ClassicMember, Description, JoinGroup, Outcome, Partition, Poll, Polling, Profile,
    Rebalance, Refusal, Stage, Topic, Until, Upgrade,
};
use crate::{classic, polling};

const FAMILY: &str = "consumer";

impl Polling {
    /// What the member's own protocol says of an epoch that does not count.
    pub fn stale_refusal(&self) -> Refusal {
        match self.classic {
            Some(_) => Refusal::WrongGeneration,
            None => Refusal::WrongEpoch,
        }
    }
}

impl Member {
    fn classic(&self) -> Option<(&ClassicMember, &Polling)> {
        let polling = self.polling.as_ref()?;
        Some((polling.classic.as_ref()?, polling))
    }

    /// Whether this is a classic member that must join again, to give up partitions or to get them.
    ///
    /// An eager member stops reading while it joins, so it waits until all that it is to get has arrived.
    pub fn must_join(&self, assignment_epoch: i32) -> bool {
        self.classic().is_some_and(|(_, polling)| {
            !self.revoked.is_empty()
                || polling.last_epoch != assignment_epoch
                || polling.told != self.epoch && self.target.is_subset(&self.owned)
        })
    }
}

/// What a classic member asks for, as a polling member would have said it.
fn as_polling(member: ClassicMember, subscription: &Subscription) -> (Profile, Polling) {
    let topics = Vec::from_iter(BTreeSet::from_iter(subscription.topics.iter().cloned()));
    let profile = Profile {
        client_id: member.client_id.clone(),
        topics: topics.clone(),
        session_timeout_ms: member.session_timeout_ms,
        release_timeout_ms: member.rebalance_timeout_ms,
        abstains: true,
        ..Profile::default()
    };
    let polling = Polling {
        instance: member.instance.clone(),
        rack: subscription.rack.clone(),
        host: member.host.clone(),
        names: topics,
        classic: Some(ClassicMember {
            assignment: Default::default(),
            ..member
        }),
        ..Polling::default()
    };
    (profile, polling)
}

/// Makes polling members of the classic ones, each the owner of all that it may hold. Returns whether the group needs a
/// rebalance. Call this on a copy of the group, because a refusal leaves the group half changed.
///
/// A member may hold more than it was assigned:
///
/// 1. A cooperative member joins with partitions 0 and 1, and is assigned 0. Nobody gets 1 until the next rebalance.
/// 2. The group is upgraded, while the member still works on 1.
/// 3. If only assignments counted, 1 would be free, and would get a second owner.
pub fn upgrade(group: &mut Group, upgrade: Upgrade) -> Result<bool, Refusal> {
    let rebalance = group.rebalance.clone().filter(Rebalance::is_of_consumers);
    let rebalance = rebalance.ok_or(Refusal::OtherProtocol)?;
    let mut named = group.classic.values().flat_map(ClassicMember::named_topics);
    if (rebalance.generation, rebalance.is_synced) != (upgrade.generation, upgrade.is_synced)
        || named.any(|name| upgrade.names.binary_search(&name).is_err())
    {
        return Err(Refusal::Rebalancing);
    }
    group.learn_of(upgrade.topics);
    let mut taken = Partitions::new();
    let mut claims = Vec::new();
    for (id, mut classic) in std::mem::take(&mut group.classic) {
        // The protocol that the member has been told of goes first, because the member will name it.
        classic
            .protocols
            .sort_by_key(|it| it.name != rebalance.protocol);
        let subscription = classic.subscription().ok_or(Refusal::OtherProtocol)?;
        let assigned = classic.plain_assignment().ok_or(Refusal::OtherProtocol)?;
        let assigned = by_serial(group, &assigned);
        if !assigned.iter().all(|&it| taken.insert(it)) {
            return Err(Refusal::OtherProtocol);
        }
        claims.push((id, classic, subscription, assigned));
    }
    let epoch = group.next_epoch();
    for (id, classic, subscription, assigned) in claims {
        let mut withdrawn = by_serial(group, &subscription.owned);
        withdrawn.retain(|&it| taken.insert(it));
        let stream = classic.stream;
        let joined = classic.joined;
        let owned = &assigned | &withdrawn;
        let (profile, mut polling) = as_polling(classic, &subscription);
        (polling.first_epoch, polling.last_epoch) = (rebalance.generation, rebalance.generation);
        polling.told = epoch;
        let offer = Offer {
            since: owned.iter().map(|&it| (it, rebalance.generation)).collect(),
            withdrawn: withdrawn.clone(),
        };
        offer.store(&mut polling);
        let member = Member {
            profile,
            stream,
            joined,
            epoch,
            revoked_since: epoch,
            target: assigned,
            owned,
            revoked: withdrawn,
            polling: Some(polling),
            ..Member::default()
        };
        group.changed.extend(Group::keys_of(&id));
        group.changed.insert(Key::Classic(id.clone()));
        group.members.insert(id, member);
    }
    classic::end_classic(group);
    group.assignment_epoch = rebalance.generation;
    Ok(rebalance.stage() != Stage::Stable || !has_targets_for_subscriptions(group))
}

/// Takes a classic member's JoinGroup while the coordinator assigns.
pub fn join_upgraded_group(
    group: &mut Group,
    mut join_group: JoinGroup,
) -> Result<Outcome, Outcome> {
    let migration = join_group.migration.take().ok_or(Refusal::OtherProtocol)?;
    let (predecessor, subscription) = admit_to_upgraded_group(group, &join_group)?;
    let joiner = join_group.joiner.clone().unwrap_or_default();
    let stream = joiner.stream;
    let (mut profile, polling) = as_polling(joiner, &subscription);
    profile
        .topics
        .retain(|it| migration.names.binary_search(it).is_ok());
    let claim = Claim {
        member: join_group.member.clone(),
        ..Claim::default()
    };
    let poll = Poll {
        profile: Some(profile),
        polling: Some(polling),
        topics: migration.topics,
        stream,
        reports: true,
        reported: by_serial(group, &subscription.owned).into_iter().collect(),
        reconciles: true,
        ..Poll::default()
    };
    let polled = polling::take_poll(group, &claim, predecessor, poll, false);
    // The member hears of its new generation before it joins a downgrade's rebalance. Otherwise an upgrade
    // that ended this rebalance would leave it with a generation in which it cannot commit.
    downgrade(group);
    Ok(polled)
}

/// Checks that a classic member may join. Returns the member whose place it takes, and what it subscribes to.
pub fn admit_to_upgraded_group(
    group: &Group,
    join_group: &JoinGroup,
) -> Result<(Option<String>, Subscription), Refusal> {
    let joiner = join_group.joiner.as_ref().ok_or(Refusal::OtherProtocol)?;
    let claim = join_group.claim(joiner);
    let known = group.members.get(&claim.member);
    let holder = polling::holder_of(group, &claim);
    let predecessor = holder.map(|(id, _)| id).filter(|id| **id != claim.member);
    let others = group.members.iter();
    let others = others.filter(|&(id, _)| *id != claim.member && Some(id) != predecessor);
    let classic = Vec::from_iter(others.clone().filter_map(|(_, it)| Some(it.classic()?.0)));
    let bytes = classic.iter().map(|it| it.bytes()).sum::<u64>() + joiner.bytes();
    if join_group.family != FAMILY || !shares_protocol(&classic, join_group) {
        return Err(Refusal::OtherProtocol);
    } else if others.count() >= join_group.max_members as usize || bytes > join_group.max_bytes {
        return Err(Refusal::TooManyMembers);
    } else if predecessor.is_some() && (!join_group.is_new || known.is_some()) {
        return Err(Refusal::InstanceTaken);
    } else if known.is_some_and(|it| it.classic().is_none())
        || claim.instance.is_some() && holder.is_none() && !join_group.is_new
    {
        return Err(Refusal::NoMember);
    }
    let subscription = joiner.subscription().ok_or(Refusal::OtherProtocol)?;
    Ok((predecessor.cloned(), subscription))
}

/// Whether a member is a classic member in a group that the coordinator assigns.
pub fn is_classic_in_upgraded_group(group: &Group, id: &str) -> bool {
    let member = group.members.get(id);
    member.is_some_and(|it| it.classic().is_some())
}

/// What a classic member of an upgraded group needs to know, as a rebalance of its own that has no leader.
pub fn answer_classic_member(
    group: &Group,
    claim: &Claim,
    until: Until,
) -> Result<Description, Refusal> {
    let (member, polling) = polling::claimed(group, claim)?;
    let classic = polling.classic.as_ref().ok_or(Refusal::NoMember)?;
    if claim.epoch != polling.last_epoch {
        // An upgrade ends the rebalance that the member has been waiting in.
        return Err(match until {
            Until::Gathered => Refusal::Rebalancing,
            Until::Now | Until::Synced => Refusal::WrongGeneration,
        });
    }
    // A member that is behind because it has partitions to give up learns which from its assignment.
    let is_synced = polling.last_epoch == group.assignment_epoch || !polling.withdrawn().is_empty();
    let stage = match is_synced {
        true => Stage::Stable,
        false => Stage::Gathering,
    };
    let protocol = classic.protocols.first().map(|it| it.name.clone());
    let rebalance = Rebalance {
        family: FAMILY.into(),
        generation: polling.last_epoch,
        stage: stage.into(),
        protocol: protocol.unwrap_or_default(),
        is_synced,
        must_rejoin: member.must_join(group.assignment_epoch),
        ..Rebalance::default()
    };
    let own = (until == Until::Synced)
        .then(|| (claim.member.clone(), as_classic(group, member, classic)));
    Ok(Description {
        rebalance: Some(rebalance),
        classic_members: own.into_iter().collect(),
        ..Description::default()
    })
}

/// Downgrades a group that has only classic members, and begins a rebalance. Returns whether it has done so.
///
/// The members must first have one generation, because a member whose generation is refused loses its last commits.
pub fn downgrade(group: &mut Group) -> bool {
    let generation = group.assignment_epoch;
    let is_ready = |member: &Member| {
        let polling = member.classic().map(|(_, polling)| polling);
        polling.is_some_and(|it| it.last_epoch == generation) && member.revoked.is_empty()
    };
    if group.members.is_empty() || !group.members.values().all(is_ready) {
        return false;
    }
    for (id, member) in std::mem::take(&mut group.members) {
        let classic = member
            .classic()
            .map(|(it, _)| as_classic(group, &member, it));
        group.changed.extend(Group::keys_of(&id));
        group.changed.insert(Key::Classic(id.clone()));
        group.classic.extend(classic.map(|it| (id, it)));
    }
    let members = Vec::from_iter(group.classic.values());
    let timeouts = members.iter().map(|it| it.rebalance_timeout_ms);
    group.rebalance = Some(Rebalance {
        family: FAMILY.into(),
        generation,
        stage: Stage::Gathering.into(),
        protocol: elect_protocol(&members).unwrap_or_default().into(),
        is_synced: true,
        rebalance_timeout_ms: timeouts.fold(0, u32::max),
        ..Rebalance::default()
    });
    group.changed.extend([Key::Rebalance, Key::Group]);
    (group.assignment_epoch, group.stale_since) = (0, None);
    group.heirs.clear();
    group.forget_unused_topics();
    true
}

/// The member as a classic member, with the assignment that the coordinator has given it.
fn as_classic(group: &Group, member: &Member, classic: &ClassicMember) -> ClassicMember {
    let record = member.record();
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    for Partition { topic, index } in &record.assigned() & &member.owned {
        by_topic.entry(topic).or_default().push(index);
    }
    let named = |it: &Topic| Some((it.name.clone(), by_topic.remove(&it.serial)?));
    let mut classic = ClassicMember {
        joined: member.joined,
        joined_generation: record.polling.map_or(0, |it| it.last_epoch),
        keeps_place: classic.instance.is_some(),
        absent: false,
        ..classic.clone()
    };
    classic.set_assignment(&Vec::from_iter(group.topics.values().filter_map(named)));
    classic
}

/// Those of the named partitions that exist.
fn by_serial(group: &Group, named: &ByTopic) -> Partitions {
    let mut partitions = Partitions::new();
    for (name, indexes) in named {
        let Some(topic) = group.topics.get(name) else {
            continue;
        };
        let indexes = indexes.iter().filter(|&&index| index < topic.partitions);
        let topic = topic.serial;
        partitions.extend(indexes.map(|&index| Partition { topic, index }));
    }
    partitions
}

/// Whether the targets are all the partitions that have a subscriber, each with one, and nothing is revoked.
fn has_targets_for_subscriptions(group: &Group) -> bool {
    let members = || group.members.values();
    members().all(|it| it.revoked.is_empty())
        && group.topics.values().all(|topic| {
            let is_wanted = group.has_subscriber(&topic.name);
            topic.all().all(|partition| {
                let holder = members().find(|it| it.target.contains(&partition));
                holder.map_or(!is_wanted, |it| it.subscribes(&topic.name))
            })
        })
}

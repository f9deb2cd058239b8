//! Moves a polling member toward its target, with the epochs of Kafka's consumer protocol. This is from level 4 on.
//!
//! Each rebalance raises the group's assignment epoch. A member first gives up what it is to lose, and then takes that
//! epoch together with what it is to get. So an epoch says which partitions the member knew to be its own.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;

use crate::group::{Group, Key};
use crate::member::{Member, Partitions, pack, unpack};
use crate::wire::{
    Claim, Description, MemberRecord, Offset, Partition, Polling, Reconciliation, Refusal,
};

/// The partitions that a polling member may hold.
#[derive(Default)]
pub struct Offer {
    /// Each partition, with the epoch in which the member got it.
    pub since: BTreeMap<Partition, i32>,
    /// The partitions that the member has been told to give up.
    pub withdrawn: Partitions,
}

impl Offer {
    /// What the member has been offered, without the partitions that have been deleted.
    fn to(member: &Member) -> Self {
        let Some(polling) = &member.polling else {
            return Self::default();
        };
        let stored = polling.reconciliation.iter().flat_map(|it| &it.since);
        let epochs = stored.copied().chain(repeat(polling.first_epoch));
        let since = unpack(&polling.offered).into_iter().zip(epochs);
        Self {
            since: since.filter(|(it, _)| member.owned.contains(it)).collect(),
            withdrawn: &polling.withdrawn() & &member.revoked,
        }
    }

    pub fn store(self, polling: &mut Polling) {
        polling.offered = pack(&self.since.keys().copied().collect());
        polling.reconciliation = Some(Reconciliation {
            since: self.since.into_values().collect(),
            withdrawn: pack(&self.withdrawn),
        });
    }

    /// `holds` is all that the member has reported, if it has.
    fn awaits_release(&self, holds: Option<&Partitions>) -> bool {
        !self.withdrawn.is_empty() && holds.is_none_or(|it| !it.is_disjoint(&self.withdrawn))
    }
}

impl Polling {
    pub(crate) fn withdrawn(&self) -> Partitions {
        let reconciliation = self.reconciliation.as_ref();
        reconciliation.map_or_else(Partitions::new, |it| unpack(&it.withdrawn))
    }
}

impl MemberRecord {
    /// The partitions that a polling member is told to hold. The coordinator waits for the release of each.
    pub fn assigned(&self) -> Partitions {
        match &self.polling {
            Some(polling) if polling.reconciliation.is_some() => {
                &unpack(&polling.offered) - &polling.withdrawn()
            }
            _ => &self.known() - &unpack(&self.revoked),
        }
    }

    /// The partitions that the member owns and may have heard of.
    pub fn known(&self) -> Partitions {
        match &self.polling {
            Some(polling) => &unpack(&polling.offered) & &unpack(&self.owned),
            None => unpack(&self.owned),
        }
    }

    /// Whether a poll would move a polling member on. `holds` is what the member reports holding, if anything.
    pub fn has_news(&self, group: &Description, holds: Option<&Partitions>) -> bool {
        let is_told = |it: &&Polling| it.told == self.epoch && group.stale_since.is_none();
        let Some(polling) = self.polling.as_ref().filter(is_told) else {
            return true;
        };
        let withdrawn = polling.withdrawn();
        match polling.reconciliation {
            None => holds.is_some_and(|it| !unpack(&self.revoked).is_subset(it)),
            Some(_) if withdrawn.is_empty() => polling.last_epoch != group.assignment_epoch,
            Some(_) => holds.is_some_and(|it| it.is_disjoint(&withdrawn)),
        }
    }

    /// Whether a heartbeat's epoch is the member's, or the previous epoch of a member that has only missed an answer.
    pub fn takes_epoch(&self, epoch: i32, holds: Option<&Partitions>) -> bool {
        let polling = self.polling.as_ref();
        polling.is_none_or(|polling| {
            let has_missed_answer = || holds.is_some_and(|it| it.is_subset(&self.assigned()));
            polling.reconciliation.is_none()
                || epoch == polling.last_epoch
                || epoch == polling.first_epoch && has_missed_answer()
        })
    }

    /// Whether the member's commit may not name a partition. `is_owned` says whether any member owns it.
    pub fn is_barred_from(&self, partition: &Partition, is_owned: bool) -> bool {
        let polling = self.polling.as_ref();
        let takes_unowned = polling.is_some_and(|it| it.reconciliation.is_some());
        let mut runs = self.owned.iter().filter(|run| run.topic == partition.topic);
        let is_own = runs.any(|run| run.indexes.binary_search(&partition.index).is_ok());
        !is_own && (is_owned || !takes_unowned)
    }
}

impl Member {
    pub fn reconciles(&self) -> bool {
        let polling = self.polling.as_ref();
        polling.is_some_and(|it| it.reconciliation.is_some())
    }

    /// Whether the member has nothing to give up, and nothing left to hear of.
    pub fn is_settled(&self, assignment_epoch: i32) -> bool {
        let is_told = |polling: &Polling| {
            let is_behind = self.reconciles() && polling.last_epoch != assignment_epoch;
            polling.told == self.epoch && !polling.away && !is_behind
        };
        self.revoked.is_empty() && self.polling.as_ref().is_none_or(is_told)
    }
}

/// Takes a polling member one step on, and returns its epoch. `holds` is what the member reports holding, if anything.
pub fn reconcile(group: &mut Group, claim: &Claim, holds: Option<&Partitions>) -> i32 {
    hand_on_unoffered(group);
    let id = &claim.member;
    let mut offer = Offer::to(&group.members[id]);
    let mut has_arrived = false;
    if offer.awaits_release(holds) {
        offer.withdrawn.extend(unsubscribed(group, id, &offer));
    } else {
        release_withdrawn(group, id, &mut offer);
        offer.withdrawn = withdraw(group, id);
        if !offer.awaits_release(holds) {
            release_withdrawn(group, id, &mut offer);
            has_arrived = true;
        }
    }
    let member = group.members.get_mut(id).expect("only members poll");
    let polling = member.polling.get_or_insert_default();
    if has_arrived {
        polling.last_epoch = group.assignment_epoch;
        for &partition in &member.owned {
            offer.since.entry(partition).or_insert(polling.last_epoch);
        }
    }
    polling.first_epoch = match claim.epoch {
        0 => polling.last_epoch,
        claimed => claimed,
    };
    polling.told = member.epoch;
    offer.store(polling);
    polling.last_epoch
}

/// A static member whose process has stopped holds nothing, so nobody need wait for what it was giving up.
pub fn release_for_absent(group: &mut Group, id: &str) {
    let mut offer = Offer::to(&group.members[id]);
    release_withdrawn(group, id, &mut offer);
    // The other partitions are its successor's from the start.
    offer.since.values_mut().for_each(|since| *since = 0);
    let member = group.members.get_mut(id);
    if let Some(polling) = member.and_then(|it| it.polling.as_mut()) {
        offer.store(polling);
    }
}

/// Checks the commit of a member that reconciles. As in Kafka, it may name partitions that nobody owns.
///
/// An earlier epoch counts only for partitions that the member has had ever since. Otherwise:
///
/// 1. The member commits offset 10, and the request is held up.
/// 2. The partition moves to another member, which commits 90, and moves back.
/// 3. The request arrives, and the group reads 10 to 89 again.
pub fn check_epoch_of_commit(
    group: &Group,
    claim: &Claim,
    offsets: &[Offset],
) -> Result<(), Refusal> {
    let member = group.members.get(&claim.member).ok_or(Refusal::NoMember)?;
    let polling = member.polling.as_ref().ok_or(Refusal::NoMember)?;
    let partitions = || offsets.iter().filter_map(|it| it.partition);
    let has_had_all = || {
        let since = Offer::to(member).since;
        partitions().all(|it| since.get(&it).is_some_and(|&since| since <= claim.epoch))
    };
    let is_anothers = |it: Partition| {
        let mut members = group.members.values();
        !member.owned.contains(&it) && members.any(|other| other.owned.contains(&it))
    };
    if claim.is_classic && polling.classic.is_none() {
        Err(Refusal::OtherProtocol)
    } else if polling.away
        || claim.epoch > polling.last_epoch
        || claim.epoch < polling.last_epoch && !has_had_all()
    {
        Err(polling.stale_refusal())
    } else if partitions().any(is_anothers) {
        Err(Refusal::NotOwner)
    } else {
        Ok(())
    }
}

/// Moves the revoked partitions that their polling owners have never heard of, without waiting for those owners.
fn hand_on_unoffered(group: &mut Group) {
    let unoffered = group.members.iter().filter_map(|(id, member)| {
        let polling = member.polling.as_ref();
        let polling = polling.filter(|_| !member.revoked.is_empty())?;
        let unoffered = &member.revoked - &unpack(&polling.offered);
        (!unoffered.is_empty()).then(|| (id.clone(), Vec::from_iter(unoffered)))
    });
    for (id, partitions) in Vec::from_iter(unoffered) {
        group.hand_on(&id, partitions);
    }
}

fn release_withdrawn(group: &mut Group, id: &str, offer: &mut Offer) {
    let released = std::mem::take(&mut offer.withdrawn);
    if !released.is_empty() {
        offer.since.retain(|it, _| !released.contains(it));
        group.hand_on(id, released.into_iter().collect());
    }
}

/// Returns what a member that is giving up nothing must now be told to give up, and starts its time for that.
///
/// The member has heard of none of its revocations, so any revocation whose cause has gone is taken back.
fn withdraw(group: &mut Group, id: &str) -> Partitions {
    let member = group.members.get_mut(id).expect("only members poll");
    let is_kept = |partition: &Partition| member.target.contains(partition);
    for kept in member.revoked.extract_if(.., is_kept) {
        group.heirs.remove(&kept);
    }
    member.revoked_since = group.epoch;
    group.changed.insert(Key::Member(id.into()));
    member.revoked.clone()
}

/// The offered partitions of topics that the member no longer subscribes to.
fn unsubscribed(group: &Group, id: &str, offer: &Offer) -> Partitions {
    let names = group.members[id].profile.topics.iter();
    let serials = BTreeSet::from_iter(names.filter_map(|it| Some(group.topics.get(it)?.serial)));
    let offered = offer.since.keys().copied();
    offered.filter(|it| !serials.contains(&it.topic)).collect()
}

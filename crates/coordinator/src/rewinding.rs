//! Gives a member with a stream the records of an aborted transaction again.
//!
//! The member's node feeds it from a read position that an abort does not move. Without a rewind, it skips records:
//!
//! 1. The member gets offsets 0 to 49, sends the offset 50 in a transaction, and aborts.
//! 2. It gets 50 to 99, which were on their way already, and commits the offset 100 in the next transaction.
//! 3. The group is at 100, and nothing has come of 0 to 49.
//!
//! So the abort in step 1 revokes the partition, and the offset in step 2 is refused. A revocation is never taken back:
//! once the member has released the partition, it is assigned anew from the group's offset.
//!
//! If the member aborts in step 1 without sending the offset, no group hears of it. The transactional id remembers such
//! an abort, and the offsets in step 2 revoke all of the member's partitions.

use crate::group::{Group, Key};
use crate::wire::{Abandon, AbortedOffsets, Commit, Offset, Outcome, Partition, Refusal};

pub fn abandon(group: &mut Group, abandon: Abandon) -> Result<(), Outcome> {
    let sender = abandon.sender.unwrap_or_default();
    let owned = &group.member(&sender)?.owned;
    // The first record after each commit may have been in the aborted transaction, so no offset past it is safe.
    let first_unsafe = |&partition: &Partition| Offset {
        partition: Some(partition),
        offset: committed(group, partition).saturating_add(1),
        ..Offset::default()
    };
    let unknown = owned.iter().filter(|_| abandon.is_for_all);
    let offsets = Vec::from_iter(unknown.map(first_unsafe).chain(abandon.offsets));
    note_transacting(group, &sender.member);
    rewind(group, &sender.member, &offsets);
    Ok(())
}

/// Revokes those of a member's partitions in which an aborted offset is ahead of the committed one.
pub fn rewind(group: &mut Group, id: &str, offsets: &[Offset]) {
    let Some(member) = group.members.get(id).filter(|it| it.polling.is_none()) else {
        return;
    };
    let offsets = offsets.iter();
    let offsets = offsets.filter_map(|it| Some((it.partition?, it.offset)));
    let ahead = Vec::from_iter(offsets.filter(|&(partition, offset)| {
        member.owned.contains(&partition) && offset > committed(group, partition)
    }));
    if ahead.is_empty() {
        return;
    }
    let epoch = group.next_epoch();
    let member = group.change(id, epoch);
    if member.revoked.is_empty() {
        member.revoked_since = epoch;
    }
    for (partition, offset) in ahead {
        // An abort from before the partition was last assigned says nothing of the records that the member has now.
        let was_revoked = !member.revoked.insert(partition);
        let earlier = member.aborted.get(&partition).filter(|_| was_revoked);
        let aborted = AbortedOffsets {
            partition: Some(partition),
            lowest: earlier.map_or(offset, |it| it.lowest.min(offset)),
            highest: earlier.map_or(offset, |it| it.highest.max(offset)),
        };
        member.aborted.insert(partition, aborted);
    }
    group.find_heirs();
}

/// Refuses a member's offsets if they would pass over records whose own transaction has not committed.
///
/// The lowest aborted offset is taken again, from a member that has kept its records and done their work anew.
pub fn check_order(group: &Group, id: &str, commit: &Commit) -> Result<(), Refusal> {
    let member = &group.members[id];
    let producer = commit.part.as_ref().map(|it| it.producer_id);
    let others = group.pending.iter();
    let others = others.filter(|&(&other, _)| commit.keeps_order && Some(other) != producer);
    for offset in &commit.offsets {
        let partition = offset.partition.unwrap_or_default();
        let committed = committed(group, partition);
        let aborted = member.aborted.get(&partition);
        if aborted.is_some_and(|it| committed < it.highest && it.lowest < offset.offset)
            && member.revoked.contains(&partition)
        {
            return Err(Refusal::SkipsAborted);
        }
        let skips = |end: u64| committed < end && end < offset.offset;
        let mut pending = others.clone().flat_map(|(_, it)| &it.offsets);
        if pending.any(|it| it.partition == offset.partition && skips(it.offset)) {
            return Err(Refusal::SkipsPending);
        }
    }
    Ok(())
}

/// Tells a member's node that an aborted transaction may now rewind the member.
pub fn note_transacting(group: &mut Group, id: &str) {
    if !group.members[id].transacts {
        let epoch = group.next_epoch();
        group.change(id, epoch).transacts = true;
    }
}

/// Drops those of a member's aborted offsets that the group's commits have reached.
pub fn forget_aborts(group: &mut Group, id: &str) {
    let Some(member) = group.members.get_mut(id) else {
        return;
    };
    let is_reached = |partition: &Partition, aborted: &mut AbortedOffsets| {
        let committed = group.offsets.get(partition);
        committed.is_some_and(|it| it.offset >= aborted.highest)
    };
    if member.aborted.extract_if(.., is_reached).count() > 0 {
        group.changed.insert(Key::Member(id.into()));
    }
}

fn committed(group: &Group, partition: Partition) -> u64 {
    group.offsets.get(&partition).map_or(0, |it| it.offset)
}

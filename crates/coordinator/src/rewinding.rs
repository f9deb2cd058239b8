//! Gives a member with a stream the records of an aborted transaction again.
//!
//! Its node feeds it from a place of its own, which an abort does not move. Left at that, records would be skipped:
//!
//! 1. The member gets offsets 0 to 49, sends the offset 50 in a transaction, and aborts.
//! 2. It gets 50 to 99, which were on their way already, and commits the offset 100 in the next transaction.
//! 3. The group is at 100, and nothing has come of 0 to 49.
//!
//! So the abort in step 1 revokes the partition, and the offset in step 2 is refused. A revocation is never taken back:
//! once the member has released the partition, it is assigned anew from the group's offset.

use crate::group::{Group, Key};
use crate::wire::{Abandon, AbortedOffsets, Commit, Offset, Outcome, Partition, Refusal};

impl Group {
    pub fn abandon(&mut self, Abandon { sender, offsets }: Abandon) -> Result<(), Outcome> {
        let sender = sender.unwrap_or_default();
        self.member(&sender)?;
        self.note_transacting(&sender.member);
        self.rewind(&sender.member, &offsets);
        Ok(())
    }

    /// Revokes those of a member's partitions in which an aborted offset is ahead of the committed one.
    pub fn rewind(&mut self, id: &str, offsets: &[Offset]) {
        let Some(member) = self.members.get(id).filter(|it| it.polling.is_none()) else {
            return;
        };
        let offsets = offsets.iter();
        let offsets = offsets.filter_map(|it| Some((it.partition?, it.offset)));
        let ahead = Vec::from_iter(offsets.filter(|&(partition, offset)| {
            member.owned.contains(&partition) && offset > self.committed(partition)
        }));
        if ahead.is_empty() {
            return;
        }
        let epoch = self.next_epoch();
        let member = self.change(id, epoch);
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
        self.find_heirs();
    }

    /// Refuses a member's offsets if they would pass over records whose own transaction has not committed.
    ///
    /// The lowest aborted offset is taken again, from a member that has kept its records and done their work anew.
    pub fn check_order(&self, id: &str, commit: &Commit) -> Result<(), Refusal> {
        let member = &self.members[id];
        let producer = commit.part.as_ref().map(|it| it.producer_id);
        let others = self.pending.iter();
        let others = others.filter(|&(&other, _)| commit.keeps_order && Some(other) != producer);
        for offset in &commit.offsets {
            let partition = offset.partition.unwrap_or_default();
            let committed = self.committed(partition);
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

    /// Tells a member's node that any transaction may now take records back.
    pub fn note_transacting(&mut self, id: &str) {
        if !self.members[id].transacts {
            let epoch = self.next_epoch();
            self.change(id, epoch).transacts = true;
        }
    }

    /// Drops those of a member's aborted offsets that the group's commits have reached.
    pub fn forget_aborts(&mut self, id: &str) {
        let Some(member) = self.members.get_mut(id) else {
            return;
        };
        let is_reached = |partition: &Partition, aborted: &mut AbortedOffsets| {
            let committed = self.offsets.get(partition);
            committed.is_some_and(|it| it.offset >= aborted.highest)
        };
        if member.aborted.extract_if(.., is_reached).count() > 0 {
            self.changed.insert(Key::Member(id.into()));
        }
    }

    fn committed(&self, partition: Partition) -> u64 {
        self.offsets.get(&partition).map_or(0, |it| it.offset)
    }
}

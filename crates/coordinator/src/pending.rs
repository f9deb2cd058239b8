//! A group's offsets that wait for their transaction's marker.

use std::collections::BTreeMap;

use crate::group::{Group, Key};
use crate::member::Partitions;
use crate::wire::{Mark, Offset, Part, Partition, Pending};

impl Group {
    /// Holds offsets that `member` has been allowed to commit.
    pub fn hold(&mut self, part: Part, member: String, offsets: Vec<Offset>) {
        let (id, order) = (part.producer_id, self.next_epoch());
        // Any others of this producer belong to a transaction that the coordinator no longer knows.
        let earlier = self
            .pending
            .remove(&id)
            .filter(|it| it.serial() == part.serial);
        // The highest of a partition counts, so that a late repeat undoes nothing.
        let mut offsets =
            Vec::from_iter(earlier.into_iter().flat_map(|it| it.offsets).chain(offsets));
        offsets.sort_by_key(|it| it.offset);
        let offsets = BTreeMap::from_iter(offsets.into_iter().map(|it| (it.partition, it)))
            .into_values()
            .collect();
        self.pending.insert(
            id,
            Pending {
                part: Some(part),
                member,
                order,
                offsets,
            },
        );
        self.changed.insert(Key::Pending(id));
    }

    pub fn mark(&mut self, mark: &Mark) {
        let ended = self
            .pending
            .extract_if(mark.producer_id..=mark.producer_id, |_, it| {
                it.serial() <= mark.serial
            });
        let Some((id, pending)) = ended.last() else {
            return;
        };
        self.changed.insert(Key::Pending(id));
        self.wake_heirs(&pending);
        if mark.commits && pending.serial() == mark.serial {
            self.store(pending.offsets, pending.order);
            self.forget_aborts(&pending.member);
        } else if mark.rewinds {
            self.rewind(&pending.member, &pending.offsets);
        }
    }

    /// Commits offsets. They take the place of those that have been pending since before `order`, whatever comes of them.
    pub fn store(&mut self, offsets: Vec<Offset>, order: u64) {
        if !self.pending.is_empty() {
            let partitions = Partitions::from_iter(offsets.iter().filter_map(|it| it.partition));
            self.drop_pending(|pending, partition| {
                pending < order && partitions.contains(&partition)
            });
        }
        for offset in offsets {
            let partition = offset.partition.unwrap_or_default();
            self.offsets.insert(partition, offset);
            self.changed.insert(Key::Offset(partition));
        }
    }

    /// `test` is given each pending offset's order and partition.
    pub fn drop_pending(&mut self, test: impl Fn(u64, Partition) -> bool) {
        for (&id, Pending { order, offsets, .. }) in &mut self.pending {
            if offsets
                .extract_if(.., |it| test(*order, it.partition.unwrap_or_default()))
                .count()
                > 0
            {
                self.changed.insert(Key::Pending(id));
            }
        }
    }

    pub fn pending_offsets(&self) -> impl Iterator<Item = &Offset> {
        self.pending.values().flat_map(|it| &it.offsets)
    }

    /// Tells the members with a stream that have got one of these partitions meanwhile, and wait to read it.
    fn wake_heirs(&mut self, pending: &Pending) {
        let (sender, partitions) = (
            self.members.get(&pending.member),
            pending.offsets.iter().filter_map(|it| it.partition),
        );
        let moved = Partitions::from_iter(
            partitions.filter(|it| sender.is_none_or(|sender| !sender.owned.contains(it))),
        );
        if moved.is_empty() {
            return;
        }
        let heirs = self
            .members
            .iter()
            .filter(|(_, it)| it.polling.is_none() && !it.owned.is_disjoint(&moved));
        for heir in Vec::from_iter(heirs.map(|(id, _)| id.clone())) {
            let epoch = self.next_epoch();
            self.change(&heir, epoch);
        }
    }
}

impl Pending {
    pub(crate) fn serial(&self) -> u64 {
        self.part.as_ref().map_or(0, |part| part.serial)
    }
}

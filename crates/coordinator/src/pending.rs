//! A group's offsets that wait for their transaction's marker.

use std::collections::BTreeMap;

use crate::group::{Group, Key};
use crate::member::Partitions;
use crate::rewinding;
use crate::wire::{Mark, Offset, Part, Pending};

/// Holds offsets that `member` has been allowed to commit.
pub fn hold(group: &mut Group, part: Part, member: String, offsets: Vec<Offset>) {
    let id = part.producer_id;
    let order = group.next_epoch();
    // This producer's other offsets belong to a transaction that the coordinator no longer knows.
    let earlier = group.pending.remove(&id);
    let earlier = earlier.filter(|it| it.serial() == part.serial);
    // A partition's highest offset counts, so that a late repeat undoes nothing.
    let mut offsets = Vec::from_iter(earlier.into_iter().flat_map(|it| it.offsets).chain(offsets));
    offsets.sort_by_key(|it| it.offset);
    let highest = BTreeMap::from_iter(offsets.into_iter().map(|it| (it.partition, it)));
    let pending = Pending {
        part: Some(part),
        member,
        order,
        offsets: highest.into_values().collect(),
    };
    group.pending.insert(id, pending);
    group.changed.insert(Key::Pending(id));
}

pub fn mark(group: &mut Group, mark: &Mark) {
    let id = mark.producer_id;
    let serial = mark.serial;
    let has_ended = |_: &i64, it: &mut Pending| it.serial() <= serial;
    let Some((_, pending)) = group.pending.extract_if(id..=id, has_ended).last() else {
        return;
    };
    group.changed.insert(Key::Pending(id));
    group.wake_heirs(&pending);
    if mark.commits && pending.serial() == mark.serial {
        store(group, pending.offsets, pending.order);
        rewinding::forget_aborts(group, &pending.member);
    } else if mark.rewinds {
        rewinding::rewind(group, &pending.member, &pending.offsets);
    }
}

/// Commits offsets. They replace the offsets that have been pending since before `order`, whatever their verdict.
pub fn store(group: &mut Group, offsets: Vec<Offset>, order: u64) {
    if !group.pending.is_empty() {
        let partitions = Partitions::from_iter(offsets.iter().filter_map(|it| it.partition));
        group.drop_pending(|pending, partition| pending < order && partitions.contains(&partition));
    }
    for offset in offsets {
        let partition = offset.partition.unwrap_or_default();
        group.offsets.insert(partition, offset);
        group.changed.insert(Key::Offset(partition));
    }
}

impl Pending {
    pub(crate) fn serial(&self) -> u64 {
        self.part.as_ref().map_or(0, |part| part.serial)
    }
}

//! What a topic's resizes have left: which partitions took writes when, and where each epoch's records begin.
//!
//! An epoch that undoes a resize has the partitions of the one before. Such a run of epochs is an *era*: in it every
//! key keeps its partition, and a boundary lies between it and the next.

use millrace_record::Offset;
use millrace_replication::GroupPlan;

use crate::Topic;
use crate::wire::{Boundary, Underway};

/// A topic remembers this many boundaries, with this many barriers in all, and has this many epochs.
const MAX_BOUNDARIES: usize = 1000;
const MAX_BARRIERS: usize = 100_000;
const MAX_EPOCHS: u32 = 100_000;

impl Boundary {
    fn barrier(&self, partition: u32) -> Option<Offset> {
        self.barriers.get(partition as usize).copied()
    }
}

fn common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl Topic {
    /// 1 when created, and one more after each resize, even one that is undone.
    pub fn layout_epoch(&self) -> u32 {
        self.layouts.len() as u32
    }

    /// How many partitions take writes. Any others are draining.
    pub fn partition_count(&self) -> u32 {
        self.layouts.last().copied().unwrap_or(0)
    }

    /// How many partitions took writes in a layout epoch, if the topic has reached that epoch.
    pub fn partitions_in(&self, layout_epoch: u32) -> Option<u32> {
        let index = layout_epoch.checked_sub(1)? as usize;
        self.layouts.get(index).copied()
    }

    /// The first and the last epoch so far of the era that includes `layout_epoch`.
    pub fn era(&self, layout_epoch: u32) -> (u32, u32) {
        let is_like = |other: &u32| self.partitions_in(*other) == self.partitions_in(layout_epoch);
        let first = (1..layout_epoch).rev().take_while(is_like).last();
        let later = layout_epoch..=self.layout_epoch();
        let last = later.take_while(is_like).last();
        (first.unwrap_or(layout_epoch), last.unwrap_or(layout_epoch))
    }

    /// The earliest epoch in which a request that comes now may have had its first attempt.
    pub fn epoch_of_repeats(&self) -> u32 {
        self.resizes.epoch_of_repeats.max(1)
    }

    /// Whether a request that comes now may have had its first attempt before the topic's last resize.
    pub fn is_in_grace(&self) -> bool {
        self.era(self.epoch_of_repeats()).1 < self.layout_epoch()
    }

    /// The resize that is under way.
    pub fn resize(&self) -> Option<Underway> {
        self.resizes.underway
    }

    /// Why the last resize was undone, if it was.
    pub fn undone(&self) -> Option<&str> {
        Some(self.resizes.undone.as_str()).filter(|why| !why.is_empty())
    }

    /// Each partition's Raft group, and then those that a resize is about to add.
    pub fn plans(&self) -> impl Iterator<Item = &GroupPlan> {
        self.partitions.iter().chain(&self.coming)
    }

    pub(crate) fn plan(&self, partition: u32) -> Option<&GroupPlan> {
        self.plans().nth(partition as usize)
    }

    /// The most partitions that the topic has had at once.
    pub fn most_partitions(&self) -> u32 {
        let most_before = self.resizes.initial_offsets.len();
        self.partitions.len().max(most_before) as u32
    }

    /// How often partitions have been freed.
    pub fn frees(&self) -> u32 {
        self.resizes.frees
    }

    /// Where each partition began, up to the last that has ever been freed. Any later one began at 0.
    pub fn initial_offsets(&self) -> impl Iterator<Item = Offset> {
        self.resizes.initial_offsets.iter().map(|it| it.offset)
    }

    /// Where a partition began, or would if it were added now.
    pub fn initial_offset(&self, partition: u32) -> Offset {
        let initial = self.resizes.initial_offsets.get(partition as usize);
        initial.map_or(0, |it| it.offset)
    }

    /// Where a partition ended, if it has been freed.
    pub fn freed_at(&self, partition: u32) -> Option<Offset> {
        (self.partitions.len()..self.resizes.initial_offsets.len())
            .contains(&(partition as usize))
            .then(|| self.initial_offset(partition))
    }

    /// Whether a partition has been freed since this epoch, even if another has its number now.
    pub fn is_freed_since(&self, layout_epoch: u32, partition: u32) -> bool {
        let initial = self.resizes.initial_offsets.get(partition as usize);
        initial.is_some_and(|it| it.layout_epoch > layout_epoch)
    }

    /// Whether a partition takes no writes, and has no repeat left to recognise.
    pub fn is_past_use(&self, partition: u32) -> bool {
        (self.epoch_of_repeats()..=self.layout_epoch())
            .all(|epoch| self.partitions_in(epoch) <= Some(partition))
    }

    /// The epoch that began the era of a partition's record, or 0 if no boundary lies before that.
    pub fn epoch_at(&self, partition: u32, offset: Offset) -> u32 {
        let is_passed = |it: &&Boundary| it.barrier(partition).is_some_and(|at| at <= offset);
        let last_passed = self.resizes.boundaries.iter().rfind(is_passed);
        last_passed.map_or(0, |it| it.layout_epoch)
    }

    /// Each boundary's barriers by partition, oldest first.
    pub fn barriers(&self) -> impl Iterator<Item = &[Offset]> {
        self.resizes.boundaries.iter().map(|it| &it.barriers[..])
    }

    /// A partition's first barrier after this epoch.
    pub fn barrier_after(&self, layout_epoch: u32, partition: u32) -> Option<Offset> {
        let boundaries = self.resizes.boundaries.iter();
        let later = boundaries.filter(|it| it.layout_epoch > layout_epoch);
        later.filter_map(|it| it.barrier(partition)).next()
    }

    /// The other partitions that may hold earlier records of the keys that `partition` has in this epoch, each with
    /// the offset before which those records lie. A partition is listed once for each era.
    pub fn predecessors(
        &self,
        layout_epoch: u32,
        partition: u32,
    ) -> impl Iterator<Item = (u32, Offset)> {
        let count = self.partitions_in(layout_epoch).unwrap_or(0);
        let earlier = self.resizes.boundaries.iter();
        earlier
            .filter(move |it| it.layout_epoch <= layout_epoch && partition < count)
            .flat_map(move |it| {
                let before = self.partitions_in(it.layout_epoch - 1).unwrap_or(0);
                // Two remainders of one hash agree in what their divisors share.
                let step = common_divisor(before, count);
                let others = (partition % step..before)
                    .step_by(step as usize)
                    .filter(move |&other| other != partition);
                others.filter_map(|other| Some((other, it.barrier(other)?)))
            })
    }

    /// The first epoch whose boundary may have a record or a repeat before it, given where the first partitions start.
    ///
    /// Fails if the topic could not remember the needed boundaries, and one more with a barrier for each of `starts`.
    pub fn first_needed_epoch(&self, starts: &[Offset]) -> Result<u32, String> {
        let start = |partition: u32| {
            let start = starts.get(partition as usize).copied();
            start.unwrap_or(self.initial_offset(partition))
        };
        let is_spent = |it: &&Boundary| {
            let mut barriers = (0..).zip(&it.barriers);
            it.layout_epoch <= self.epoch_of_repeats()
                && barriers.all(|(partition, &barrier)| barrier <= start(partition))
        };
        let needed = Vec::from_iter(self.resizes.boundaries.iter().skip_while(is_spent));
        let barriers: usize = needed.iter().map(|it| it.barriers.len()).sum();
        if needed.len() >= MAX_BOUNDARIES || barriers + starts.len() > MAX_BARRIERS {
            return Err(format!(
                "the topic has records from before its last {} resizes, and can remember no more; wait for retention, or trim them",
                needed.len()
            ));
        }
        Ok(needed.first().map_or(u32::MAX, |it| it.layout_epoch))
    }

    pub(crate) fn has_epochs_left(&self) -> bool {
        self.layout_epoch() < MAX_EPOCHS
    }
}

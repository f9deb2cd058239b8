//! Decides whether one producer's records in one partition came back once and in order.

use std::collections::BTreeMap;
use std::iter::Sum;

use serde::Serialize;

/// The most gaps that are remembered. Past that the oldest counts as lost, and as repeated if it turns up after all.
const MAX_GAPS: usize = 1024;

/// Follows records that were numbered from 0 when sent. While all is well it holds one number.
#[derive(Clone, Debug, Default)]
pub struct Check {
    /// One more than the highest number seen.
    next: u64,
    /// The start and the end of each range of numbers that was skipped and has not turned up since.
    gaps: BTreeMap<u64, u64>,
    faults: Faults,
}

/// What went wrong, in records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Faults {
    /// Acknowledged, and never read.
    pub lost: u64,
    /// Read again.
    pub duplicated: u64,
    /// Read after one that was sent later.
    pub reordered: u64,
    /// Read, but not as anything was sent.
    pub damaged: u64,
}

impl Check {
    /// Notes that the record with this number was read.
    pub fn saw(&mut self, number: u64) {
        if number >= self.next {
            self.remember_gap(self.next, number);
            self.next = number.saturating_add(1);
            return;
        }
        match self.gaps.range(..=number).next_back() {
            Some((&start, &end)) if number < end => {
                self.faults.reordered += 1;
                self.gaps.remove(&start);
                self.remember_gap(start, number);
                self.remember_gap(number + 1, end);
            }
            _ => self.faults.duplicated += 1,
        }
    }

    /// The verdict, given that `acknowledged` records were sent and all of them acknowledged.
    pub fn finish(mut self, acknowledged: u64) -> Faults {
        self.faults.lost += acknowledged.saturating_sub(self.next);
        self.faults.damaged += self.next.saturating_sub(acknowledged);
        for (start, end) in self.gaps {
            let boundary = acknowledged.clamp(start, end);
            self.faults.lost += boundary - start;
            self.faults.damaged -= end - boundary;
        }
        self.faults
    }

    fn remember_gap(&mut self, start: u64, end: u64) {
        if start < end {
            self.gaps.insert(start, end);
        }
        if self.gaps.len() > MAX_GAPS
            && let Some((start, end)) = self.gaps.pop_first()
        {
            self.faults.lost += end - start;
        }
    }
}

impl Sum for Faults {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, faults| Self {
            lost: sum.lost + faults.lost,
            duplicated: sum.duplicated + faults.duplicated,
            reordered: sum.reordered + faults.reordered,
            damaged: sum.damaged + faults.damaged,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lost, duplicated, reordered and damaged.
    fn verdict(read: &[u64], acknowledged: u64) -> [u64; 4] {
        let mut check = Check::default();
        read.iter().for_each(|&number| check.saw(number));
        let faults = check.finish(acknowledged);
        [
            faults.lost,
            faults.duplicated,
            faults.reordered,
            faults.damaged,
        ]
    }

    #[test]
    fn records_that_come_back_once_and_in_order_pass() {
        assert_eq!(verdict(&[0, 1, 2, 3], 4), [0; 4]);
        assert_eq!(verdict(&[], 0), [0; 4]);
    }

    #[test]
    fn loss_is_caught_at_the_start_in_the_middle_and_at_the_end() {
        assert_eq!(verdict(&[1, 2, 3], 4), [1, 0, 0, 0]);
        assert_eq!(verdict(&[0, 3], 4), [2, 0, 0, 0]);
        assert_eq!(verdict(&[0], 4), [3, 0, 0, 0]);
        assert_eq!(verdict(&[], 4), [4, 0, 0, 0]);
    }

    #[test]
    fn a_repeat_is_caught_and_does_not_make_up_for_a_loss() {
        assert_eq!(verdict(&[0, 1, 0, 1, 2], 3), [0, 2, 0, 0]);
        assert_eq!(verdict(&[0, 2, 2], 3), [1, 1, 0, 0]);
    }

    #[test]
    fn a_late_record_is_reordered_rather_than_lost() {
        assert_eq!(verdict(&[0, 4, 2, 1, 3], 5), [0, 0, 3, 0]);
        assert_eq!(verdict(&[0, 4, 2, 2], 5), [2, 1, 1, 0]);
    }

    #[test]
    fn a_record_that_was_never_sent_is_caught() {
        assert_eq!(verdict(&[0, 1, 9], 2), [0, 0, 0, 1]);
        assert_eq!(verdict(&[0, 9], 2), [1, 0, 0, 1]);
    }

    #[test]
    fn memory_stays_bounded_when_every_other_record_is_lost() {
        let mut check = Check::default();
        (0..100_000).step_by(2).for_each(|number| check.saw(number));
        assert_eq!(check.gaps.len(), MAX_GAPS);
        assert_eq!(check.finish(100_000).lost, 50_000);
    }
}

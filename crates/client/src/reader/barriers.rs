//! How far a reader of a whole topic may go in each partition, so that keys keep their order through resizes. No I/O.
//!
//! It passes one boundary at a time: nothing after a resize is read until everything before it has been.

use millrace_proto::v1::Boundary;

use crate::Offset;

#[derive(Debug, Default)]
pub struct Barriers {
    /// Oldest first.
    boundaries: Vec<Boundary>,
    /// How many boundaries every partition has reached.
    passed: usize,
    /// How many partitions are known to have reached the next boundary.
    reached: usize,
}

impl Barriers {
    pub fn new(boundaries: Vec<Boundary>) -> Self {
        Self {
            boundaries,
            ..Self::default()
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &[Offset]> {
        self.boundaries.iter().map(|it| &it.barriers[..])
    }

    /// The first offset of a partition that must wait, or `Offset::MAX`.
    pub fn limit(&self, partition: u32) -> Offset {
        let mut ahead = self.boundaries[self.passed..].iter();
        let barrier = ahead.find_map(|it| it.barriers.get(partition as usize));
        barrier.copied().unwrap_or(Offset::MAX)
    }

    /// Passes the boundaries that every partition has reached, and returns whether there were any.
    ///
    /// `position` gives the offset that a partition is read from next. It never goes back.
    pub fn advance(&mut self, position: impl Fn(u32) -> Offset) -> bool {
        let before = self.passed;
        while let Some(Boundary { barriers }) = self.boundaries.get(self.passed) {
            match barriers.get(self.reached) {
                Some(&barrier) if position(self.reached as u32) < barrier => break,
                Some(_) => self.reached += 1,
                None => (self.passed, self.reached) = (self.passed + 1, 0),
            }
        }
        self.passed > before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_boundary_holds_back_every_partition_until_all_have_reached_it() {
        // From 3 partitions to 1, then to 2, and then to 4.
        let boundaries = [vec![5, 6, 7], vec![8, 6], vec![9, 9, 7, 0]];
        let mut barriers = Barriers::new(boundaries.map(|barriers| Boundary { barriers }).into());
        let mut limits_at = |positions: [Offset; 4]| {
            barriers.advance(|partition| positions[partition as usize]);
            [0, 1, 2, 3].map(|partition| barriers.limit(partition))
        };
        assert_eq!(limits_at([5, 6, 6, 0]), [5, 6, 7, 0]);
        assert_eq!(limits_at([5, 6, 7, 0]), [8, 6, 7, 0]);
        assert_eq!(limits_at([8, 6, 7, 0]), [9, 9, 7, 0]);
        assert_eq!(limits_at([9, 9, 7, 0]), [Offset::MAX; 4]);
    }
}

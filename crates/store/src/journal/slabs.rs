//! The memory that writes are laid out in. It goes to the disk as it is, and then serves as the cache.
//!
//! Direct I/O names each physically contiguous piece of a write to the device. From huge pages a write is a piece or two
//! and not a thousand, which can double a virtual disk's rate. Slabs are used again, so the kernel clears no pages.

use std::collections::VecDeque;

use bytes::BytesMut;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const SLAB_BYTES: usize = 8 << 20;

/// An empty buffer that suits direct I/O, on huge pages if the system has any.
pub fn direct_buffer(capacity: usize) -> BytesMut {
    let whole = BytesMut::with_capacity(capacity + HUGE_PAGE_BYTES);
    let mut buffer = aligned(whole, capacity);
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code, reason = "see docs/decisions.md for the gain")]
    // SAFETY: the range lies within `buffer`, and this advice changes neither contents nor access. If it is refused,
    // the pages stay small.
    unsafe {
        let whole_pages = capacity - capacity % HUGE_PAGE_BYTES;
        libc::madvise(buffer.as_mut_ptr().cast(), whole_pages, libc::MADV_HUGEPAGE);
    }
    buffer
}

fn aligned(mut whole: BytesMut, capacity: usize) -> BytesMut {
    let mut buffer = whole.split_off(whole.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES);
    drop(buffer.split_off(capacity));
    buffer
}

pub struct Slabs {
    /// What is left of the slab that is being filled.
    open: BytesMut,
    /// What was left of the earlier slabs, oldest first. The cache or a reader may still have the rest.
    full: VecDeque<BytesMut>,
    most_full: usize,
}

impl Slabs {
    pub fn new(cache_bytes: usize) -> Self {
        Self {
            open: direct_buffer(SLAB_BYTES),
            full: VecDeque::new(),
            most_full: cache_bytes.div_ceil(SLAB_BYTES) + 1,
        }
    }

    /// An empty buffer for `bytes`, which are whole sectors, and how much memory that has used up.
    pub fn take(&mut self, bytes: usize) -> (BytesMut, usize) {
        if bytes > SLAB_BYTES {
            return (direct_buffer(bytes), bytes);
        }
        let mut passed_over = 0;
        if self.open.capacity() < bytes {
            passed_over = self.open.capacity();
            self.full.push_back(std::mem::take(&mut self.open));
            self.open = self.reclaim().unwrap_or_else(|| direct_buffer(SLAB_BYTES));
            if self.full.len() > self.most_full {
                self.full.pop_front();
            }
        }
        let rest = self.open.split_off(bytes);
        (std::mem::replace(&mut self.open, rest), passed_over + bytes)
    }

    /// The oldest slab that nothing refers to.
    fn reclaim(&mut self) -> Option<BytesMut> {
        let is_free = |slab: &mut BytesMut| slab.try_reclaim(SLAB_BYTES + HUGE_PAGE_BYTES);
        let free = self.full.iter_mut().position(is_free)?;
        Some(aligned(self.full.remove(free)?, SLAB_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use bytes::BufMut;

    use super::*;
    use crate::SECTOR_BYTES;

    #[test]
    fn a_slab_is_used_again_but_never_while_any_of_it_is_held() {
        let (mut slabs, mut random) = (Slabs::new(SLAB_BYTES), fastrand::Rng::with_seed(1));
        let mut write = |slabs: &mut Slabs, mark: u8| {
            let bytes = SECTOR_BYTES * random.usize(1..=512);
            let (mut buffer, used) = slabs.take(bytes);
            assert!(buffer.as_ptr().addr().is_multiple_of(SECTOR_BYTES) && used >= bytes);
            buffer.put_bytes(mark, bytes);
            (mark, buffer.freeze())
        };
        let held = [0, 1].map(|mark| write(&mut slabs, mark));
        let mut pages = BTreeSet::new();
        for mark in 2..100 {
            pages.insert(write(&mut slabs, mark).1.as_ptr().addr() / HUGE_PAGE_BYTES);
        }
        let is_intact = |(mark, bytes): &(u8, bytes::Bytes)| bytes.iter().all(|it| it == mark);
        assert!(held.iter().all(is_intact));
        assert!(pages.len() <= 2 * SLAB_BYTES / HUGE_PAGE_BYTES, "{pages:?}");
    }

    #[test]
    fn what_is_passed_over_counts_as_used_and_a_larger_write_gets_memory_of_its_own() {
        let mut slabs = Slabs::new(0);
        let taken = [5 << 20, 9 << 20, 2 << 20, 2 << 20].map(|bytes| slabs.take(bytes));
        let mebibytes = taken.map(|(buffer, used)| (buffer.capacity() >> 20, used >> 20));
        assert_eq!(mebibytes, [(5, 5), (9, 9), (2, 2), (2, 3)]);
    }
}

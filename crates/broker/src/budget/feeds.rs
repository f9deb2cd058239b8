//! Counts the partitions that a node feeds to the members of groups. Each takes a task, however idle it is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Account;
use crate::{Error, ErrorKind};

/// Partitions on a node, past which a connection gets only a few.
pub(super) const MAX_FEEDS: usize = 100_000;
pub(super) const ASSURED_FEEDS: usize = 32;

/// One member's partitions.
pub(crate) struct Feeds {
    pub(super) account: Arc<Account>,
    pub(super) count: usize,
}

impl Feeds {
    /// Counts this many from now on. Only a rise can be refused, and then nothing changes.
    pub fn resize(&mut self, count: usize) -> Result<(), Error> {
        let (own, all) = (&self.account.feeds, &self.account.budget.feeds);
        let Some(more @ 1..) = count.checked_sub(self.count) else {
            self.shrink_to(count);
            return Ok(());
        };
        let has_many = own.fetch_add(more, Relaxed) + more > ASSURED_FEEDS;
        let is_full = all.fetch_add(more, Relaxed) + more > MAX_FEEDS;
        let before = std::mem::replace(&mut self.count, count);
        if has_many && is_full {
            self.shrink_to(before);
            let message = format!(
                "this node feeds at most {MAX_FEEDS} partitions to the members of groups, and has no room for this member's {count}; use another node, or stop some members"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(())
    }

    fn shrink_to(&mut self, count: usize) {
        let fewer = std::mem::replace(&mut self.count, count) - count;
        self.account.feeds.fetch_sub(fewer, Relaxed);
        self.account.budget.feeds.fetch_sub(fewer, Relaxed);
    }
}

impl Drop for Feeds {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

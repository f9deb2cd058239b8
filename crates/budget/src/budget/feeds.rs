//! Counts the partitions that a node feeds to the members of groups. Even an idle partition takes a task.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use millrace_error::{Error, ErrorKind};

use super::Account;

/// A node that feeds `FULL_FEEDS` partitions takes no new members. Existing members may grow to `MAX_FEEDS`, since
/// their groups wait for them.
pub(super) const FULL_FEEDS: usize = 100_000;
pub(super) const MAX_FEEDS: usize = 150_000;
/// What a connection gets whatever the others have.
pub(super) const ASSURED_FEEDS: usize = 32;

/// One member's partitions.
pub struct Feeds {
    pub(super) account: Arc<Account>,
    pub(super) count: usize,
}

fn too_many_feeds(limit: usize) -> Error {
    let message = format!(
        "this node has reached its limit of {limit} partitions for the members of groups; use another node, or stop some members"
    );
    Error::new(ErrorKind::Overloaded, message)
}

impl Feeds {
    /// Checks that a member who may get up to `most` partitions can join, before the group assigns any.
    pub fn admit(&self, most: usize) -> Result<(), Error> {
        let has_many = self.account.feeds.load(Relaxed) + most > ASSURED_FEEDS;
        match has_many && self.account.budget.feeds.load(Relaxed) >= FULL_FEEDS {
            true => Err(too_many_feeds(FULL_FEEDS)),
            false => Ok(()),
        }
    }

    /// Counts this many from now on. Only a rise can be refused, and then nothing changes.
    pub fn resize(&mut self, count: usize) -> Result<(), Error> {
        let own = &self.account.feeds;
        let all = &self.account.budget.feeds;
        let Some(more @ 1..) = count.checked_sub(self.count) else {
            self.shrink_to(count);
            return Ok(());
        };
        let has_many = own.fetch_add(more, Relaxed) + more > ASSURED_FEEDS;
        let is_full = all.fetch_add(more, Relaxed) + more > MAX_FEEDS;
        let before = std::mem::replace(&mut self.count, count);
        if has_many && is_full {
            self.shrink_to(before);
            return Err(too_many_feeds(MAX_FEEDS));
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

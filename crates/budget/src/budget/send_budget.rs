//! Counts what a node has read for one connection and not yet sent, however many calls the connection carries.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::Account;
use super::admission::{Applicant, Reservation};

/// One connection's reads in progress.
const MAX_READS: usize = 4;
/// On a crowded node a connection is allowed an eighth of what it takes in a second, and at least this.
const MIN_ALLOWANCE_BYTES: usize = 1 << 20;
/// Taking less than this is no progress, or pings would pass for it.
const PROGRESS_BYTES: usize = 16 << 10;
/// An allowance also grows when the crowd leaves, of which a waiting read is not told.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// One connection's responses.
#[derive(Clone)]
pub struct SendBudget(pub(crate) Arc<Account>);

impl SendBudget {
    /// Waits until a read of `wanted` bytes may start. Its first batch may have `max_batch_bytes`, whatever is wanted.
    ///
    /// Keep the turn until the read's result is [held](Self::hold).
    pub async fn turn(&self, wanted: usize, max_batch_bytes: usize) -> ReadPermit<'_> {
        let account = &*self.0;
        let admission = &self.0.budget.admission;
        let _asking = account.asking.lock().await;
        let allowance = loop {
            let freed = account.freed.notified();
            match self.allowance() {
                Some(allowance) => break allowance,
                None => drop(timeout(LOOK_AGAIN, freed).await),
            }
        };
        let largest_read = admission.limit / 8;
        let wanted = wanted.min(allowance).min(largest_read);
        let applicant = {
            let sending = account.sending.lock();
            Applicant {
                is_flowing: sending.has_just_read() || sending.was_prompt,
                accepted_at: account.accepted_at,
                taken_bytes: sending.taken_bytes,
            }
        };
        let reserved = wanted.max(max_batch_bytes.min(largest_read));
        let reservation = admission.reserve(reserved, applicant).await;
        // The node may have become crowded during the wait.
        let bytes = wanted.min(self.allowance().unwrap_or(MIN_ALLOWANCE_BYTES));
        let mut sending = account.sending.lock();
        sending.reads += 1;
        sending.was_prompt = false;
        sending.reading += bytes;
        sending.last_turn = Some(Instant::now());
        ReadPermit {
            account,
            bytes,
            _reservation: reservation,
        }
    }

    /// Whether the node's readers hold enough for some to be kept waiting.
    pub fn is_crowded(&self) -> bool {
        self.0.budget.admission.is_crowded()
    }

    /// Counts `bytes` as unsent until the result is dropped.
    pub fn hold(&self, bytes: usize) -> Unsent {
        // One huge batch must not keep every other reader waiting.
        let bytes = bytes.min(self.most());
        self.0.budget.admission.hold(bytes);
        let mut sending = self.0.sending.lock();
        if sending.unsent == 0 {
            sending.paused_at = Instant::now();
        }
        sending.unsent += bytes;
        sending.was_prompt &= bytes < PROGRESS_BYTES;
        let account = self.0.clone();
        Unsent { account, bytes }
    }

    /// Wraps `bytes` so that they count as unsent until their last slice is dropped.
    pub fn counted(&self, bytes: Bytes) -> Bytes {
        let _unsent = self.hold(bytes.len());
        Bytes::from_owner(Counted { bytes, _unsent })
    }

    /// Notes that the socket has taken `bytes`.
    pub fn sent(&self, bytes: usize) {
        let mut sending = self.0.sending.lock();
        sending.trickled += bytes;
        sending.taken_bytes += bytes as u64;
        if sending.trickled >= PROGRESS_BYTES {
            let now = Instant::now();
            let taken = std::mem::take(&mut sending.trickled);
            if sending.unsent > 0 {
                sending.longest_pause = sending.longest_pause.max(now - sending.paused_at);
            }
            sending.rate = (sending.rate() + taken as f64, now);
            sending.paused_at = now;
        }
    }

    /// What one connection may hold of an empty budget.
    fn most(&self) -> usize {
        self.0.budget.admission.limit / 4
    }

    /// The most that a further read may return, or `None` if the connection must first take some of what it holds.
    fn allowance(&self) -> Option<usize> {
        let is_crowded = self.is_crowded();
        let most = self.most();
        let sending = self.0.sending.lock();
        let held = sending.unsent + sending.reading;
        let (allowance, may_read) = if is_crowded {
            let earned = (sending.rate() as usize / 8).clamp(MIN_ALLOWANCE_BYTES, most);
            (earned, held < earned / 2)
        } else {
            (most, held < most)
        };
        (may_read && sending.reads < MAX_READS).then_some(allowance)
    }
}

/// Permission for one read.
pub struct ReadPermit<'a> {
    account: &'a Account,
    /// The most that the read may return, unless the first batch is larger.
    pub bytes: usize,
    _reservation: Reservation,
}

impl Drop for ReadPermit<'_> {
    fn drop(&mut self) {
        let mut sending = self.account.sending.lock();
        sending.reads -= 1;
        sending.reading -= self.bytes;
        sending.last_turn = Some(Instant::now());
        drop(sending);
        self.account.freed.notify_waiters();
    }
}

/// Bytes on their way to a client.
pub struct Unsent {
    account: Arc<Account>,
    bytes: usize,
}

impl Drop for Unsent {
    fn drop(&mut self) {
        let mut sending = self.account.sending.lock();
        sending.unsent -= self.bytes;
        if sending.unsent == 0 && sending.has_just_read() {
            sending.was_prompt = true;
        }
        drop(sending);
        self.account.budget.admission.release(self.bytes);
        self.account.freed.notify_waiters();
    }
}

struct Counted {
    bytes: Bytes,
    _unsent: Unsent,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

//! Decides whose read starts next.
//!
//! A stalled reader looks like any other until it has been sent something. So the budget has two halves:
//!
//! 1. A thousand clients ask for a backlog, and take none of it. As *newcomers* they share the first half, and the rest
//!    of them wait and hold nothing.
//! 2. A live client takes its response and asks again within a moment. That makes it *flowing*, and flowing readers may
//!    use the second half too. The crowd does not slow it.
//! 3. Another live client asks. It cannot wait for the whole crowd to be tried and shed, so for each tick one newcomer is
//!    promoted: at once if it looks promising, and otherwise from the queue. The stalled ones among those are shed
//!    before they can fill the second half.
//! 4. A thousand flowing readers stall together, and fill both halves. Those that then wait become newcomers again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// A reader that has waited this long is no longer flowing.
const DEMOTED_AFTER: Duration = Duration::from_secs(1);
/// Promotions that are saved up for promising newcomers.
const MAX_PASSES: u32 = 3;
/// As long as it takes for each way of choosing a newcomer to have its turn.
const JUST_COME: Duration = Duration::from_millis(350);
/// A connection that is younger than this is probably not of a crowd that came before.
const YOUNG: Duration = Duration::from_secs(2);
/// More than a stalled client's buffers take in.
pub const PROVEN_BYTES: u64 = 32 << 20;

/// What is known of the connection that asks for a read.
#[derive(Clone, Copy)]
pub struct Applicant {
    pub is_flowing: bool,
    pub accepted_at: Instant,
    /// Since the connection was accepted.
    pub taken_bytes: u64,
}

impl Applicant {
    fn is_promising(&self) -> bool {
        self.accepted_at.elapsed() < YOUNG || self.taken_bytes >= PROVEN_BYTES
    }
}

pub struct Admission {
    pub limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    unsent: usize,
    /// For the reads in progress, and for those of newcomers among them.
    reserved: usize,
    reserved_by_newcomers: usize,
    flowing: VecDeque<Waiter>,
    newcomers: VecDeque<Waiter>,
    promotions: u64,
    passes: u32,
}

impl State {
    /// Takes turns among three newcomers: the last to connect, who is probably not of the crowd; the one who has taken
    /// the most, and so has shown that it reads; and the longest waiter, so that none starves. The first two turns
    /// restore a spent pass instead, unless the chosen newcomer has just come.
    fn take_promoted(&mut self) -> Option<Waiter> {
        self.promotions += 1;
        let applicants = self.newcomers.iter().map(|it| it.applicant).enumerate();
        let turn = self.promotions % 3;
        let chosen = match turn {
            0 => applicants.max_by_key(|(_, it)| it.accepted_at),
            1 => applicants.max_by_key(|(_, it)| (it.taken_bytes, it.accepted_at)),
            _ => applicants.min_by_key(|&(index, _)| index),
        };
        let chosen = chosen.map(|(index, _)| index);
        let has_just_come = |index: usize| self.newcomers[index].since.elapsed() < JUST_COME;
        if turn < 2 && self.passes < MAX_PASSES && !chosen.is_some_and(has_just_come) {
            self.passes += 1;
            return None;
        }
        self.newcomers.remove(chosen?)
    }
}

struct Waiter {
    bytes: usize,
    applicant: Applicant,
    since: Instant,
    admit: oneshot::Sender<Reservation>,
}

/// Memory budget for one read in progress.
pub struct Reservation {
    admission: Arc<Admission>,
    bytes: usize,
    is_newcomer: bool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.admission.change(|state| {
            state.reserved -= self.bytes;
            state.reserved_by_newcomers -= self.bytes * usize::from(self.is_newcomer);
        });
    }
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self { limit, state })
    }

    pub fn crowded_from(&self) -> usize {
        self.limit / 2
    }

    pub fn unsent(&self) -> usize {
        self.state.lock().unsent
    }

    pub fn is_crowded(&self) -> bool {
        let state = self.state.lock();
        state.unsent + state.reserved >= self.crowded_from()
    }

    /// Whether there may be a reader to shed or to promote.
    pub fn is_contended(&self) -> bool {
        let state = self.state.lock();
        state.unsent >= self.crowded_from() || state.newcomers.len() + state.flowing.len() > 0
    }

    pub async fn reserve(self: &Arc<Self>, bytes: usize, applicant: Applicant) -> Reservation {
        let (admit, admitted) = oneshot::channel();
        let waiter = Waiter {
            bytes,
            applicant,
            since: Instant::now(),
            admit,
        };
        self.change(|state| {
            let must_wait = !state.newcomers.is_empty() || !self.takes_newcomers(state);
            if applicant.is_flowing {
                state.flowing.push_back(waiter);
            } else if must_wait && state.passes > 0 && applicant.is_promising() {
                state.passes -= 1;
                state.flowing.push_back(waiter);
            } else {
                state.newcomers.push_back(waiter);
            }
        });
        admitted.await.expect("a waiter stays until it is admitted")
    }

    pub fn hold(&self, bytes: usize) {
        self.state.lock().unsent += bytes;
    }

    pub fn release(self: &Arc<Self>, bytes: usize) {
        self.change(|state| state.unsent -= bytes);
    }

    /// Lets one newcomer pass as flowing, unless the bytes that slow readers hold leave too little for fast ones.
    pub fn promote(self: &Arc<Self>, lingering: usize) {
        self.change(|state| {
            let is_overdue = |waiter: &mut Waiter| waiter.since.elapsed() > DEMOTED_AFTER;
            while let Some(mut waiter) = state.flowing.pop_front_if(is_overdue) {
                waiter.applicant.is_flowing = false;
                state.newcomers.push_back(waiter);
            }
            state.newcomers.retain(|waiter| !waiter.admit.is_closed());
            if lingering < self.limit - self.limit / 4
                && let Some(mut waiter) = state.take_promoted()
            {
                waiter.since = Instant::now();
                state.flowing.push_back(waiter);
            }
        });
    }

    /// Makes a change, and admits the waiters that fit after it.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let admitted = Vec::from_iter(std::iter::from_fn(|| self.admit_next(&mut state)));
        // A reservation whose waiter has just left is dropped here, which takes the lock.
        drop(state);
        for waiter in admitted {
            _ = waiter.admit.send(Reservation {
                admission: self.clone(),
                bytes: waiter.bytes,
                is_newcomer: !waiter.applicant.is_flowing,
            });
        }
    }

    fn takes_newcomers(&self, state: &State) -> bool {
        state.unsent + state.reserved_by_newcomers < self.crowded_from()
    }

    fn admit_next(&self, state: &mut State) -> Option<Waiter> {
        while state.unsent + state.reserved < self.limit {
            let waiter = match state.flowing.pop_front() {
                None if self.takes_newcomers(state) => state.newcomers.pop_front(),
                flowing => flowing,
            }?;
            if !waiter.admit.is_closed() {
                state.reserved += waiter.bytes;
                state.reserved_by_newcomers +=
                    waiter.bytes * usize::from(!waiter.applicant.is_flowing);
                return Some(waiter);
            }
        }
        None
    }
}

//! When each member's time runs out. Only a shard's leader keeps these, and a new leader starts them again.
//!
//! The time is handed in. It stands still while nobody looks, so a leader that was paused expires no one for that.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::member::Member;
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{Command, Expire};

/// How often a leader looks at its timers.
pub const TICK: Duration = Duration::from_millis(100);
/// The most of a gap between two looks that counts.
const LONGEST_STEP: Duration = Duration::from_millis(300);
/// How long a member whose stream has broken has to attach again.
pub const GRACE: Duration = Duration::from_secs(1);

struct Timer {
    deadline: Duration,
    /// The stream has broken or the expiry has been proposed, so no sign of life counts any more.
    is_final: bool,
    /// The member's `revoked_since`, and when it must have released something.
    release: Option<(u64, Duration)>,
}

#[derive(Default)]
pub struct Timers {
    term: u64,
    clock: Duration,
    last_look: Option<Instant>,
    /// By stream, so each attachment has its own.
    running: HashMap<u64, Timer>,
}

fn session_timeout(member: &Member) -> Duration {
    Duration::from_millis(member.profile.session_timeout_ms.into())
}

impl Timer {
    fn start(member: &Member, clock: Duration) -> Self {
        Self {
            deadline: clock + session_timeout(member),
            is_final: false,
            release: None,
        }
    }

    fn has_run_out(&mut self, member: &Member, clock: Duration) -> bool {
        let allowed = Duration::from_millis(member.profile.release_timeout_ms.into());
        let unchanged = |&(since, _): &(u64, _)| since == member.revoked_since;
        let fresh = (member.revoked_since, clock + allowed);
        self.release =
            (!member.revoked.is_empty()).then(|| self.release.filter(unchanged).unwrap_or(fresh));
        let run_out = clock >= self.deadline || self.release.is_some_and(|(_, by)| clock >= by);
        self.is_final |= run_out;
        run_out
    }
}

impl Timers {
    /// Notes that a member was alive `silent` ago. Returns whether its session timeout now runs from then, or later.
    pub fn renew(&mut self, member: &Member, silent: Duration, now: Instant) -> bool {
        let (timer, clock) = self.timer(member, now);
        if !timer.is_final {
            let renewed = (clock + session_timeout(member)).saturating_sub(silent);
            timer.deadline = timer.deadline.max(renewed);
        }
        !timer.is_final
    }

    /// Notes that a member's stream has broken.
    pub fn cut_short(&mut self, member: &Member, now: Instant) {
        let (timer, clock) = self.timer(member, now);
        (timer.deadline, timer.is_final) = (timer.deadline.min(clock + GRACE), true);
    }

    /// The commands that remove the members whose time has run out, for the leader of `term`.
    pub fn expiries(&mut self, state: &State, term: u64, now: Instant) -> Vec<Command> {
        let clock = self.advance(now);
        let mut earlier = std::mem::take(&mut self.running);
        if std::mem::replace(&mut self.term, term) != term {
            earlier.clear();
        }
        let mut expiries = Vec::new();
        for (name, group) in &state.groups {
            for (id, member) in &group.members {
                let timer = earlier.remove(&member.stream);
                let mut timer = timer.unwrap_or_else(|| Timer::start(member, clock));
                if timer.has_run_out(member, clock) {
                    let expire = Expire {
                        member: id.clone(),
                        attachment: member.attachment,
                        term,
                    };
                    expiries.push(Command::about(name, Kind::Expire(expire)));
                }
                self.running.insert(member.stream, timer);
            }
        }
        expiries
    }

    fn timer(&mut self, member: &Member, now: Instant) -> (&mut Timer, Duration) {
        let clock = self.advance(now);
        let timer = self.running.entry(member.stream);
        (timer.or_insert_with(|| Timer::start(member, clock)), clock)
    }

    fn advance(&mut self, now: Instant) -> Duration {
        let last = self.last_look.unwrap_or(now);
        self.last_look = Some(last.max(now));
        self.clock += now.saturating_duration_since(last).min(LONGEST_STEP);
        self.clock
    }
}

//! When each member's time runs out. Only a shard's leader keeps these, and a new leader starts them again.
//!
//! The time is handed in. It stands still while nobody looks, so a leader that was paused expires no one for that.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::group::Group;
use crate::member::Member;
use crate::state::State;
use crate::wire::command::Kind;
use crate::wire::{ClassicMember, Command, Delete, Expire, Round, Stage};

/// How often a leader looks at its timers.
pub const TICK: Duration = Duration::from_millis(100);
/// The most of a gap between two looks that counts.
const LONGEST_STEP: Duration = Duration::from_millis(300);
/// How long a member whose stream has broken has to attach again.
pub const GRACE: Duration = Duration::from_secs(1);
/// How long a group may have neither members nor offsets before it is deleted.
pub const VACANCY: Duration = Duration::from_secs(600);

struct Timer {
    deadline: Duration,
    /// The stream has broken or the expiry has been proposed, so no sign of life counts any more.
    is_final: bool,
    /// Which duty the member has, and by when it must be done.
    duty: Option<(u64, Duration)>,
}

#[derive(Default)]
pub struct Timers {
    term: Option<u64>,
    clock: Duration,
    last_look: Option<Instant>,
    /// By stream, so each attachment has its own.
    running: HashMap<u64, Timer>,
    /// When each group that has neither members nor offsets was first seen so.
    vacant: HashMap<String, Duration>,
}

/// What the timers need to know of a member of either kind.
#[derive(Clone, Copy)]
pub struct Timed {
    stream: u64,
    attachment: u64,
    session_timeout: Duration,
    /// Something that others wait for it to do: a number that changes with the duty, and the time allowed.
    duty: Option<(u64, Duration)>,
}

fn ms(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

impl Member {
    pub fn timed(&self) -> Timed {
        let release = (self.revoked_since, ms(self.profile.release_timeout_ms));
        Timed {
            stream: self.stream,
            attachment: self.attachment,
            session_timeout: ms(self.profile.session_timeout_ms),
            duty: (!self.revoked.is_empty()).then_some(release),
        }
    }
}

impl ClassicMember {
    fn timed(&self, id: &str, round: &Round) -> Timed {
        let has_duty = match round.stage() {
            Stage::Gathering => self.entered <= round.generation,
            Stage::Dealing => round.leader == id,
            Stage::Empty | Stage::Stable => false,
        };
        let step = (round.generation as u64) << 8 | round.stage as u64;
        Timed {
            stream: self.stream,
            attachment: 0,
            session_timeout: ms(self.session_timeout_ms),
            duty: has_duty.then_some((step, ms(self.rebalance_timeout_ms))),
        }
    }
}

impl Group {
    pub fn timed(&self, id: &str) -> Option<Timed> {
        match &self.round {
            Some(round) => Some(self.classic.get(id)?.timed(id, round)),
            None => Some(self.members.get(id)?.timed()),
        }
    }
}

impl Timer {
    fn start(member: Timed, clock: Duration) -> Self {
        Self {
            deadline: clock + member.session_timeout,
            is_final: false,
            duty: None,
        }
    }

    fn has_run_out(&mut self, member: Timed, clock: Duration) -> bool {
        self.duty = member.duty.map(|(duty, allowed)| {
            let running = self.duty.filter(|&(earlier, _)| earlier == duty);
            running.unwrap_or((duty, clock + allowed))
        });
        let run_out = clock >= self.deadline || self.duty.is_some_and(|(_, by)| clock >= by);
        self.is_final |= run_out;
        run_out
    }
}

impl Timers {
    /// Notes that a member was alive `silent` ago. Returns whether its session timeout now runs from then, or later.
    pub fn renew(&mut self, member: Timed, silent: Duration, now: Instant) -> bool {
        let (timer, clock) = self.timer(member, now);
        if !timer.is_final {
            let renewed = (clock + member.session_timeout).saturating_sub(silent);
            timer.deadline = timer.deadline.max(renewed);
        }
        !timer.is_final
    }

    /// Notes that a member's stream has broken.
    pub fn cut_short(&mut self, member: Timed, now: Instant) {
        let (timer, clock) = self.timer(member, now);
        (timer.deadline, timer.is_final) = (timer.deadline.min(clock + GRACE), true);
    }

    /// The commands that remove the members and vacant groups whose time has run out, for the leader of `term`.
    pub fn expiries(&mut self, state: &State, term: u64, now: Instant) -> Vec<Command> {
        let clock = self.advance(now);
        let mut earlier = std::mem::take(&mut self.running);
        // Those from before the first look are this leader's own, and may hold news of a broken stream.
        if self.term.replace(term).is_some_and(|last| last != term) {
            earlier.clear();
        }
        let mut expiries = Vec::new();
        let mut was_vacant = std::mem::take(&mut self.vacant);
        for (name, group) in &state.groups {
            if group.is_vacant() {
                let (name, since) = was_vacant
                    .remove_entry(name)
                    .unwrap_or_else(|| (name.clone(), clock));
                if clock >= since + VACANCY {
                    expiries.push(Command::about(
                        &name,
                        Kind::Delete(Delete { only_vacant: true }),
                    ));
                }
                self.vacant.insert(name, since);
            }
            let ids = group.members.keys().chain(group.classic.keys());
            for (id, member) in ids.filter_map(|id| Some((id, group.timed(id)?))) {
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

    fn timer(&mut self, member: Timed, now: Instant) -> (&mut Timer, Duration) {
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

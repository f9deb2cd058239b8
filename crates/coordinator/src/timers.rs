//! When each member's time runs out. Only a shard's leader keeps these timers.
//!
//! The time is an argument. The clock stands still between looks, so a leader's own pause expires no member.
//! A leader stores how long it has waited for a member that is slow or silent, and the next leader goes on from there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::group::Group;
use crate::state::State;
use crate::waits::{Timed, all_timed, ms, timed};
use crate::wire::command::Kind;
use crate::wire::{ClassicMember, Command, Expire, NoteWait, Rebalance, Sender, Wait};

/// How often a leader looks at its timers.
pub const TICK: Duration = Duration::from_millis(100);
/// The most of a gap between two looks that counts.
const LONGEST_STEP: Duration = Duration::from_millis(300);
/// How long a member whose stream has broken has to attach again.
pub const GRACE: Duration = Duration::from_secs(1);
/// How long an initial delay lasts for a classic member that has only been given its id.
const WAIT_FOR_INVITED: Duration = Duration::from_secs(3);

/// A wait is stored each time that it has grown by this much, and this many waits in one tick at most.
pub const WAIT_STEP_MS: u32 = 1000;
pub const WAITS_AT_ONCE: usize = 256;

struct Timer {
    started: Duration,
    deadline: Duration,
    /// The stream has broken or the expiry has been proposed, so no heartbeat counts any more.
    is_final: bool,
    /// Which duty the member has, and by when the duty must be done.
    duty: Option<(u64, Duration)>,
    /// By when a classic member that has been told of its generation must ask for its assignment.
    sync_deadline: Option<Duration>,
    /// This leader has had a heartbeat from the member.
    is_heard: bool,
    /// The wait that was last proposed.
    proposed: Wait,
}

#[derive(Default)]
pub struct Timers {
    term: Option<u64>,
    clock: Duration,
    last_look: Option<Instant>,
    /// By stream, so each attachment has its own.
    running: HashMap<u64, Timer>,
}

fn whole_steps_ms(time: Duration) -> u32 {
    let ms = u32::try_from(time.as_millis()).unwrap_or(u32::MAX);
    ms - ms % WAIT_STEP_MS
}

impl State {
    /// A member, if this is its present attachment.
    pub fn timed(&self, group: &str, sender: &Sender) -> Option<Timed> {
        self.member(group, sender)?;
        timed(self.groups.get(group)?, &sender.member)
    }
}

impl Timer {
    fn start(member: Timed, clock: Duration) -> Self {
        let wait = member.wait;
        let due = |allowed: Duration, waited_ms| clock + allowed.saturating_sub(ms(waited_ms));
        let duty = member.duty.filter(|&(duty, _)| duty == wait.duty);
        Self {
            started: clock,
            sync_deadline: None,
            deadline: due(member.session_timeout, wait.silent_ms),
            is_final: false,
            duty: duty.map(|(duty, allowed)| (duty, due(allowed, wait.duty_ms))),
            is_heard: false,
            proposed: wait,
        }
    }

    /// Whether any later leader would give the member a whole session timeout. Only then may the member have a lease:
    ///
    /// 1. A member with a timeout of 10 s is silent for 8 s, and the leader stores that.
    /// 2. The member is heard and gets a lease of 10 s, but the leader dies before it has stored that the silence ended.
    /// 3. The next leader gives the partitions away after 2 s, while the member still hands out their records.
    fn binds_next_leader(&self, member: Timed) -> bool {
        self.proposed == member.wait && member.wait.silent_ms == 0
    }

    /// The wait to propose, unless it is stored already.
    fn changed_wait(&mut self, member: Timed, clock: Duration) -> Option<Wait> {
        let waited = |allowed: Duration, due: Duration| (clock + allowed).saturating_sub(due);
        let silent = waited(member.session_timeout, self.deadline);
        // Kafka's clients are advised to send three heartbeats in a session timeout, so this much silence is usual.
        let is_usual = self.is_heard && silent < member.session_timeout * 2 / 5;
        let (duty, duty_ms) = match (member.duty, self.duty) {
            (Some((duty, allowed)), Some((timed, due))) if duty == timed => {
                (duty, whole_steps_ms(waited(allowed, due)))
            }
            _ => (0, 0),
        };
        let mut wait = Wait {
            serial: self.proposed.serial,
            stream: member.stream,
            silent_ms: if is_usual { 0 } else { whole_steps_ms(silent) },
            duty: if duty_ms > 0 { duty } else { 0 },
            duty_ms,
        };
        if wait == self.proposed && wait == member.wait {
            return None;
        }
        wait.serial = wait.serial.max(member.wait.serial) + 1;
        self.proposed = wait;
        Some(wait)
    }

    fn has_run_out(&mut self, member: Timed, clock: Duration) -> bool {
        self.duty = member.duty.map(|(duty, allowed)| {
            let running = self.duty.filter(|&(earlier, _)| earlier == duty);
            running.unwrap_or((duty, clock + allowed))
        });
        let is_late = self.duty.is_some_and(|(_, by)| clock >= by);
        // A new rebalance gives the member another duty.
        let sync_deadline = self.sync_deadline.filter(|_| member.duty.is_none());
        let is_gone = clock >= self.deadline || sync_deadline.is_some_and(|by| clock >= by);
        self.is_final |= is_gone || is_late && !member.keeps_place;
        is_gone || is_late
    }
}

impl Timers {
    /// Notes that a member was alive `silent` ago. Returns whether its session timeout now runs from then, or later.
    pub fn renew(&mut self, member: Timed, silent: Duration, now: Instant) -> bool {
        let (timer, clock) = self.timer(member, now);
        if !timer.is_final {
            let renewed = (clock + member.session_timeout).saturating_sub(silent);
            timer.is_heard |= renewed > timer.deadline;
            timer.deadline = timer.deadline.max(renewed);
        }
        !timer.is_final && timer.binds_next_leader(member)
    }

    /// Notes how long a classic member has to ask for its assignment, or with `None` that it has asked.
    pub fn await_sync(&mut self, member: Timed, allowed: Option<Duration>, now: Instant) {
        let (timer, clock) = self.timer(member, now);
        timer.sync_deadline = allowed.map(|allowed| clock + allowed);
    }

    /// Notes that a member's stream has broken.
    pub fn cut_short(&mut self, member: Timed, now: Instant) {
        let (timer, clock) = self.timer(member, now);
        (timer.deadline, timer.is_final) = (timer.deadline.min(clock + GRACE), true);
    }

    /// The commands that remove the members whose time has run out, and end initial delays, for the leader of `term`.
    pub fn expiries(&mut self, state: &State, term: u64, now: Instant) -> Vec<Command> {
        let clock = self.advance(now);
        let mut earlier = std::mem::take(&mut self.running);
        // Timers from before the first look are this leader's own, and may hold news of a broken stream.
        if self.term.replace(term).is_some_and(|last| last != term) {
            earlier.clear();
        }
        let mut expiries = Vec::new();
        for (name, group) in &state.groups {
            for (id, member) in all_timed(group) {
                let timer = earlier.remove(&member.stream);
                let mut timer = timer.unwrap_or_else(|| Timer::start(member, clock));
                if timer.has_run_out(member, clock) {
                    let expire = Expire {
                        member: id.clone(),
                        attachment: member.attachment,
                        term,
                        keeps_place: !timer.is_final,
                    };
                    expiries.push(Command::about(name, Kind::Expire(expire)));
                }
                self.running.insert(member.stream, timer);
            }
            let delayed = group.rebalance.as_ref().filter(|it| it.delay_ms > 0);
            if let Some(rebalance) =
                delayed.filter(|rebalance| self.has_waited_for_more(group, rebalance))
            {
                expiries.push(Command::about(name, Kind::EndDelay(rebalance.generation)));
            }
        }
        expiries
    }

    /// The commands that store the waits which have changed, for the leader of `term`.
    pub fn waits(&mut self, state: &State, term: u64) -> Vec<Command> {
        let members = state.groups.iter();
        let members = members.flat_map(|(name, group)| all_timed(group).map(move |it| (name, it)));
        let changed = members.filter_map(|(name, (id, member))| {
            let timer = self.running.get_mut(&member.stream)?;
            let wait = Some(timer.changed_wait(member, self.clock)?);
            let member = id.clone();
            let note = Kind::NoteWait(NoteWait { member, term, wait });
            Some(Command::about(name, note))
        });
        changed.take(WAITS_AT_ONCE).collect()
    }

    /// Each member that comes begins the initial delay anew, within the rebalance timeout.
    fn has_waited_for_more(&self, group: &Group, rebalance: &Rebalance) -> bool {
        let wait = |member: &ClassicMember| {
            let timer = self.running.get(&member.stream);
            timer.map_or(Duration::ZERO, |timer| self.clock - timer.started)
        };
        let mut joined = group.classic.values();
        let mut invited = group.invited.values();
        let is_quiet = joined.clone().all(|it| wait(it) >= ms(rebalance.delay_ms))
            && invited.all(|it| wait(it) >= WAIT_FOR_INVITED);
        is_quiet || joined.any(|it| wait(it) >= ms(rebalance.rebalance_timeout_ms))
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

//! Which timeouts each member has, and the waits that are stored so that they outlive a shard's leader.

use std::time::Duration;

use crate::group::{Group, Key};
use crate::member::Member;
use crate::wire::{ClassicMember, NoteWait, Rebalance, Refusal, Stage, Wait};

pub fn note_wait(group: &mut Group, note: NoteWait) -> Result<(), Refusal> {
    let stored = timed(group, &note.member).ok_or(Refusal::NoMember)?.wait;
    let wait = note.wait.unwrap_or_default();
    if wait.stream != stored.stream || wait.serial <= stored.serial {
        return Err(Refusal::Superseded);
    }
    group.changed.insert(Key::Wait(note.member.clone()));
    group.waits.insert(note.member, wait);
    Ok(())
}

/// Drops the waits of former members.
pub fn forget_waits(group: &mut Group) {
    let is_gone = |id: &String, _: &mut Wait| {
        !group.members.contains_key(id)
            && !group.classic.contains_key(id)
            && !group.invited.contains_key(id)
    };
    let gone = group.waits.extract_if(.., is_gone);
    group.changed.extend(gone.map(|(id, _)| Key::Wait(id)));
}

/// What the timers need to know of a member of either kind.
#[derive(Clone, Copy)]
pub struct Timed {
    pub stream: u64,
    pub attachment: u64,
    pub session_timeout: Duration,
    /// What other members wait for this member to do: a number that changes with the duty, and the time allowed.
    pub duty: Option<(u64, Duration)>,
    /// Failing in the duty does not remove the member from the group.
    pub keeps_place: bool,
    /// What the shard has stored.
    pub wait: Wait,
}

pub fn ms(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

impl Member {
    fn timed(&self, assignment_epoch: i32) -> Timed {
        // A classic member that goes on with its heartbeats but never joins again would leave its partitions unread.
        let polling = self.polling.as_ref();
        let duty = match self.revoked.is_empty() {
            true => polling
                .filter(|_| self.must_join(assignment_epoch))
                .map(|it| it.told + it.last_epoch as u64),
            false => Some(self.revoked_since),
        };
        Timed {
            stream: self.stream,
            attachment: self.attachment,
            session_timeout: ms(self.profile.session_timeout_ms),
            duty: duty.map(|duty| (duty, ms(self.profile.release_timeout_ms))),
            keeps_place: false,
            wait: Wait::default(),
        }
    }
}

impl ClassicMember {
    fn timed(&self, id: &str, rebalance: &Rebalance) -> Timed {
        let has_duty = match rebalance.stage() {
            Stage::Gathering => self.joined_generation <= rebalance.generation,
            Stage::Syncing => rebalance.leader == id,
            Stage::Empty | Stage::Stable => false,
        };
        let step = (rebalance.generation as u64) << 8 | rebalance.stage as u64;
        let allowed_ms = self
            .rebalance_timeout_ms
            .max(rebalance.rebalance_timeout_ms);
        Timed {
            stream: self.stream,
            attachment: 0,
            session_timeout: ms(self.session_timeout_ms),
            duty: has_duty.then_some((step, ms(allowed_ms))),
            keeps_place: self.keeps_place && rebalance.stage() == Stage::Gathering,
            wait: Wait::default(),
        }
    }
}

pub fn timed(group: &Group, id: &str) -> Option<Timed> {
    let member = match &group.rebalance {
        Some(rebalance) => {
            let member = group.classic.get(id).or(group.invited.get(id))?;
            member.timed(id, rebalance)
        }
        None => group.members.get(id)?.timed(group.assignment_epoch),
    };
    let mut wait = group.waits.get(id).copied().unwrap_or_default();
    if wait.stream != member.stream {
        (wait.stream, wait.silent_ms) = (member.stream, 0);
    }
    Some(Timed { wait, ..member })
}

pub fn all_timed(group: &Group) -> impl Iterator<Item = (&String, Timed)> {
    let ids = group.members.keys().chain(group.classic.keys());
    let ids = ids.chain(group.invited.keys());
    ids.filter_map(|id| Some((id, timed(group, id)?)))
}

//! Which groups may be removed because nobody uses them.

use crate::group::{Group, Key};
use crate::state::State;
use crate::wire::{Delete, Description, Refusal};

impl Group {
    /// Since when it has had no member, no commit and no offset that waits for a transaction.
    fn idle_since_ms(&self) -> Option<i64> {
        let last_commit_ms = || self.offsets.values().map(|it| it.time_ms).max();
        (self.is_empty() && self.pending.is_empty()).then(|| match self.idle_since_ms {
            0 => last_commit_ms().unwrap_or(0),
            since_ms => since_ms,
        })
    }

    fn is_idle_before(&self, time_ms: i64) -> bool {
        self.idle_since_ms().is_some_and(|since| since < time_ms)
    }

    /// Notes that a client has used it. Only the last use of an empty group matters, so no other is stored.
    pub fn note_use(&mut self, time_ms: i64) {
        if time_ms != 0 && self.is_empty() {
            self.idle_since_ms = time_ms;
            self.changed.insert(Key::Group);
        }
    }

    pub fn check_deletion(&self, delete: Delete) -> Result<(), Refusal> {
        let is_unused = self.is_vacant() || self.is_empty() && !delete.only_vacant;
        let is_idle = |time_ms| self.is_idle_before(time_ms);
        match is_unused && delete.idle_before_ms.is_none_or(is_idle) {
            true => Ok(()),
            false => Err(Refusal::HasMembers),
        }
    }
}

impl State {
    /// The group that a full shard gives up for a new one: the longest idle, but first any without offsets to lose.
    pub fn group_to_evict(&self) -> Option<String> {
        let idle = self
            .groups
            .iter()
            .filter_map(|(name, group)| Some((!group.is_vacant(), group.idle_since_ms()?, name)));
        idle.min().map(|(_, _, name)| name.clone())
    }

    /// The groups that have been idle since before `offsets_ms` if they have offsets, or else since before `vacant_ms`.
    pub fn idle_groups(&self, offsets_ms: i64, vacant_ms: i64) -> Vec<Description> {
        let idle = self.groups.iter().filter(|(_, group)| {
            group.is_idle_before(match group.is_vacant() {
                true => vacant_ms,
                false => offsets_ms,
            })
        });
        idle.filter_map(|(name, _)| self.describe(name)).collect()
    }
}

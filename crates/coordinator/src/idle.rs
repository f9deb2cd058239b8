//! Which groups may be removed because nobody uses them.

use crate::group::{Group, Key};
use crate::wire::{Delete, Refusal};

pub fn is_idle_before(group: &Group, time_ms: i64) -> bool {
    group.idle_since_ms().is_some_and(|since| since < time_ms)
}

/// Notes that a client has used the group. Only the last use of an empty group matters, so no other use is stored.
pub fn note_use(group: &mut Group, time_ms: i64) {
    if time_ms != 0 && group.is_empty() {
        group.idle_since_ms = time_ms;
        group.changed.insert(Key::Group);
    }
}

pub fn check_deletion(group: &Group, delete: Delete) -> Result<(), Refusal> {
    let is_unused = group.is_vacant() || group.is_empty() && !delete.only_vacant;
    let is_idle = |time_ms| is_idle_before(group, time_ms);
    match is_unused && delete.idle_before_ms.is_none_or(is_idle) {
        true => Ok(()),
        false => Err(Refusal::HasMembers),
    }
}

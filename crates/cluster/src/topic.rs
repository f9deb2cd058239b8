//! A topic as the metadata has it, and the rules for its name.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use millrace_record::{Compression, TopicId};
use millrace_replication::GroupPlan;

use crate::ClusterError;
use crate::settings::{DEFAULT_MESSAGE_BYTES, SETTINGS, TimestampLimits, TopicConfig};
use crate::wire::{ReplicaOrigin, Resizes};

const MAX_NAME_CHARACTERS: usize = 249;

/// The one of `names` that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = shortened(name).to_lowercase();
    let scored = names.into_iter().map(|other| {
        (
            strsim::normalized_damerau_levenshtein(&name, &other.to_lowercase()),
            other,
        )
    });
    scored
        .filter(|(score, _)| *score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, other)| other)
}

/// As much of a caller's text as is worth repeating in a message.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_NAME_CHARACTERS + 1)]
}

/// Checks that a topic could have this name.
pub fn check_name(name: &str) -> Result<(), ClusterError> {
    let fault = if let Some(bad) = name
        .chars()
        .find(|&c| !c.is_ascii_alphanumeric() && !"._-".contains(c))
    {
        format!("has {bad:?}")
    } else if name.len() > MAX_NAME_CHARACTERS {
        format!("has {} characters", name.len())
    } else if name.is_empty() {
        "is empty".into()
    } else if name == "." || name == ".." {
        "is reserved".into()
    } else {
        return Ok(());
    };
    Err(ClusterError::Invalid(format!(
        "the topic name {:?} {fault}; use 1 to {MAX_NAME_CHARACTERS} of the characters a-z, A-Z, 0-9, '.', '_' and '-'",
        shortened(name)
    )))
}

/// A topic at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    /// Its id.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// Each partition's Raft group. The last may be [draining](Self::partition_count).
    pub partitions: Vec<GroupPlan>,
    /// Producers with ids below this may have written to an earlier topic of the same name.
    pub former_producers: i64,
    pub(crate) config: TopicConfig,
    pub(crate) layouts: Vec<u32>,
    /// Its new partitions start above this term, which no earlier partition of their name and number has passed.
    pub(crate) base_term: u64,
    pub(crate) replicas: u32,
    pub(crate) replica_origin: ReplicaOrigin,
    /// Its nodes were given by hand.
    pub(crate) is_assigned: bool,
    /// The partitions that a resize is about to add.
    pub(crate) coming: Vec<GroupPlan>,
    pub(crate) resizes: Resizes,
}

impl Topic {
    /// A number that no other topic has had, and that is higher for a later one.
    pub fn serial(&self) -> u64 {
        self.partitions.first().map_or(0, |first| first.id.0)
    }

    /// How many replicas each partition has, or is on its way to.
    pub fn replica_count(&self) -> u32 {
        self.replicas
    }

    /// The main settings, and any other that was given.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_given = |name| self.given_settings().contains_key(name);
        let shown = SETTINGS
            .iter()
            .filter(move |it| it.is_main || is_given(it.name));
        shown.filter_map(|setting| Some((setting.name, self.config.value(setting.name)?)))
    }

    /// The settings that were given.
    pub fn given_settings(&self) -> &BTreeMap<String, String> {
        self.config.given()
    }

    /// The defaults that it has in place of those in [`SETTINGS`].
    pub fn own_defaults(&self) -> &BTreeMap<String, String> {
        self.config.defaults()
    }

    /// Whether its records get the time at which they are stored, in place of their own.
    pub fn stamps_append_time(&self) -> bool {
        self.config.rules().stamps_append_time
    }

    /// The bounds on a new record's timestamp, if there are any.
    pub fn timestamp_limits(&self) -> Option<TimestampLimits> {
        self.config.rules().timestamp_limits
    }

    /// The codec in which its batches are stored, unless that is left to their producers.
    pub fn codec(&self) -> Option<Compression> {
        self.config.rules().codec
    }

    /// How many replicas `min.insync.replicas` asks of a partition, if that is more than a majority of its voters.
    ///
    /// A partition has fewer voters than its topic has replicas after a recovery, until it is refilled.
    pub fn min_copies(&self, plan: &GroupPlan) -> Option<u32> {
        // As in Kafka, a topic cannot ask for more copies than it has replicas.
        let copies = self.config.rules().min_in_sync?.min(self.replicas);
        Some(copies).filter(|&copies| copies as usize > plan.voters / 2 + 1)
    }

    /// The largest batch that it takes.
    pub fn max_message_bytes(&self) -> usize {
        self.config.rules().max_message_bytes
    }

    /// The largest record that it takes, once decompressed. Raising the limit on batches above its default lifts this one.
    pub fn max_record_bytes(&self) -> usize {
        match self.max_message_bytes() {
            ..=DEFAULT_MESSAGE_BYTES => DEFAULT_MESSAGE_BYTES,
            _ => usize::MAX,
        }
    }

    /// Its `max.decompressed.message.bytes`, which is a further limit on each record of a compressed batch.
    pub fn max_decompressed_record_bytes(&self) -> usize {
        self.config.rules().max_decompressed_record_bytes
    }

    /// How long it keeps a record, and how much each partition keeps, where there is a limit.
    pub fn retention(&self) -> (Option<Duration>, Option<u64>) {
        let limit = |name| self.number(name).filter(|_| self.deletes_old_records());
        (
            limit("retention.ms").map(Duration::from_millis),
            limit("retention.bytes"),
        )
    }

    /// Whether its `cleanup.policy` includes `delete`.
    pub fn deletes_old_records(&self) -> bool {
        let policy = self.config.value("cleanup.policy");
        policy.is_some_and(|policy| policy.contains("delete"))
    }

    /// Whether only the newest record of each key need be kept.
    pub fn is_compacted(&self) -> bool {
        self.config.rules().is_compacted
    }

    /// A setting's value, if it is one of this type.
    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.config.number(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_kafkas_rules() {
        for good in ["a", "email.send", "A_b-9", &"x".repeat(249)] {
            assert_eq!(check_name(good), Ok(()));
        }
        for bad in ["", ".", "..", "a b", "a/b", "é", &"x".repeat(250)] {
            assert!(check_name(bad).is_err(), "{bad}");
        }
    }
}

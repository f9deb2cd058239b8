//! One topic's settings.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use millrace_record::{Compression, MAX_BATCH_BYTES};

use super::table::{SETTINGS, Setting};

/// A new topic's `max.message.bytes`. A record of this size fits the 4 MiB that gRPC clients accept by default, even
/// with the most headers, which take more space in gRPC than in a batch.
pub const DEFAULT_MESSAGE_BYTES: usize = 3 << 20;

/// The defaults that a new topic has in place of those in the table, which topics from before level 4 keep.
pub fn new_defaults() -> BTreeMap<String, String> {
    let max_message_bytes = DEFAULT_MESSAGE_BYTES.to_string();
    [("max.message.bytes".into(), max_message_bytes)].into()
}

/// How far a record's timestamp may be from the time at which it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampLimits {
    before_ms: i64,
    after_ms: i64,
}

impl TimestampLimits {
    fn new(before_ms: Option<i64>, after_ms: Option<i64>) -> Option<Self> {
        let [before_ms, after_ms] = [before_ms, after_ms].map(|it| it.unwrap_or(i64::MAX));
        (before_ms.min(after_ms) < i64::MAX).then_some(Self {
            before_ms,
            after_ms,
        })
    }

    /// The timestamps that a write at this time may have. Without a limit on the past they start at `i64::MIN`.
    pub fn around(self, now_ms: i64) -> RangeInclusive<i64> {
        let earliest = match self.before_ms {
            i64::MAX => i64::MIN,
            before_ms => now_ms.saturating_sub(before_ms),
        };
        earliest..=now_ms.saturating_add(self.after_ms)
    }
}

/// The settings that every write looks at, parsed once.
#[derive(Clone, Debug, Default, PartialEq)]
struct WriteRules {
    pub is_compacted: bool,
    pub stamps_append_time: bool,
    pub max_message_bytes: usize,
    pub max_decompressed_record_bytes: usize,
    pub min_in_sync: Option<u32>,
    pub codec: Option<Compression>,
    /// There are none by default, so that a node with a wrong clock refuses no timely record.
    pub timestamp_limits: Option<TimestampLimits>,
}

/// One topic's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    given: BTreeMap<String, String>,
    /// Where they differ from those in the table.
    defaults: BTreeMap<String, String>,
    rules: WriteRules,
}

impl TopicConfig {
    pub(crate) fn new(given: BTreeMap<String, String>, defaults: BTreeMap<String, String>) -> Self {
        let mut config = Self {
            given,
            defaults,
            rules: WriteRules::default(),
        };
        config.rules = config.parse_rules();
        config
    }

    pub(crate) fn alter(&mut self, set: BTreeMap<String, String>, reset: &[String]) {
        self.given.retain(|name, _| !reset.contains(name));
        self.given.extend(set);
        self.rules = self.parse_rules();
    }

    /// The settings that were given.
    pub fn given(&self) -> &BTreeMap<String, String> {
        &self.given
    }

    /// The defaults that the topic has in place of those in [`SETTINGS`].
    pub fn defaults(&self) -> &BTreeMap<String, String> {
        &self.defaults
    }

    pub(crate) fn value(&self, name: &str) -> Option<&str> {
        let own = self.given.get(name).or_else(|| self.defaults.get(name));
        own.map(String::as_str)
            .or_else(|| Setting::find(name)?.default)
    }

    /// A setting's value, if it is one of this type.
    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.value(name)?.parse().ok()
    }

    fn given_number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.given.get(name)?.parse().ok()
    }

    fn parse_rules(&self) -> WriteRules {
        let text = |name| self.value(name).unwrap_or_default();
        let size = |name| self.number::<usize>(name).unwrap_or_default();
        let stamps_append_time = text("message.timestamp.type") == "LogAppendTime";
        // Kafka 3 has one setting for both directions, which the other two override.
        let either_way = self.given_number("message.timestamp.difference.max.ms");
        let limit = |name| self.given_number(name).or(either_way);
        let before = limit("message.timestamp.before.max.ms");
        let after = limit("message.timestamp.after.max.ms");
        WriteRules {
            is_compacted: text("cleanup.policy").contains("compact"),
            stamps_append_time,
            max_message_bytes: size("max.message.bytes").min(MAX_BATCH_BYTES),
            max_decompressed_record_bytes: size("max.decompressed.message.bytes"),
            min_in_sync: self.given_number("min.insync.replicas"),
            codec: match text("compression.type") {
                "uncompressed" => Some(Compression::None),
                codec => codec.parse().ok(),
            },
            timestamp_limits: TimestampLimits::new(before, after).filter(|_| !stamps_append_time),
        }
    }

    /// The main settings, and any other that was given.
    pub fn shown(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_given = |name| self.given.contains_key(name);
        let shown = SETTINGS
            .iter()
            .filter(move |it| it.is_main || is_given(it.name));
        shown.filter_map(|setting| Some((setting.name, self.value(setting.name)?)))
    }

    /// Whether the topic's records get the time at which they are stored, in place of their own.
    pub fn stamps_append_time(&self) -> bool {
        self.rules.stamps_append_time
    }

    /// The bounds on a new record's timestamp, if there are any.
    pub fn timestamp_limits(&self) -> Option<TimestampLimits> {
        self.rules.timestamp_limits
    }

    /// The codec in which the topic's batches are stored, unless that is left to their producers.
    pub fn codec(&self) -> Option<Compression> {
        self.rules.codec
    }

    /// The largest batch that the topic takes.
    pub fn max_message_bytes(&self) -> usize {
        self.rules.max_message_bytes
    }

    /// The largest record that the topic takes, once decompressed. Raising the limit on batches above its default lifts
    /// this one.
    pub fn max_record_bytes(&self) -> usize {
        match self.max_message_bytes() {
            ..=DEFAULT_MESSAGE_BYTES => DEFAULT_MESSAGE_BYTES,
            _ => usize::MAX,
        }
    }

    /// The topic's `max.decompressed.message.bytes`, which is a further limit on each record of a compressed batch.
    pub fn max_decompressed_record_bytes(&self) -> usize {
        self.rules.max_decompressed_record_bytes
    }

    /// How long the topic keeps a record, and how much each partition keeps, where there is a limit.
    pub fn retention(&self) -> (Option<Duration>, Option<u64>) {
        let limit = |name| self.number(name).filter(|_| self.deletes_old_records());
        let age = limit("retention.ms").map(Duration::from_millis);
        (age, limit("retention.bytes"))
    }

    /// Whether the topic's `cleanup.policy` includes `delete`.
    pub fn deletes_old_records(&self) -> bool {
        let policy = self.value("cleanup.policy");
        policy.is_some_and(|policy| policy.contains("delete"))
    }

    /// Whether only the newest record of each key need be kept.
    pub fn is_compacted(&self) -> bool {
        self.rules.is_compacted
    }

    /// The topic's `min.insync.replicas`, if that was given.
    pub(crate) fn min_in_sync(&self) -> Option<u32> {
        self.rules.min_in_sync
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(given: &[(&str, &str)]) -> WriteRules {
        let given = given
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        TopicConfig::new(given.collect(), new_defaults()).rules
    }

    /// The timestamps that a write at the time 100 may have.
    fn window(given: &[(&str, &str)]) -> Option<RangeInclusive<i64>> {
        rules(given).timestamp_limits.map(|it| it.around(100))
    }

    #[test]
    fn timestamps_are_bounded_only_as_given_and_unless_the_node_sets_the_time() {
        let both = ("message.timestamp.difference.max.ms", "10");
        let after = ("message.timestamp.after.max.ms", "5");
        assert_eq!(window(&[]), None);
        assert_eq!(window(&[both]), Some(90..=110));
        assert_eq!(window(&[both, after]), Some(90..=105));
        let stamped = ("message.timestamp.type", "LogAppendTime");
        assert_eq!(window(&[both, stamped]), None);
    }

    #[test]
    fn no_setting_lifts_the_limit_on_a_batch() {
        let largest = rules(&[("max.message.bytes", "2147483647")]);
        assert_eq!(largest.max_message_bytes, MAX_BATCH_BYTES);
    }
}

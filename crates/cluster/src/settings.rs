//! A topic's settings: which there are, and the values that they take.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use crate::ClusterError;
use crate::topic::{nearest, shortened};

pub struct Setting {
    pub name: &'static str,
    /// Missing if it changes nothing, and then it is shown only where it was given.
    pub default: Option<&'static str>,
    expected: &'static str,
    /// Gives a value in Kafka's units.
    read: fn(&str) -> Option<String>,
}

/// A new topic's `max.message.bytes`. A record of this size fits the 4 MiB that gRPC clients accept by default, even
/// with the most headers, which take more room there than in a batch.
pub const DEFAULT_MESSAGE_BYTES: usize = 3 << 20;

/// The defaults that a new topic has in place of those in [`SETTINGS`], which topics from before level 4 keep.
pub fn new_defaults() -> BTreeMap<String, String> {
    [(
        "max.message.bytes".into(),
        DEFAULT_MESSAGE_BYTES.to_string(),
    )]
    .into()
}

pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "cleanup.policy",
        default: Some("delete"),
        expected: "delete, compact or compact,delete",
        read: |text| match &*text.replace(' ', "") {
            policy @ ("delete" | "compact") => Some(policy.into()),
            "compact,delete" | "delete,compact" => Some("compact,delete".into()),
            _ => None,
        },
    },
    time_setting("delete.retention.ms", "86400000"),
    time_setting("max.compaction.lag.ms", "9223372036854775807"),
    Setting {
        name: "max.message.bytes",
        default: Some("8388608"),
        expected: "a size from 64 bytes to 1GiB",
        read: |text| {
            size(text)
                .filter(|bytes| (64..=1 << 30).contains(bytes))
                .map(|bytes| bytes.to_string())
        },
    },
    Setting {
        name: "message.timestamp.type",
        default: Some("CreateTime"),
        expected: "CreateTime or LogAppendTime",
        read: |text| one_of(text, &["CreateTime", "LogAppendTime"]),
    },
    Setting {
        name: "min.cleanable.dirty.ratio",
        default: Some("0.5"),
        expected: "a number from 0 to 1",
        read: |text| {
            let ratio = text
                .parse::<f64>()
                .ok()
                .filter(|it| (0.0..=1.0).contains(it));
            ratio.map(|ratio| ratio.to_string())
        },
    },
    time_setting("min.compaction.lag.ms", "0"),
    Setting {
        name: "retention.bytes",
        default: Some("-1"),
        expected: "a size such as 10GiB, or -1 for no limit",
        read: |text| limit(text, size),
    },
    Setting {
        name: "retention.ms",
        default: Some("604800000"),
        expected: "milliseconds, a duration such as 7d, or -1 for no limit",
        read: |text| limit(text, time),
    },
    // Millrace does these already.
    idle(
        "compression.type",
        "producer, because batches are stored as they were sent",
        |text| one_of(text, &["producer"]),
    ),
    idle("flush.messages", NUMBER, number),
    idle("flush.ms", NUMBER, number),
    idle("min.insync.replicas", NUMBER, number),
    idle(
        "remote.storage.enable",
        "false, because there is no remote storage",
        |text| one_of(text, &["false"]),
    ),
    idle(
        "unclean.leader.election.enable",
        "false, because a replica that lacks records never leads",
        |text| one_of(text, &["false"]),
    ),
    // These are about Kafka's files.
    idle("file.delete.delay.ms", NUMBER, number),
    idle("index.interval.bytes", NUMBER, number),
    idle("preallocate", "true or false", |text| {
        one_of(text, &["true", "false"])
    }),
    idle("segment.bytes", NUMBER, number),
    idle("segment.index.bytes", NUMBER, number),
    idle("segment.jitter.ms", NUMBER, number),
    idle("segment.ms", NUMBER, number),
];

const NUMBER: &str = "a whole number from 0 up";

/// A setting of Kafka's that is accepted and changes nothing.
const fn idle(
    name: &'static str,
    expected: &'static str,
    read: fn(&str) -> Option<String>,
) -> Setting {
    Setting {
        name,
        default: None,
        expected,
        read,
    }
}

const fn time_setting(name: &'static str, default: &'static str) -> Setting {
    Setting {
        name,
        default: Some(default),
        expected: "milliseconds, or a duration such as 1h",
        read: |text| limit(text, time).filter(|value| value != "-1"),
    }
}

fn time(text: &str) -> Option<i64> {
    humantime::parse_duration(text)
        .ok()?
        .as_millis()
        .try_into()
        .ok()
}

fn one_of(text: &str, choices: &[&str]) -> Option<String> {
    let choice = choices
        .iter()
        .find(|choice| choice.eq_ignore_ascii_case(text));
    choice.map(ToString::to_string)
}

fn number(text: &str) -> Option<String> {
    let number = text.parse::<i64>().ok().filter(|&number| number >= 0);
    number.map(|number| number.to_string())
}

fn size(text: &str) -> Option<i64> {
    text.parse::<ByteSize>().ok()?.as_u64().try_into().ok()
}

fn limit(text: &str, with_unit: fn(&str) -> Option<i64>) -> Option<String> {
    let value = text.parse().ok().or_else(|| with_unit(text));
    value
        .filter(|&value| value >= -1)
        .map(|value| value.to_string())
}

fn setting(name: &str) -> Result<&'static Setting, ClusterError> {
    SETTINGS
        .iter()
        .find(|setting| setting.name.eq_ignore_ascii_case(name.trim()))
        .ok_or_else(|| {
            let active = SETTINGS.iter().filter(|setting| setting.default.is_some());
            let active: Vec<_> = active.map(|setting| setting.name).collect();
            let advice = nearest(name, SETTINGS.iter().map(|setting| setting.name)).map_or_else(
                || format!("leave it out: Millrace has {}", active.join(", ")),
                |name| format!("did you mean {name:?}?"),
            );
            ClusterError::Invalid(format!(
                "there is no topic setting {:?}; {advice}",
                shortened(name)
            ))
        })
}

/// A setting's name as Kafka writes it.
pub fn setting_name(name: &str) -> Result<String, ClusterError> {
    Ok(setting(name)?.name.into())
}

/// Checks settings as people write them, and gives them Kafka's names and units.
pub fn read_settings(
    given: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>, ClusterError> {
    let mut settings = BTreeMap::new();
    for (name, text) in given {
        let Setting {
            name,
            expected,
            read,
            ..
        } = setting(name)?;
        let value = read(text.trim()).ok_or_else(|| {
            ClusterError::Invalid(format!(
                "{name} cannot be {:?}; give {expected}",
                shortened(text)
            ))
        })?;
        if settings.insert((*name).into(), value).is_some() {
            return Err(ClusterError::Invalid(format!(
                "{name} is given twice; give it once"
            )));
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, text: &str) -> Result<String, String> {
        let settings = read_settings(&[(name.into(), text.into())].into());
        settings
            .map(|settings| settings.into_values().collect())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn settings_are_stored_in_kafkas_units() {
        assert_eq!(read("retention.ms", "7d").unwrap(), "604800000");
        assert_eq!(read("Retention.MS", " -1 ").unwrap(), "-1");
        assert_eq!(read("retention.bytes", "1 GB").unwrap(), "1000000000");
        assert_eq!(read("max.message.bytes", "64MiB").unwrap(), "67108864");
        assert_eq!(
            read("cleanup.policy", "delete, compact").unwrap(),
            "compact,delete"
        );
    }

    #[test]
    fn a_bad_setting_is_named_with_its_fix() {
        assert!(
            read("retension.ms", "1")
                .unwrap_err()
                .ends_with("did you mean \"retention.ms\"?")
        );
        for (name, text) in [
            ("retention.ms", "-2"),
            ("retention.ms", "soon"),
            ("compression.type", "gzip"),
            ("unclean.leader.election.enable", "true"),
            ("retention.bytes", "-5 GB"),
            ("max.message.bytes", "2GiB"),
        ] {
            assert!(
                read(name, text)
                    .unwrap_err()
                    .starts_with(&format!("{name} cannot be"))
            );
        }
    }
}

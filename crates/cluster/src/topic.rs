//! A topic as the metadata has it, and the rules for its name and settings.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use millrace_record::TopicId;
use millrace_replication::GroupPlan;

use crate::ClusterError;

const MAX_NAME_CHARACTERS: usize = 249;

struct Setting {
    name: &'static str,
    default: &'static str,
    expected: &'static str,
    /// Gives a value in Kafka's units.
    read: fn(&str) -> Option<String>,
}

const SETTINGS: [Setting; 4] = [
    Setting {
        name: "cleanup.policy",
        default: "delete",
        expected: "delete, compact or compact,delete",
        read: |text| match &*text.replace(' ', "") {
            policy @ ("delete" | "compact") => Some(policy.into()),
            "compact,delete" | "delete,compact" => Some("compact,delete".into()),
            _ => None,
        },
    },
    Setting {
        name: "max.message.bytes",
        default: "8388608",
        expected: "a size from 64 bytes to 1GiB",
        read: |text| {
            size(text)
                .filter(|bytes| (64..=1 << 30).contains(bytes))
                .map(|bytes| bytes.to_string())
        },
    },
    Setting {
        name: "retention.bytes",
        default: "-1",
        expected: "a size such as 10GiB, or -1 for no limit",
        read: |text| limit(text, size),
    },
    Setting {
        name: "retention.ms",
        default: "604800000",
        expected: "milliseconds, a duration such as 7d, or -1 for no limit",
        read: |text| {
            limit(text, |text| {
                humantime::parse_duration(text)
                    .ok()?
                    .as_millis()
                    .try_into()
                    .ok()
            })
        },
    },
];

fn size(text: &str) -> Option<i64> {
    text.parse::<ByteSize>().ok()?.as_u64().try_into().ok()
}

fn limit(text: &str, with_unit: fn(&str) -> Option<i64>) -> Option<String> {
    let value = text.parse().ok().or_else(|| with_unit(text));
    value
        .filter(|&value| value >= -1)
        .map(|value| value.to_string())
}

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
fn shortened(text: &str) -> &str {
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

fn setting(name: &str) -> Result<&'static Setting, ClusterError> {
    SETTINGS
        .iter()
        .find(|setting| setting.name.eq_ignore_ascii_case(name.trim()))
        .ok_or_else(|| {
            let names = SETTINGS.map(|setting| setting.name);
            let advice = nearest(name, names).map_or_else(
                || format!("there are {}", names.join(", ")),
                |name| format!("did you mean {name:?}?"),
            );
            ClusterError::Invalid(format!(
                "there is no topic setting {:?}; {advice}",
                shortened(name)
            ))
        })
}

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

/// A topic at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    /// Its id.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// Each partition's Raft group.
    pub partitions: Vec<GroupPlan>,
    pub(crate) config: BTreeMap<String, String>,
    pub(crate) layouts: Vec<u32>,
}

impl Topic {
    /// A number that no other topic has had, and that is higher for a later one.
    pub fn serial(&self) -> u64 {
        self.partitions.first().map_or(0, |first| first.id.0)
    }

    /// 1 when created, and one more after each resize.
    pub fn layout_epoch(&self) -> u32 {
        self.layouts.len() as u32
    }

    /// How many partitions it had in a layout epoch, if it has reached that.
    pub fn partitions_in(&self, layout_epoch: u32) -> Option<u32> {
        self.layouts
            .get(layout_epoch.checked_sub(1)? as usize)
            .copied()
    }

    /// How many replicas each partition has.
    pub fn replica_count(&self) -> u32 {
        self.partitions
            .first()
            .map_or(0, |plan| plan.members.len() as u32)
    }

    /// Every setting, defaults included.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        SETTINGS.iter().map(|setting| {
            (
                setting.name,
                self.config
                    .get(setting.name)
                    .map_or(setting.default, String::as_str),
            )
        })
    }

    /// The largest batch that it takes.
    pub fn max_message_bytes(&self) -> usize {
        let value = self
            .settings()
            .find(|(name, _)| *name == "max.message.bytes");
        value
            .and_then(|(_, value)| value.parse().ok())
            .unwrap_or_default()
    }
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

//! Topic settings. `table` lists them, `kind` checks their values, and `config` holds those of one topic.

mod config;
mod kind;
mod table;

use std::collections::BTreeMap;

use millrace_error::Error;

pub use self::config::{TimestampLimits, TopicConfig, new_defaults};
pub use self::kind::SettingKind;
use self::kind::{Unit, unit};
pub use self::table::{SETTINGS, Setting};
use crate::names::{nearest, shortened};

/// Only a list of replicas comes near this size.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

impl Setting {
    /// The setting with exactly this name, or an error that suggests the nearest.
    pub fn named(name: &str) -> Result<&'static Self, Error> {
        Self::find(name).ok_or_else(|| {
            let main = SETTINGS.iter().filter(|setting| setting.is_main);
            let main = Vec::from_iter(main.map(|setting| setting.name));
            // Kafka's brokers have many of these settings with `log.` in front.
            let meant = name.strip_prefix("log.").unwrap_or(name);
            let advice = nearest(meant, SETTINGS.iter().map(|setting| setting.name)).map_or_else(
                || format!("leave it out: the main ones are {}", main.join(", ")),
                |name| format!("did you mean {name:?}?"),
            );
            let name = shortened(name);
            Error::invalid(format!("there is no topic setting {name:?}; {advice}"))
        })
    }

    /// Checks a value as Kafka does, and gives it in the form in which it is stored.
    pub fn parse(&self, text: &str) -> Result<String, Error> {
        if text.len() > MAX_VALUE_BYTES {
            return Err(self.refusal(text, &format!("up to {MAX_VALUE_BYTES} bytes")));
        }
        let value = self.kind.parse(text);
        value.ok_or_else(|| self.refusal(text, &self.kind.expected()))
    }

    /// Takes whatever [`parse`](Self::parse) does, and units too.
    fn read(&self, text: &str) -> Result<String, Error> {
        self.parse(text).or_else(|refusal| {
            let translated = self.kind.translate(self.name, text);
            let value = translated.and_then(|text| self.kind.parse(&text));
            value.ok_or_else(|| {
                let example = match unit(self.name) {
                    Some(Unit::Milliseconds) => "a duration such as 7d",
                    Some(Unit::Bytes) => "a size such as 64MiB",
                    None => return refusal,
                };
                self.refusal(text, &format!("{example}, or {}", self.kind.expected()))
            })
        })
    }

    fn refusal(&self, text: &str, expected: &str) -> Error {
        let name = self.name;
        let text = shortened(text);
        Error::invalid(format!("{name} cannot be {text:?}; give {expected}"))
    }
}

fn in_any_case(name: &str) -> Result<&'static Setting, Error> {
    Setting::named(&shortened(name.trim()).to_ascii_lowercase())
}

/// A setting's name as Kafka writes it.
pub fn setting_name(name: &str) -> Result<String, Error> {
    Ok(in_any_case(name)?.name.into())
}

/// Checks settings as people write them, and gives them Kafka's names and units.
pub fn read_settings(given: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Error> {
    let mut settings = BTreeMap::new();
    for (name, text) in given {
        let setting = in_any_case(name)?;
        let name = setting.name;
        if settings.insert(name.into(), setting.read(text)?).is_some() {
            return Err(Error::invalid(format!(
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
        for (name, text, stored) in [
            ("retention.ms", "7d", "604800000"),
            ("Retention.MS", " -1 ", "-1"),
            ("retention.bytes", "1 GB", "1000000000"),
            ("max.message.bytes", "64MiB", "67108864"),
            ("cleanup.policy", "delete, compact", "delete,compact"),
            ("message.timestamp.type", "logappendtime", "LogAppendTime"),
            ("max.compaction.lag.ms", "0", "1"),
            ("message.format.version", "3.0-IV1", "3.0-IV1"),
        ] {
            assert_eq!(read(name, text).as_deref(), Ok(stored), "{name}");
        }
    }

    #[test]
    fn every_default_is_a_value_that_reads_back_unchanged() {
        for setting in SETTINGS {
            if let Some(default) = setting.default {
                assert_eq!(read(setting.name, default).as_deref(), Ok(default));
            }
        }
    }

    #[test]
    fn a_bad_setting_is_named_with_its_fix() {
        for name in ["retension.ms", "log.retention.ms"] {
            let message = read(name, "1").unwrap_err();
            assert!(
                message.ends_with("did you mean \"retention.ms\"?"),
                "{message}"
            );
        }
        for (name, text) in [
            ("retention.ms", "-2"),
            ("retention.ms", "soon"),
            ("compression.type", "brotli"),
            ("remote.storage.enable", "true"),
            ("retention.bytes", "-5 GB"),
            ("max.message.bytes", "2GiB"),
            ("leader.replication.throttled.replicas", "*,0:1"),
        ] {
            let message = read(name, text).unwrap_err();
            assert!(message.starts_with(&format!("{name} cannot be")));
        }
    }
}

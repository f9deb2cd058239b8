//! Gathers settings from a file, the environment and the command line, under one name each.
//!
//! Letter case does not matter in a name, nor whether its words are joined by `.`, `-` or `_`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use bytesize::{KIB, TIB};
use millrace_cluster::nearest;
use toml::Value;

use crate::BadSetting;
use crate::values;

type Name = &'static str;
type Bounds = RangeInclusive<u64>;

struct Given {
    text: String,
    /// The name as it was written, and where.
    origin: String,
}

/// Settings as text. Those added later win.
#[derive(Default)]
pub struct Sources {
    given: BTreeMap<String, Given>,
    /// The names that have been asked for.
    known: Vec<Name>,
}

impl Sources {
    /// Adds the settings of a TOML file.
    pub fn add_file(&mut self, path: &Path) -> Result<(), BadSetting> {
        let file = path.display();
        let text = millrace_security::read_text(path).map_err(|cause| {
            BadSetting(format!(
                "cannot read {file}: {cause}; --config takes a TOML file in UTF-8"
            ))
        })?;
        let table = text.parse::<toml::Table>().map_err(|cause| {
            BadSetting(format!(
                "{file} is not TOML; write lines such as listen = \"127.0.0.1:7400\"\n{cause}"
            ))
        })?;
        let mut settings = Vec::new();
        for (name, value) in table {
            flatten(name, value, &mut settings);
        }
        let with_origin = |(name, text)| (format!("{name} in {file}"), name, text);
        self.add(settings.into_iter().map(with_origin))
    }

    /// Adds the variables that begin with `MILLRACE_`.
    pub fn add_environment(
        &mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(), BadSetting> {
        let mut settings = Vec::new();
        for (variable, text) in variables {
            if let Some(variable) = variable.to_str().filter(|it| !is_service_link(it, &text))
                && let Some(name) = variable.strip_prefix("MILLRACE_")
            {
                let text = text.into_string().map_err(|_| {
                    BadSetting(format!("{variable} is not UTF-8 text; set it again"))
                })?;
                settings.push((variable.to_owned(), name.to_owned(), text));
            }
        }
        self.add(settings)
    }

    /// Adds one setting.
    pub fn add_setting(&mut self, name: &str, text: &str) -> Result<(), BadSetting> {
        self.add([(name.into(), name.into(), text.into())])
    }

    /// Whether a setting has been added. `name` is in lower case, with dots.
    pub fn has(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    /// Adds the `KEY=VALUE` of each `--set`.
    pub fn add_assignments(&mut self, assignments: &[String]) -> Result<(), BadSetting> {
        for assignment in assignments {
            let (name, text) = assignment.split_once('=').ok_or_else(|| {
                BadSetting(format!("--set {assignment} has no value; write KEY=VALUE"))
            })?;
            self.add([(format!("--set {name}"), name.into(), text.into())])?;
        }
        Ok(())
    }

    /// Adds the flags that were given. Each is named like its setting.
    pub fn add_flags<const N: usize>(
        &mut self,
        flags: [(&str, Option<String>); N],
    ) -> Result<(), BadSetting> {
        self.add(flags.into_iter().filter_map(|(flag, text)| {
            Some((flag.into(), flag.trim_start_matches('-').into(), text?))
        }))
    }

    /// Adds one source's settings: each with its origin, its name and its text.
    fn add(
        &mut self,
        settings: impl IntoIterator<Item = (String, String, String)>,
    ) -> Result<(), BadSetting> {
        let mut layer = BTreeMap::new();
        for (origin, name, text) in settings {
            let name = name.trim().to_lowercase().replace(['-', '_'], ".");
            if let Some(Given { origin: first, .. }) = layer.get(&name) {
                let fault = format!("{first} and {origin} are the same setting; keep one");
                return Err(BadSetting(fault));
            }
            layer.insert(name, Given { text, origin });
        }
        self.given.append(&mut layer);
        Ok(())
    }

    /// Takes a setting, if it was given. `read` says what to give instead when it refuses the text.
    pub(crate) fn take<T>(
        &mut self,
        name: Name,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, BadSetting> {
        self.known.push(name);
        let read = |Given { text, origin }| {
            read(text.trim())
                .map_err(|advice| BadSetting(format!("{origin} cannot be {text:?}; {advice}")))
        };
        self.given.remove(name).map(read).transpose()
    }

    pub(crate) fn switch(&mut self, name: Name, default: bool) -> Result<bool, BadSetting> {
        Ok(self.take(name, values::switch)?.unwrap_or(default))
    }

    pub(crate) fn count(&mut self, name: Name, default: u32) -> Result<u32, BadSetting> {
        Ok(self.take(name, values::count)?.unwrap_or(default))
    }

    pub(crate) fn size(
        &mut self,
        name: Name,
        bytes: Bounds,
        default: usize,
    ) -> Result<usize, BadSetting> {
        Ok(self.take(name, values::size(bytes))?.unwrap_or(default))
    }

    /// Takes a number of bytes per second.
    pub(crate) fn rate(&mut self, name: Name, default: usize) -> Result<u64, BadSetting> {
        Ok(self.size(name, KIB..=TIB, default)? as u64)
    }

    pub(crate) fn time(
        &mut self,
        name: Name,
        ms: Bounds,
        default: Duration,
    ) -> Result<Duration, BadSetting> {
        Ok(self.take(name, values::time(ms))?.unwrap_or(default))
    }

    /// Refuses whatever has not been taken.
    pub(crate) fn finish(self) -> Result<(), BadSetting> {
        let Some((name, Given { origin, .. })) = self.given.first_key_value() else {
            return Ok(());
        };
        let advice = nearest(name, self.known)
            .map_or("docs/configuration.md lists them".into(), |name| {
                format!("did you mean {name:?}?")
            });
        Err(BadSetting(format!("{origin} is not a setting; {advice}")))
    }
}

/// Whether Kubernetes has set a variable to tell of a Service, such as `millrace` or `millrace-kafka`.
///
/// No setting has a name of these forms. `MILLRACE_PORT=7400` is a person's mistake, and the value tells it apart.
fn is_service_link(variable: &str, value: &OsStr) -> bool {
    let is_port = |number: &str, protocol: &str| {
        number.parse::<u16>().is_ok() && ["TCP", "UDP", "SCTP"].contains(&protocol)
    };
    match Vec::from_iter(variable.split('_'))[..] {
        [.., "SERVICE", "HOST" | "PORT"] => true,
        [.., "PORT", number, protocol]
        | [.., "PORT", number, protocol, "PROTO" | "PORT" | "ADDR"]
            if is_port(number, protocol) =>
        {
            true
        }
        [.., "PORT"] if value.to_string_lossy().contains("://") => true,
        _ => variable.contains("_SERVICE_PORT_"),
    }
}

/// TOML reads `a.b = 1` as a table within a table. Its parser bounds how deep they go.
fn flatten(name: String, value: Value, settings: &mut Vec<(String, String)>) {
    match value {
        Value::Table(table) => table
            .into_iter()
            .for_each(|(inner, value)| flatten(format!("{name}.{inner}"), value, settings)),
        value => settings.push((name, text(value))),
    }
}

fn text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

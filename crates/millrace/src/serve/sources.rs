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

use super::values;
use crate::client_args;
use crate::usage::Usage;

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
    pub fn add_file(&mut self, path: &Path) -> Result<(), Usage> {
        let file = path.display();
        let text = millrace_security::read_text(path).map_err(|cause| {
            Usage(format!(
                "cannot read {file}: {cause}; --config takes a TOML file in UTF-8"
            ))
        })?;
        let table = text.parse::<toml::Table>().map_err(|cause| {
            Usage(format!(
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

    pub fn add_environment(
        &mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(), Usage> {
        let mut settings = Vec::new();
        for (variable, text) in variables {
            if let Some(variable) = variable.to_str().filter(|variable| {
                *variable != "MILLRACE_CONFIG"
                    && !client_args::VARIABLES.contains(variable)
                    && !is_service_link(variable, &text)
            }) && let Some(name) = variable.strip_prefix("MILLRACE_")
            {
                let text = text
                    .into_string()
                    .map_err(|_| Usage(format!("{variable} is not UTF-8 text; set it again")))?;
                settings.push((variable.to_owned(), name.to_owned(), text));
            }
        }
        self.add(settings)
    }

    pub fn add_assignments(&mut self, assignments: &[String]) -> Result<(), Usage> {
        for assignment in assignments {
            let (name, text) = assignment.split_once('=').ok_or_else(|| {
                Usage(format!("--set {assignment} has no value; write KEY=VALUE"))
            })?;
            self.add([(format!("--set {name}"), name.into(), text.into())])?;
        }
        Ok(())
    }

    pub fn add_flags<const N: usize>(
        &mut self,
        flags: [(&str, Option<String>); N],
    ) -> Result<(), Usage> {
        self.add(flags.into_iter().filter_map(|(flag, text)| {
            Some((flag.into(), flag.trim_start_matches('-').into(), text?))
        }))
    }

    /// Adds one source's settings: each with its origin, its name and its text.
    fn add(
        &mut self,
        settings: impl IntoIterator<Item = (String, String, String)>,
    ) -> Result<(), Usage> {
        let mut layer = BTreeMap::new();
        for (origin, name, text) in settings {
            let name = name.trim().to_lowercase().replace(['-', '_'], ".");
            if let Some(Given { origin: first, .. }) = layer.get(&name) {
                let fault = format!("{first} and {origin} are the same setting; keep one");
                return Err(Usage(fault));
            }
            layer.insert(name, Given { text, origin });
        }
        self.given.append(&mut layer);
        Ok(())
    }

    /// Takes a setting, if it was given. `read` says what to give instead when it refuses the text.
    pub fn take<T>(
        &mut self,
        name: Name,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Usage> {
        self.known.push(name);
        let read = |Given { text, origin }| {
            read(text.trim())
                .map_err(|advice| Usage(format!("{origin} cannot be {text:?}; {advice}")))
        };
        self.given.remove(name).map(read).transpose()
    }

    pub fn switch(&mut self, name: Name, default: bool) -> Result<bool, Usage> {
        Ok(self.take(name, values::switch)?.unwrap_or(default))
    }

    pub fn count(&mut self, name: Name, default: u32) -> Result<u32, Usage> {
        Ok(self.take(name, values::count)?.unwrap_or(default))
    }

    pub fn size(&mut self, name: Name, bytes: Bounds, default: usize) -> Result<usize, Usage> {
        Ok(self.take(name, values::size(bytes))?.unwrap_or(default))
    }

    /// Takes a number of bytes per second.
    pub fn rate(&mut self, name: Name, default: usize) -> Result<u64, Usage> {
        Ok(self.size(name, KIB..=TIB, default)? as u64)
    }

    pub fn time(&mut self, name: Name, ms: Bounds, default: Duration) -> Result<Duration, Usage> {
        Ok(self.take(name, values::time(ms))?.unwrap_or(default))
    }

    /// Refuses whatever has not been taken.
    pub fn finish(self) -> Result<(), Usage> {
        let Some((name, Given { origin, .. })) = self.given.first_key_value() else {
            return Ok(());
        };
        let advice = nearest(name, self.known)
            .map_or("docs/configuration.md lists them".into(), |name| {
                format!("did you mean {name:?}?")
            });
        Err(Usage(format!("{origin} is not a setting; {advice}")))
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

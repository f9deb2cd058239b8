//! Changes topics' settings. Names and values are taken only as Kafka writes them.

use std::collections::{BTreeMap, HashSet};

use kafka_protocol::ResponseError::{InvalidConfig, InvalidRequest, InvalidTopicException};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use millrace_broker::{Resource, Right, Setting, check_name};

use super::entry::ValueType;
use super::{TOPIC, check_kind};
use crate::call::{Call, Named, latest_topic};
use crate::codes::{Refused, fields};
use crate::entries::{for_all, named_twice, repeated};
use crate::fault::Fault;

/// Operations on a setting.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

const LAGS: [&str; 2] = ["min.compaction.lag.ms", "max.compaction.lag.ms"];

type Settings = BTreeMap<String, String>;

/// What a request asks of one resource.
struct Alteration<'a> {
    kind: i8,
    name: &'a str,
    /// Each setting's name, an operation, and its value.
    changes: Vec<(&'a str, i8, Option<&'a str>)>,
    /// Whether the settings that are not named go back to their defaults.
    replaces: bool,
}

fn invalid(error: impl Into<millrace_broker::Error>) -> Refused {
    Refused::of_admin(error, InvalidConfig)
}

/// Checks new settings against each other and against the `kept` ones, and returns them in their stored form.
pub fn checked<'a>(
    given: impl IntoIterator<Item = (&'a str, &'a str)>,
    kept: &Settings,
) -> Result<Settings, Refused> {
    let mut settings = Settings::new();
    for (name, text) in given {
        let value = Setting::named(name).and_then(|setting| setting.parse(text));
        settings.insert(name.into(), value.map_err(invalid)?);
    }
    let lag = |name| settings.get(name).or(kept.get(name))?.parse::<i64>().ok();
    if let [Some(least), Some(most)] = LAGS.map(lag)
        && least > most
        && LAGS.iter().any(|&name| settings.contains_key(name))
    {
        let [min, max] = LAGS;
        let message = format!("{min} is {least}, above the {most} of {max}; lower the first");
        return Err(Refused::new(InvalidConfig, message));
    }
    Ok(settings)
}

/// A list after `items` have been appended to it or subtracted from it.
fn edited(name: &str, given: &Settings, operation: i8, items: &str) -> Result<String, Refused> {
    let setting = Setting::named(name).map_err(invalid)?;
    if !matches!(setting.kind.into(), ValueType::List) {
        let message = format!("{name} is not a list; set it or delete it instead");
        return Err(Refused::new(InvalidConfig, message));
    }
    let present = given.get(name).map(String::as_str).or(setting.default);
    let present = present.unwrap_or_default().split(',');
    let mut list = Vec::from_iter(present.filter(|item| !item.is_empty()));
    match operation {
        APPEND => list.extend(items.split(',')),
        _ => {
            let removed: HashSet<_> = items.split(',').map(str::trim).collect();
            list.retain(|item| !removed.contains(item));
        }
    }
    Ok(list.join(","))
}

impl Alteration<'_> {
    /// Refuses what is wrong whoever asks, and whatever the resource has now.
    fn check_form(&self) -> Result<(), Refused> {
        let twice = repeated(self.changes.iter().map(|&(name, ..)| name));
        let is_malformed = |&(_, operation, value): &(&str, i8, Option<&str>)| match operation {
            DELETE => false,
            SET | APPEND | SUBTRACT => value.is_none(),
            _ => true,
        };
        check_kind(self.kind)?;
        let fault = if !twice.is_empty() {
            "a setting is named twice; name each once"
        } else if self.changes.iter().any(is_malformed) {
            "a setting has no value, or an unknown operation; to reset one, delete it"
        } else if self.kind != TOPIC {
            "only a topic's settings can be changed here; a node's are in its own configuration"
        } else if self.name.is_empty() {
            "no topic is named; name one"
        } else {
            return Ok(());
        };
        Err(Refused::new(InvalidRequest, fault))
    }

    /// The settings to set and those to reset, for a topic that has been `given` these.
    fn effect(&self, given: &Settings) -> Result<(Settings, Vec<String>), Refused> {
        let mut kept = match self.replaces {
            true => Settings::new(),
            false => given.clone(),
        };
        let mut values = Vec::new();
        for &(name, operation, value) in &self.changes {
            let value = value.unwrap_or_default();
            match operation {
                SET => values.push((name, value.to_owned())),
                DELETE => _ = kept.remove(name),
                _ => values.push((name, edited(name, given, operation, value)?)),
            }
        }
        let values = values.iter().map(|(name, value)| (*name, value.as_str()));
        let set = checked(values, &kept)?;
        let deleted = self.changes.iter().filter(|change| change.1 == DELETE);
        let replaced = given.keys().filter(|_| self.replaces).map(String::as_str);
        // MirrorMaker resets every setting that its source has, whichever release the source runs.
        let reset = (deleted.map(|change| change.0).chain(replaced))
            .filter(|&name| Setting::find(name).is_some() && !set.contains_key(name));
        let reset = reset.map(Into::into).collect();
        Ok((set, reset))
    }
}

pub async fn alter_configs(
    call: &Call,
    request: AlterConfigsRequest,
) -> Result<AlterConfigsResponse, Fault> {
    let alterations = Vec::from_iter(request.resources.iter().map(|asked| {
        let changes = asked.configs.iter();
        Alteration {
            kind: asked.resource_type,
            name: &asked.resource_name,
            changes: Vec::from_iter(changes.map(|it| (&*it.name, SET, it.value.as_deref()))),
            replaces: true,
        }
    }));
    let outcomes = alter_all(call, alterations, request.validate_only).await;
    let results = request.resources.into_iter().zip(outcomes);
    let results = results.map(|(asked, outcome)| {
        let (code, message) = fields(&outcome);
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name)
            .with_error_code(code)
            .with_error_message(message)
    });
    Ok(AlterConfigsResponse::default().with_responses(results.collect()))
}

pub async fn incremental_alter_configs(
    call: &Call,
    request: IncrementalAlterConfigsRequest,
) -> Result<IncrementalAlterConfigsResponse, Fault> {
    let alterations = Vec::from_iter(request.resources.iter().map(|asked| {
        let changes = asked.configs.iter();
        let changes = changes.map(|it| (&*it.name, it.config_operation, it.value.as_deref()));
        Alteration {
            kind: asked.resource_type,
            name: &asked.resource_name,
            changes: changes.collect(),
            replaces: false,
        }
    }));
    let outcomes = alter_all(call, alterations, request.validate_only).await;
    let results = request.resources.into_iter().zip(outcomes);
    let results = results.map(|(asked, outcome)| {
        let (code, message) = fields(&outcome);
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name)
            .with_error_code(code)
            .with_error_message(message)
    });
    Ok(IncrementalAlterConfigsResponse::default().with_responses(results.collect()))
}

async fn alter_all(
    call: &Call,
    alterations: Vec<Alteration<'_>>,
    checks_only: bool,
) -> Vec<Result<(), Refused>> {
    let twice = &repeated(alterations.iter().map(|it| (it.kind, it.name)));
    let outcomes = alterations.iter().map(|alteration| async move {
        match twice.contains(&(alteration.kind, alteration.name)) {
            true => Err(named_twice()),
            false => alter(call, alteration, checks_only).await,
        }
    });
    for_all(outcomes).await
}

async fn alter(call: &Call, asked: &Alteration<'_>, checks_only: bool) -> Result<(), Refused> {
    asked.check_form()?;
    call.require(Right::AlterConfigs, Resource::Topic, asked.name)?;
    check_name(asked.name).map_err(|error| Refused::of_admin(error, InvalidTopicException))?;
    let topic = latest_topic(call, Named::name(asked.name)).await;
    // As in Kafka, a bad value is refused before a missing topic is.
    let none = Settings::new();
    let (set, reset) = asked.effect(topic.as_ref().map_or(&none, |it| it.config.given()))?;
    let topic = topic?;
    if checks_only {
        return Ok(());
    }
    let topics = call.access.topics();
    let altered = topics.alter_topic(&topic.name, &set, &reset, None);
    altered.await.map(drop).map_err(invalid)
}

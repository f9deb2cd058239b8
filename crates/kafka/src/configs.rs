//! DescribeConfigs. `alter` changes a topic's settings, and `node` lists the node's settings that tools read.

pub mod alter;
pub mod node;

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{InvalidRequest, InvalidTopicException};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use millrace_broker::{Resource, SETTINGS, Setting, SettingKind, Topic, check_name};

pub use self::alter::checked;
use crate::call::{Call, Named, latest_topic};
use crate::codes::{Refused, fields, text};
use crate::configs::node::node_entries;
use crate::fault::Fault;
use crate::groups::without_many_repeats;

/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

/// Where a value comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Topic = 1,
    Node = 4,
    Default = 5,
}

#[derive(Clone, Copy)]
enum ValueType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
}

impl From<SettingKind> for ValueType {
    fn from(kind: SettingKind) -> Self {
        match kind {
            SettingKind::Boolean | SettingKind::Off(_) => Self::Boolean,
            SettingKind::Choice(_) | SettingKind::Release => Self::String,
            SettingKind::Int(..) | SettingKind::GzipLevel => Self::Int,
            SettingKind::Long(_) => Self::Long,
            SettingKind::Ratio => Self::Double,
            SettingKind::Choices(_) | SettingKind::Replicas => Self::List,
        }
    }
}

/// A setting as a client is shown it.
pub struct Entry {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    value_type: ValueType,
    /// The node's setting that holds where the topic sets no value, with its value.
    fallback: Option<(&'static str, String)>,
}

/// What decides the settings of a topic that exists, or of a topic that a request only validates.
pub struct TopicSettings<'a> {
    pub given: &'a BTreeMap<String, String>,
    pub defaults: &'a BTreeMap<String, String>,
    pub replicas: u32,
}

impl<'a> TopicSettings<'a> {
    pub fn of(topic: &'a Topic) -> Self {
        Self {
            given: topic.config.given(),
            defaults: topic.config.defaults(),
            replicas: topic.replica_count(),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        SETTINGS.iter().filter_map(|setting| {
            let default = self.default(setting);
            let (value, source) = match self.given.get(setting.name) {
                // Java writes a fraction for every such number.
                Some(ratio) if setting.kind == SettingKind::Ratio && !ratio.contains('.') => {
                    (format!("{ratio}.0"), Source::Topic)
                }
                Some(given) => (given.clone(), Source::Topic),
                None => (default.clone()?, Source::Default),
            };
            let node_name = setting.node_name.filter(|name| has_default_in_kafka(name));
            Some(Entry {
                name: setting.name,
                value: Some(value),
                source,
                value_type: setting.kind.into(),
                fallback: node_name.zip(default),
            })
        })
    }

    fn default(&self, setting: &Setting) -> Option<String> {
        // No write is answered with fewer copies than a majority.
        if setting.name == "min.insync.replicas" {
            return Some((self.replicas / 2 + 1).to_string());
        }
        let own = self.defaults.get(setting.name).cloned();
        own.or_else(|| setting.default.map(Into::into))
    }
}

/// Kafka keeps the defaults of these in other units, so it lists no synonym for them.
fn has_default_in_kafka(node_name: &str) -> bool {
    let in_other_units = [
        "log.flush.interval.ms",
        "log.retention.ms",
        "log.roll.jitter.ms",
        "log.roll.ms",
    ];
    !in_other_units.contains(&node_name)
}

impl Entry {
    fn described(self, with_synonyms: bool) -> DescribeConfigsResourceResult {
        let value = self.value.map(text);
        let synonym = |name: &'static str, value, source: Source| {
            DescribeConfigsSynonym::default()
                .with_name(name.into())
                .with_value(value)
                .with_source(source as i8)
        };
        let mut synonyms = Vec::new();
        if with_synonyms {
            let is_set = self.source != Source::Default;
            synonyms.extend(is_set.then(|| synonym(self.name, value.clone(), self.source)));
            let fallback = self.fallback.map(|(name, value)| (name, Some(text(value))));
            synonyms.extend(fallback.map(|(name, value)| synonym(name, value, Source::Default)));
        }
        DescribeConfigsResourceResult::default()
            .with_name(self.name.into())
            .with_value(value)
            .with_config_source(self.source as i8)
            .with_config_type(self.value_type as i8)
            .with_synonyms(synonyms)
            .with_documentation(None)
    }
}

fn check_kind(kind: i8) -> Result<(), Refused> {
    match kind {
        TOPIC | BROKER | LOGGERS | CLIENT_METRICS | GROUP => Ok(()),
        _ => Err(Refused::new(
            InvalidRequest,
            format!("there is no resource type {kind}; ask for a topic or a broker"),
        )),
    }
}

pub async fn describe_configs(
    call: &Call,
    request: DescribeConfigsRequest,
) -> Result<DescribeConfigsResponse, Fault> {
    let resources = without_many_repeats(request.resources, |it| {
        (it.resource_type, it.resource_name.clone())
    });
    let kinds = resources
        .iter()
        .try_for_each(|it| check_kind(it.resource_type));
    let mut response = DescribeConfigsResponse::default();
    for asked in resources {
        let entries = match kinds.clone() {
            Ok(()) => entries_of(call, &asked).await,
            Err(refused) => Err(refused),
        };
        let (code, message) = fields(&entries);
        let keys = asked.configuration_keys.unwrap_or_default();
        let is_wanted =
            |entry: &Entry| keys.is_empty() || keys.iter().any(|it| it.as_str() == entry.name);
        let wanted = entries.unwrap_or_default().into_iter().filter(is_wanted);
        let configs = wanted.map(|entry| {
            let described = entry.described(request.include_synonyms);
            described.with_read_only(asked.resource_type == BROKER)
        });
        let result = DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_configs(configs.collect())
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name);
        response.results.push(result);
    }
    Ok(response)
}

async fn entries_of(call: &Call, asked: &DescribeConfigsResource) -> Result<Vec<Entry>, Refused> {
    let name = asked.resource_name.as_str();
    match asked.resource_type {
        TOPIC => {
            call.require_settings(Resource::Topic, name)?;
            check_name(name).map_err(|it| Refused::of_admin(it, InvalidTopicException))?;
            let topic = latest_topic(call, Named::name(name)).await?;
            Ok(TopicSettings::of(&topic).entries().collect())
        }
        BROKER => node_entries(call, name).await,
        _ => Ok(Vec::new()),
    }
}

//! Settings as Kafka's clients are shown them, each with its type and the source of its value.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsSynonym,
};
use millrace_broker::{SETTINGS, Setting, SettingKind, Topic};

use crate::codes::text;

/// Where a value comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Topic = 1,
    Node = 4,
    Default = 5,
}

#[derive(Clone, Copy)]
pub(super) enum ValueType {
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
    pub(super) value_type: ValueType,
    /// The node's setting that holds where the topic sets no value, with its value.
    pub(super) fallback: Option<(&'static str, String)>,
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

    pub(super) fn default(&self, setting: &Setting) -> Option<String> {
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
    pub(super) fn described(self, with_synonyms: bool) -> DescribeConfigsResourceResult {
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

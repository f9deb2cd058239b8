//! Shows and changes topics' settings, and shows a few of the node's.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{InvalidConfig, InvalidRequest};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use millrace_broker::{Resource, Right, Topic, read_settings, setting_name};

use crate::call::{Call, Named, text};
use crate::codes::{Refused, fields};
use crate::frame::Fault;

const MIN_IN_SYNC: &str = "min.insync.replicas";
/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// Where a value comes from.
const GIVEN_FOR_TOPIC: i8 = 1;
const GIVEN_FOR_NODE: i8 = 4;
const DEFAULT: i8 = 5;
/// Types of value.
const STRING: i8 = 2;
const LONG: i8 = 5;
/// Operations on a setting.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// A setting's name, an operation, and its value.
type Change<'a> = (&'a str, i8, Option<&'a str>);

pub fn source(topic: &Topic, name: &str) -> i8 {
    if topic.given_settings().contains_key(name) {
        GIVEN_FOR_TOPIC
    } else {
        DEFAULT
    }
}

impl Call {
    pub async fn describe_configs(
        &self,
        request: DescribeConfigsRequest,
    ) -> Result<DescribeConfigsResponse, Fault> {
        let mut response = DescribeConfigsResponse::default();
        for asked in request.resources {
            let settings = self.settings_of(&asked).await;
            let (code, message) = fields(&settings);
            let keys = asked.configuration_keys.unwrap_or_default();
            let wanted = settings.unwrap_or_default().into_iter();
            let wanted = wanted.filter(|(name, ..)| {
                keys.is_empty() || keys.iter().any(|key| key.as_str() == name)
            });
            let configs = wanted.map(|(name, value, source)| {
                let itself = DescribeConfigsSynonym::default()
                    .with_name(text(&name))
                    .with_source(source);
                DescribeConfigsResourceResult::default()
                    .with_synonyms(Vec::from_iter(
                        request
                            .include_synonyms
                            .then(|| itself.with_value(Some(text(&value)))),
                    ))
                    .with_config_type(if value.parse::<i64>().is_ok() {
                        LONG
                    } else {
                        STRING
                    })
                    .with_name(text(name))
                    .with_value(Some(text(value)))
                    .with_read_only(source == GIVEN_FOR_NODE)
                    .with_config_source(source)
                    .with_documentation(None)
            });
            let result = DescribeConfigsResult::default()
                .with_error_code(code)
                .with_error_message(message);
            let result = result
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name);
            response
                .results
                .push(result.with_configs(configs.collect()));
        }
        Ok(response)
    }

    pub async fn alter_configs(
        &self,
        request: AlterConfigsRequest,
    ) -> Result<AlterConfigsResponse, Fault> {
        let mut response = AlterConfigsResponse::default();
        for asked in request.resources {
            let changes: Vec<_> = asked
                .configs
                .iter()
                .map(|it| (&*it.name, SET, it.value.as_deref()))
                .collect();
            let resource = (asked.resource_type, &*asked.resource_name);
            let (code, message) = fields(
                &self
                    .alter(resource, changes, true, request.validate_only)
                    .await,
            );
            let result = alter_configs_response::AlterConfigsResourceResponse::default();
            let result = result
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name);
            response
                .responses
                .push(result.with_error_code(code).with_error_message(message));
        }
        Ok(response)
    }

    pub async fn incremental_alter_configs(
        &self,
        request: IncrementalAlterConfigsRequest,
    ) -> Result<IncrementalAlterConfigsResponse, Fault> {
        let mut response = IncrementalAlterConfigsResponse::default();
        for asked in request.resources {
            let changes: Vec<_> = asked
                .configs
                .iter()
                .map(|it| (&*it.name, it.config_operation, it.value.as_deref()))
                .collect();
            let resource = (asked.resource_type, &*asked.resource_name);
            let (code, message) = fields(
                &self
                    .alter(resource, changes, false, request.validate_only)
                    .await,
            );
            let result =
                incremental_alter_configs_response::AlterConfigsResourceResponse::default();
            let result = result
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name);
            response
                .responses
                .push(result.with_error_code(code).with_error_message(message));
        }
        Ok(response)
    }

    /// Each setting's name, value and source.
    async fn settings_of(
        &self,
        asked: &DescribeConfigsResource,
    ) -> Result<Vec<(String, String, i8)>, Refused> {
        if asked.resource_type == TOPIC {
            let topic = self.latest_topic(Named::name(&asked.resource_name)).await?;
            let settings = topic
                .settings()
                .map(|(name, value)| (name.into(), value.into(), source(&topic, name)));
            let mut settings: Vec<_> = settings.collect();
            // Kafka's tools count on it.
            if !topic.given_settings().contains_key(MIN_IN_SYNC) {
                settings.push((
                    MIN_IN_SYNC.into(),
                    (topic.replica_count() / 2 + 1).to_string(),
                    DEFAULT,
                ));
            }
            return Ok(settings);
        }
        // Without a name, it asks for what has been changed for all nodes while they run.
        if asked.resource_type != BROKER || asked.resource_name.is_empty() {
            return Ok(Vec::new());
        }
        self.require(Right::Describe, Resource::Cluster, "")?;
        let settings = self.settings();
        let own = [
            (
                "auto.create.topics.enable",
                settings.auto_create_topics.to_string(),
            ),
            (
                "connections.max.idle.ms",
                settings.max_idle.as_millis().to_string(),
            ),
            (
                "group.consumer.session.timeout.ms",
                settings.consumer_session_timeout.as_millis().to_string(),
            ),
            ("node.id", self.access.node().to_string()),
            ("num.partitions", settings.default_partitions.to_string()),
        ];
        Ok(own
            .map(|(name, value)| (name.into(), value, GIVEN_FOR_NODE))
            .into())
    }

    /// With `replaces`, the settings that are not named go back to their defaults.
    async fn alter(
        &self,
        (kind, name): (i8, &str),
        changes: Vec<Change<'_>>,
        replaces: bool,
        checks_only: bool,
    ) -> Result<(), Refused> {
        if kind != TOPIC {
            let message = "only a topic's settings can be changed here; a node's are in its own configuration";
            return Err(Refused::new(InvalidRequest, message));
        }
        self.require(Right::AlterConfigs, Resource::Topic, name)?;
        let topic = self.latest_topic(Named::name(name)).await?;
        let refuse = |error| Refused::of_admin(error, InvalidConfig);
        let (mut set, mut reset) = (BTreeMap::new(), Vec::new());
        for (name, operation, value) in changes {
            let name = setting_name(name).map_err(refuse)?;
            let value = match (operation, value) {
                (DELETE, _) | (SET, None) => {
                    reset.push(name);
                    continue;
                }
                (SET, Some(value)) => value.into(),
                (APPEND | SUBTRACT, Some(items)) => {
                    let present = topic
                        .settings()
                        .find(|(it, _)| *it == name)
                        .map(|(_, value)| value);
                    let items: Vec<_> = items.split(',').map(str::trim).collect();
                    let kept = present
                        .into_iter()
                        .flat_map(|it| it.split(','))
                        .filter(|it| !items.contains(it));
                    let added = items.iter().copied().filter(|_| operation == APPEND);
                    Vec::from_iter(kept.chain(added)).join(",")
                }
                _ => {
                    return Err(Refused::new(
                        InvalidRequest,
                        format!("{name} has no value, or an unknown operation"),
                    ));
                }
            };
            set.insert(name, value);
        }
        let set = read_settings(&set).map_err(refuse)?;
        if replaces {
            reset.extend(
                topic
                    .given_settings()
                    .keys()
                    .filter(|it| !set.contains_key(*it))
                    .cloned(),
            );
        }
        if !checks_only {
            self.access
                .alter_topic(&topic.name, &set, &reset, None)
                .await
                .map_err(|error| Refused::of_admin(error, InvalidConfig))?;
        }
        Ok(())
    }
}

//! DescribeConfigs. `alter` changes a topic's settings, and `node` lists the node's settings that tools read.

pub mod alter;
pub mod entry;
mod node;

use kafka_protocol::ResponseError::{InvalidRequest, InvalidTopicException};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use millrace_broker::{Resource, check_name};

use self::entry::{Entry, TopicSettings};
use self::node::node_entries;
use crate::call::{Call, Named, latest_topic};
use crate::codes::{Refused, fields};
use crate::fault::Fault;
use crate::groups::without_many_repeats;

/// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGERS: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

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

//! Topics, and where their partitions are.

use std::collections::BTreeMap;

use axum::extract::Query;
use axum::{Extension, Json};
use millrace_broker::{
    Access, Error, NewTopic, PartitionState, Placement, read_settings, setting_name,
};
use millrace_record::NodeId;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reply::Reply;

#[derive(Deserialize)]
pub struct ByName {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Creation {
    name: String,
    partitions: Option<u32>,
    replicas: Option<u32>,
    #[serde(default)]
    config: BTreeMap<String, String>,
}

fn ids(nodes: &[NodeId]) -> Value {
    nodes.iter().map(|node| node.0).collect()
}

pub async fn list(Extension(access): Extension<Access>) -> Reply {
    let topics = access.topics().list("", usize::MAX).await?.into_iter().map(|topic| {
        let partitions = access.topics().placements(&topic).into_iter().map(|Placement { replicas, leader }| {
            let (leader, in_sync) = leader.map(|it| (it.member.node.0, it.in_sync)).unzip();
            json!({"leader": leader, "replicas": ids(&replicas), "in_sync": ids(&in_sync.unwrap_or_default())})
        });
        json!({"name": topic.name, "replicas": topic.replica_count(), "partition_count": topic.partition_count(), "partitions": partitions.collect::<Value>()})
    });
    Ok(Json(topics.collect()))
}

pub async fn describe(
    Extension(access): Extension<Access>,
    Query(ByName { name }): Query<ByName>,
) -> Reply {
    let (topic, partitions) = access.topics().describe(&name, false).await?;
    let partitions = partitions.into_iter().map(|PartitionState { replicas, led, in_sync, .. }| {
        let (leader, offsets) = led.map(|(node, offsets)| (node.0, [offsets.start, offsets.end])).unzip();
        json!({"leader": leader, "replicas": ids(&replicas), "in_sync": ids(&in_sync), "offsets": offsets})
    });
    Ok(Json(
        json!({"config": access.topics().settings_of(&topic), "partitions": partitions.collect::<Value>(), "partition_count": topic.partition_count(), "undone": topic.undone()}),
    ))
}

/// Reads settings as the console's form shows them. Its "Retention" names no unit, and applies whatever the cleanup.
fn as_meant(given: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Error> {
    for (name, text) in given {
        if setting_name(name)? == "retention.ms"
            && let Ok(number) = text.trim().parse::<u64>()
        {
            return Err(Error::invalid(format!(
                "the retention needs a unit; write {number}d for days or {number}h for hours, or -1 for ever"
            )));
        }
    }
    let mut settings = read_settings(given)?;
    let limits = |name| settings.get(name).is_some_and(|value| value != "-1");
    let has_retention = limits("retention.ms") || limits("retention.bytes");
    let policy = settings.get("cleanup.policy");
    if has_retention && policy.is_some_and(|it| it == "compact") {
        settings.insert("cleanup.policy".into(), "compact,delete".into());
        // A limit on size alone must not bring the default limit on age with it.
        settings.entry("retention.ms".into()).or_insert("-1".into());
    }
    Ok(settings)
}

pub async fn create(Extension(access): Extension<Access>, Json(asked): Json<Creation>) -> Reply {
    let new = NewTopic {
        name: asked.name,
        partitions: asked.partitions,
        replicas: asked.replicas,
        config: as_meant(&asked.config)?,
        ..NewTopic::default()
    };
    let (topic, _) = access.topics().create_topic(new).await?;
    Ok(Json(json!({"name": topic.name})))
}

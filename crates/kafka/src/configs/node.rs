//! The settings of a Kafka broker that tools read, with the values that hold on this node.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::InvalidRequest;
use millrace_broker::transactions::TIMEOUTS;
use millrace_broker::{Resource, SETTINGS, new_defaults};

use super::entry::ValueType::{self, Boolean, Int, List, Long, Short};
use super::entry::{Entry, Source, TopicSettings};
use crate::call::Call;
use crate::codes::Refused;
use crate::metadata::nodes;

const HOUR_MS: u64 = 3_600_000;

/// A value that the node's configuration, or the size of its cluster, decides.
fn own(name: &'static str, value_type: ValueType, value: impl ToString) -> Entry {
    Entry {
        name,
        value: Some(value.to_string()),
        source: Source::Node,
        value_type,
        fallback: None,
    }
}

/// A value that is the same on every node.
fn fixed(name: &'static str, value_type: ValueType, value: impl ToString) -> Entry {
    Entry {
        source: Source::Default,
        fallback: Some((name, value.to_string())),
        ..own(name, value_type, value)
    }
}

/// The default settings of a new topic with this many replicas.
fn topic_defaults(replicas: u32) -> Vec<Entry> {
    let new = TopicSettings {
        given: &BTreeMap::new(),
        defaults: &new_defaults(),
        replicas,
    };
    let mut entries = Vec::new();
    for setting in SETTINGS {
        let (Some(name), Some(value)) = (setting.node_name, new.default(setting)) else {
            continue;
        };
        let in_hours = match name {
            "log.retention.ms" => Some("log.retention.hours"),
            "log.roll.ms" => Some("log.roll.hours"),
            _ => None,
        };
        let in_hours = in_hours.zip(value.parse::<u64>().ok());
        entries.extend(in_hours.map(|(name, ms)| fixed(name, Int, ms / HOUR_MS)));
        entries.push(fixed(name, setting.kind.into(), value));
    }
    entries
}

pub(super) async fn node_entries(call: &Call, id: &str) -> Result<Vec<Entry>, Refused> {
    call.require_settings(Resource::Cluster, "")?;
    // Without an id, the client asks for what has been changed for all nodes while they run.
    if id.is_empty() {
        return Ok(Vec::new());
    }
    let node = call.access.cluster().node();
    if id != node.to_string() {
        let message = format!("this is node {node}; ask each node for its own settings");
        return Err(Refused::new(InvalidRequest, message));
    }
    let refuse = |error| Refused::of_admin(error, InvalidRequest);
    let topics = call.access.topics();
    let cluster = call.access.cluster();
    let replicas = topics.replica_count(None).await.map_err(refuse)?;
    let shard_replicas = cluster.coordinator_replicas().await.map_err(refuse)?;
    let mut nodes = nodes(call).await.map_err(refuse)?;
    let (host, port, rack) = nodes.remove(&node).unwrap_or_default();
    let advertised = match host.contains(':') {
        true => format!("[{}]:{port}", host.as_str()),
        false => format!("{}:{port}", host.as_str()),
    };
    let front = &call.client.front;
    let settings = call.settings();
    let protocol = match (front.listener.has_sasl, front.listener.is_encrypted) {
        (false, false) => "PLAINTEXT",
        (false, true) => "SSL",
        (true, false) => "SASL_PLAINTEXT",
        (true, true) => "SASL_SSL",
    };
    let sessions = &settings.classic_session_timeouts;
    #[rustfmt::skip]
    let mut entries = vec![
        own("advertised.listeners", List, format!("{protocol}://{advertised}")),
        own("auto.create.topics.enable", Boolean, settings.auto_create_topics),
        own("broker.id", Int, node),
        Entry { value: rack.map(|it| it.to_string()), ..own("broker.rack", ValueType::String, "") },
        own("connections.max.idle.ms", Long, settings.max_idle.as_millis()),
        own("default.replication.factor", Int, replicas),
        fixed("delete.topic.enable", Boolean, true),
        own("group.consumer.session.timeout.ms", Int, settings.consumer_session_timeout.as_millis()),
        own("group.initial.rebalance.delay.ms", Int, settings.initial_rebalance_delay.as_millis()),
        own("group.max.session.timeout.ms", Int, sessions.end().as_millis()),
        own("group.min.session.timeout.ms", Int, sessions.start().as_millis()),
        own("listeners", List, format!("{protocol}://{}", call.client.ends.local)),
        fixed("log.cleaner.enable", Boolean, true),
        own("log.dirs", List, &settings.data_dir),
        own("node.id", Int, node),
        own("num.partitions", Int, settings.default_partitions),
        own("offsets.topic.replication.factor", Short, shard_replicas),
        fixed("process.roles", List, "broker,controller"),
        own("socket.request.max.bytes", Int, settings.max_request_bytes),
        fixed("transaction.max.timeout.ms", Int, TIMEOUTS.end().as_millis()),
        own("transaction.state.log.min.isr", Int, shard_replicas / 2 + 1),
        own("transaction.state.log.replication.factor", Short, shard_replicas),
    ];
    entries.extend(topic_defaults(replicas));
    Ok(entries)
}

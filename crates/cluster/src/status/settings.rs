//! Settings on which the nodes disagree, so that some clients cannot use some leaders.

use std::collections::BTreeMap;
use std::net::IpAddr;

use millrace_record::NodeId;
use millrace_replication::Severity;

use super::nodes::Reports;
use super::problems::{Problem, name_nodes};
use crate::state::State;

/// What every node advertises in a cluster that nobody has set up for Kafka's clients.
const DEFAULT_KAFKA_ADDRESS: &str = "127.0.0.1:9092";

/// The nodes that have each value, of each setting.
struct Values<'a, V>(BTreeMap<&'a str, BTreeMap<V, Vec<NodeId>>>);

impl<'a, V: Ord> Values<'a, V> {
    fn of(all: impl IntoIterator<Item = (&'a str, V, NodeId)>) -> Self {
        let mut settings = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (name, value, node) in all {
            let values = settings.entry(name).or_default();
            values.entry(value).or_default().push(node);
        }
        Self(settings)
    }

    /// A problem for each setting with more than one value. `show` is given a value and its place among them.
    fn disagreements(self, show: impl Fn(usize, V) -> String) -> Vec<Problem> {
        let disputed = self.0.into_iter().filter(|(_, values)| values.len() > 1);
        let problems = disputed.map(|(name, values)| {
            let sides = values.into_iter().enumerate().map(|(place, (value, nodes))| {
                format!("{} on {}", show(place, value), name_nodes(nodes))
            });
            let text = format!(
                "the nodes disagree on {name}, so some clients cannot use some leaders: {}; make it the same on all",
                Vec::from_iter(sides).join(", but ")
            );
            Problem::new(Severity::Outage, text)
        });
        problems.collect()
    }
}

/// Disagreements on the settings that the nodes tell each other.
pub fn declared(reports: &Reports) -> Vec<Problem> {
    let values = reports.iter().flat_map(|(&node, report)| {
        let settings = report.settings.iter();
        settings.map(move |(name, value)| (name.as_str(), value, node))
    });
    let secrets = reports.iter().flat_map(|(&node, report)| {
        let fingerprints = report.fingerprints.iter();
        fingerprints.map(move |(name, value)| (name.as_str(), value, node))
    });
    let hide = |place, _| if place == 0 { "one" } else { "another" }.to_owned();
    let mut problems = Values::of(values).disagreements(|_, value| value.clone());
    problems.extend(Values::of(secrets).disagreements(hide));
    problems
}

/// Problems with the live nodes' Kafka listeners. A client must reach each leader through the listener that it came by.
pub fn kafka_listeners(state: &State, reports: &Reports) -> Vec<Problem> {
    let nodes = state.nodes.iter();
    let announced = nodes.filter(|(id, node)| reports.contains_key(id) && !node.address.is_empty());
    let listeners = BTreeMap::from_iter(announced.map(|(&id, node)| (id, &node.kafka_addresses)));
    let names = listeners.iter().map(|(&node, addresses)| {
        let names = Vec::from_iter(addresses.keys().map(|name| format!("{name:?}")));
        ("kafka.listen", names, node)
    });
    let mut problems = Values::of(names).disagreements(|_, names| match names.len() {
        0 => "no listener".into(),
        1 => format!("the listener {}", names[0]),
        _ => format!("the listeners {}", names.join(", ")),
    });
    let addresses = listeners.iter().flat_map(|(&node, addresses)| {
        let named = addresses.iter();
        named.map(move |(name, address)| (name.as_str(), address.as_str(), node))
    });
    for (listener, nodes_at) in Values::of(addresses).0 {
        if !nodes_at.keys().eq([&DEFAULT_KAFKA_ADDRESS]) {
            problems.extend(misadvertised(listener, &nodes_at));
        }
    }
    problems
}

/// Addresses of one listener that several nodes share, or that are on loopback while others are not.
fn misadvertised(listener: &str, nodes_at: &BTreeMap<&str, Vec<NodeId>>) -> Vec<Problem> {
    let is_public = |address: &&str| reach(address) == Reach::Network;
    let has_public = nodes_at.keys().any(is_public);
    let faults = nodes_at.iter().filter_map(|(address, nodes)| {
        let fault = match reach(address) {
            Reach::Loopback if has_public => "which clients on other machines cannot reach",
            Reach::Loopback | Reach::Network if nodes.len() > 1 => "which can lead to only one of them",
            _ => return None,
        };
        let text = format!(
            "the Kafka listener {listener:?} is advertised as {address} on {}, {fault}; give each node an address of its own in kafka.listen or kafka.advertise",
            name_nodes(nodes.iter().copied())
        );
        Some(Problem::new(Severity::Outage, text))
    });
    faults.collect()
}

/// Who can use an advertised address.
#[derive(PartialEq)]
enum Reach {
    Loopback,
    Network,
    /// Each client is told the host at which it reached the cluster.
    FollowsClient,
}

fn reach(address: &str) -> Reach {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Reach::FollowsClient,
        Ok(ip) if ip.is_loopback() => Reach::Loopback,
        Err(_) if host == "localhost" => Reach::Loopback,
        _ => Reach::Network,
    }
}

//! A node's settings: their names, defaults and bounds.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::{GIB, KIB, MIB, TIB};
use millrace_broker::BrokerSettings;
use millrace_kafka::KafkaSettings;
use millrace_partition::CompactionLimits;
use millrace_record::{MAX_BATCH_BYTES, NodeId};
use millrace_replication::ReplicationSettings;
use millrace_store::StoreSettings;
use tracing::level_filters::LevelFilter;

use crate::BadSetting;
use crate::kafka::Endpoint;
use crate::security::{AdminLogin, Security};
use crate::sources::Sources;
use crate::values::{address, reachable, size, time};

const MAX_PEERS: usize = 256;
const BATCH_SIZES: RangeInclusive<u64> = KIB..=MAX_BATCH_BYTES as u64;
const SECOND: Duration = Duration::from_secs(1);
const WEEK: Duration = Duration::from_millis(7 * DAY_MS);
const HOUR_MS: u64 = 3600 * 1000;
const DAY_MS: u64 = 24 * HOUR_MS;
const YEAR_MS: u64 = 365 * DAY_MS;

/// One node's settings, checked.
#[derive(Debug)]
pub struct Config {
    pub(crate) node: NodeId,
    pub(crate) data_dir: PathBuf,
    pub(crate) listen: String,
    pub(crate) peer_listen: String,
    /// Missing for a cluster of one, and with `join`.
    pub(crate) peers: Option<BTreeMap<NodeId, String>>,
    pub(crate) join: Option<String>,
    pub(crate) peer_advertise: Option<String>,
    pub(crate) rack: String,
    pub(crate) max_moves: u32,
    pub(crate) max_stale_reads: Duration,
    pub(crate) advertise: Option<String>,
    pub(crate) kafka_endpoints: Vec<Endpoint>,
    pub(crate) kafka: KafkaSettings,
    /// What the process is to log.
    pub log_level: LevelFilter,
    /// Whether its log is to be JSON.
    pub logs_json: bool,
    pub(crate) store: StoreSettings,
    pub(crate) replication: ReplicationSettings,
    pub(crate) broker: BrokerSettings,
    pub(crate) catch_up_bytes_per_second: u64,
    pub(crate) reclaim_bytes_per_second: u64,
    pub(crate) scrub_bytes_per_second: u64,
    pub(crate) max_request_bytes: usize,
    pub(crate) fetch_buffer_bytes: usize,
    pub(crate) max_connections: u32,
    pub(crate) max_topic_partitions: u32,
    pub(crate) max_cluster_partitions: u32,
    pub(crate) http_listen: Option<String>,
    pub(crate) http_hosts: Vec<String>,
    pub(crate) idles_after_decommission: bool,
    pub(crate) security: Security,
}

impl Config {
    /// Takes every setting from `given`, and refuses one that is unknown.
    pub fn read(mut given: Sources) -> Result<Self, BadSetting> {
        let store = StoreSettings::default();
        let raft = ReplicationSettings::default();
        let node = given.take("node.id", node_id)?;
        let data_dir = given.take("data.dir", folder)?;
        let max_request_bytes = given.size("max.request.bytes", BATCH_SIZES, 100 << 20)?;
        let security = Security::read(&mut given)?;
        let mut config = Self {
            kafka_endpoints: Endpoint::read(&mut given, &security)?,
            kafka: KafkaSettings {
                max_request_bytes,
                max_idle: given.time("connections.max.idle.ms", 100..=YEAR_MS, 600 * SECOND)?,
                auto_create_topics: given.switch("auto.create.topics.enable", true)?,
                default_partitions: given.count("num.partitions", 1)?,
                consumer_session_timeout: given.time(
                    "group.consumer.session.timeout.ms",
                    1000..=HOUR_MS,
                    45 * SECOND,
                )?,
                classic_session_timeouts: classic_session_timeouts(&mut given)?,
                initial_rebalance_delay: given.time(
                    "group.initial.rebalance.delay.ms",
                    0..=HOUR_MS,
                    3 * SECOND,
                )?,
                data_dir: data_dir.clone().unwrap_or_default().display().to_string(),
            },
            node: node.unwrap_or(NodeId(1)),
            data_dir: data_dir.clone().unwrap_or_default(),
            listen: given
                .take("listen", address)?
                .unwrap_or("127.0.0.1:7400".into()),
            peer_listen: given
                .take("peer.listen", address)?
                .unwrap_or("127.0.0.1:7500".into()),
            peers: given.take("peers", peers)?,
            join: given.take("join", reachable)?,
            peer_advertise: given.take("peer.advertise", reachable)?,
            rack: given.take("rack", rack)?.unwrap_or_default(),
            max_moves: given.count("max.moves", 16)?,
            max_stale_reads: given.time("stale.reads.max.ms", 1000..=10 * YEAR_MS, 30 * SECOND)?,
            advertise: given.take("advertise", reachable)?,
            log_level: given.take("log.level", level)?.unwrap_or(LevelFilter::INFO),
            logs_json: given.take("log.format", is_json)?.unwrap_or(false),
            store: StoreSettings {
                journal_file_bytes: given.size(
                    "journal.file.bytes",
                    4 * KIB..=GIB,
                    store.journal_file_bytes,
                )?,
                cache_bytes: given.size("cache.bytes", 0..=TIB, store.cache_bytes)?,
                reserve_bytes: given
                    .take("disk.reserve.bytes", size(MIB..=1 << 50))?
                    .map(|bytes| bytes as u64),
                erase_within: given.time("erase.within.ms", 1000..=YEAR_MS, store.erase_within)?,
                ..store
            },
            replication: ReplicationSettings {
                node_timeout: given.time("node.timeout.ms", 50..=DAY_MS, raft.node_timeout)?,
                write_timeout: given.time("write.timeout.ms", 10..=DAY_MS, raft.write_timeout)?,
                max_lag: given.time("replica.lag.time.max.ms", 10..=DAY_MS, raft.max_lag)?,
                log_bytes: given
                    .take("raft.log.bytes", size(KIB..=TIB))?
                    .map_or(raft.log_bytes, |bytes| bytes as u64),
                return_after: given.time("leader.return.ms", 10..=YEAR_MS, raft.return_after)?,
                hibernate_after: given.time(
                    "replica.rest.ms",
                    1..=YEAR_MS,
                    raft.hibernate_after,
                )?,
            },
            fetch_buffer_bytes: given.size("fetch.buffer.bytes", 16 * MIB..=TIB, 128 << 20)?,
            broker: BrokerSettings {
                admin_password: security.admin_password.clone(),
                append_buffer_bytes: given.size(
                    "append.buffer.bytes",
                    4 * KIB..=512 * MIB,
                    32 << 20,
                )?,
                max_decompressed_bytes: given.size(
                    "max.decompressed.bytes",
                    BATCH_SIZES,
                    64 << 20,
                )?,
                resize_grace: given.time("resize.grace.ms", 10..=DAY_MS, 900 * SECOND)?,
                group_retention: given.time("group.retention.ms", 100..=10 * YEAR_MS, WEEK)?,
                compaction_interval: given.time(
                    "compaction.interval.ms",
                    10..=DAY_MS,
                    5 * SECOND,
                )?,
                compaction: CompactionLimits {
                    max_keys: given.count("compaction.max.keys", 900_000)? as usize,
                    bytes_per_second: given.rate("compaction.bytes.per.second", 64 << 20)?,
                },
            },
            reclaim_bytes_per_second: given.rate("reclaim.bytes.per.second", 64 << 20)?,
            scrub_bytes_per_second: given.rate("scrub.bytes.per.second", 16 << 20)?,
            catch_up_bytes_per_second: given.rate("catch.up.bytes.per.second", 256 << 20)?,
            max_request_bytes,
            max_connections: given.count("max.connections", 10_000)?,
            max_topic_partitions: given.count("max.topic.partitions", 10_000)?,
            max_cluster_partitions: given.count("max.cluster.partitions", 200_000)?,
            http_listen: given
                .take("http.listen", address_or_none)?
                .unwrap_or(Some("127.0.0.1:7600".into())),
            http_hosts: given.take("http.hosts", hosts)?.unwrap_or_default(),
            idles_after_decommission: given.switch("idle.after.decommission", false)?,
            security,
        };
        given.finish()?;
        config.security.check()?;
        config.store.can_be_refilled =
            config.join.is_some() || config.peers.as_ref().is_some_and(|it| it.len() > 1);
        let fault = match (&config.peers, node) {
            _ if data_dir.is_none() => "the node needs a data folder; give --data-dir".into(),
            (Some(_), _) if config.join.is_some() => {
                "--peers founds a cluster and --join joins one; give only one of them".into()
            }
            (Some(_), _) if config.peer_advertise.is_some() => {
                "--peers says where this node is reached; leave out --peer-advertise".into()
            }
            (None, None) if config.join.is_some() => {
                "--join needs --node-id; give this node an id of its own".into()
            }
            (None, _) if config.join.is_some() && reachable(config.peer_address()).is_err() => {
                format!(
                    "other nodes cannot connect to {}; say where they can with --peer-advertise",
                    config.peer_listen
                )
            }
            (Some(_), None) => "--peers needs --node-id, to say which of them this node is".into(),
            (Some(peers), Some(node)) if !peers.contains_key(&node) => {
                format!(
                    "--peers does not list this node, {node}; add {node}=HOST:PORT to the line on every node, or correct --node-id"
                )
            }
            _ => return Ok(config),
        };
        Err(BadSetting(fault))
    }

    /// The node's data folder.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// How a client reaches this node as an administrator.
    pub fn admin_login(&self) -> AdminLogin {
        self.security.admin_login()
    }

    /// The peer address, unless the node is alone and was given none.
    pub(crate) fn known_host(&self) -> Option<&str> {
        (self.peers.is_some() || self.join.is_some() || self.peer_advertise.is_some())
            .then(|| self.peer_address())
    }

    /// Where other nodes reach this one, as far as the settings say.
    pub(crate) fn peer_address(&self) -> &str {
        let listed = self.peers.as_ref().and_then(|peers| peers.get(&self.node));
        let given = listed.or(self.peer_advertise.as_ref());
        given.unwrap_or(&self.peer_listen)
    }
}

fn classic_session_timeouts(given: &mut Sources) -> Result<RangeInclusive<Duration>, BadSetting> {
    let least = given.time("group.min.session.timeout.ms", 1000..=DAY_MS, SECOND)?;
    let allowed = least.as_millis() as u64..=DAY_MS;
    let most = given.take("group.max.session.timeout.ms", time(allowed))?;
    Ok(least..=most.unwrap_or(least.max(Duration::from_secs(3600))))
}

fn node_id(text: &str) -> Result<NodeId, String> {
    // Kafka's protocol carries it as a signed number.
    let id = text.trim().parse().ok().filter(|&id| id <= i32::MAX as u32);
    id.map(NodeId)
        .ok_or_else(|| format!("give a node id from 0 to {}", i32::MAX))
}

fn rack(text: &str) -> Result<String, String> {
    let is_fit = text.len() <= 255 && !text.contains(char::is_control);
    is_fit
        .then(|| text.trim().to_lowercase())
        .ok_or_else(|| "give up to 255 bytes, without control characters".into())
}

fn folder(text: &str) -> Result<PathBuf, String> {
    (!text.is_empty())
        .then(|| text.into())
        .ok_or_else(|| "name a folder".into())
}

fn peers(text: &str) -> Result<BTreeMap<NodeId, String>, String> {
    let mut peers = BTreeMap::new();
    for peer in text.trim_end_matches(',').split(',') {
        let (node, address) = peer
            .split_once('=')
            .ok_or_else(|| format!("write {peer:?} as ID=HOST:PORT, such as 1=10.0.0.1:7500"))?;
        let node = node_id(node)?;
        let address = reachable(address.trim())?;
        if peers.values().any(|other| *other == address) {
            return Err(format!(
                "{address} is there twice, so give each node its own address"
            ));
        }
        if peers.insert(node, address).is_some() {
            return Err(format!(
                "node {node} is there twice, so give each node its own id"
            ));
        }
        if peers.len() > MAX_PEERS {
            return Err(format!("give at most {MAX_PEERS} nodes"));
        }
    }
    Ok(peers)
}

fn level(text: &str) -> Result<LevelFilter, String> {
    text.parse::<tracing::Level>()
        .map(Into::into)
        .map_err(|_| "give error, warn, info, debug or trace".into())
}

fn is_json(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "json" => Ok(true),
        "text" => Ok(false),
        _ => Err("give text or json".into()),
    }
}

fn address_or_none(text: &str) -> Result<Option<String>, String> {
    (!text.eq_ignore_ascii_case("none"))
        .then(|| address(text))
        .transpose()
}

fn hosts(text: &str) -> Result<Vec<String>, String> {
    let host = |name: &str| address(&format!("{name}:1")).map(|_| name.to_lowercase());
    let names = text.split_terminator(',').map(str::trim);
    let hosts: Result<_, _> = names.map(host).collect();
    hosts.map_err(|_| "give names without a port, such as console.example.com".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(
        file: &str,
        variables: &[(&str, &str)],
        assignments: &[&str],
    ) -> Result<Config, String> {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, file).unwrap();
        let mut sources = Sources::default();
        let variables = variables
            .iter()
            .map(|(name, text)| (name.into(), text.into()));
        let assignments = Vec::from_iter(assignments.iter().map(ToString::to_string));
        let read = || {
            sources.add_file(saved.path())?;
            sources.add_environment(variables)?;
            sources.add_assignments(&assignments)?;
            Config::read(sources)
        };
        read().map_err(|usage| usage.0)
    }

    #[test]
    fn a_setting_has_one_name_everywhere_and_the_nearest_source_wins() {
        let file = "\u{feff}Data-Dir = 'd'\r\n\r\nnode.timeout.ms = 700\r\ncache_bytes = '1MiB'\r\n[write]\r\ntimeout.ms = '1s'\r\n";
        let variables = [
            ("MILLRACE_CACHE_BYTES", "2 KB"),
            ("MILLRACE_WRITE_TIMEOUT_MS", "2s"),
        ];
        let config = read(file, &variables, &["write.timeout.ms=3000"]).unwrap();
        assert_eq!(config.replication.node_timeout, Duration::from_millis(700));
        assert_eq!(config.store.cache_bytes, 2000);
        assert_eq!(config.replication.write_timeout, Duration::from_secs(3));
    }

    #[test]
    fn peers_are_a_line_or_a_list() {
        for line in ["'2=[::1]:2, 1=Host:1,'", "['1=host:1', '2=[::1]:2']"] {
            let file = format!("data.dir = 'd'\nnode.id = 2\npeers = {line}");
            let peers = read(&file, &[], &[]).unwrap().peers.unwrap();
            assert_eq!(Vec::from_iter(peers.values()), ["host:1", "[::1]:2"]);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (file, words) in [
            ("cache.byte = 1", "did you mean \"cache.bytes\"?"),
            ("cache.bytes = 1\ncache_bytes = 2", "the same setting"),
            ("journal.file.bytes = '2GiB'", "give a size from"),
            ("listen = 'http://a:1'", "HOST:PORT"),
            ("listen = 7400", "HOST:PORT"),
            ("kafka.listen = 'a:1,b:2'", "its own name"),
            (
                "kafka.listen = 'x=a:1,y=b:2'\nkafka.advertise = 'c:3'",
                "there are x, y",
            ),
            ("kafka.advertise = '0.0.0.0:1'", "nobody can connect"),
            ("auto.create.topics.enable = 'yes'", "true or false"),
            ("http.hosts = 'a.example:7600'", "without a port"),
            ("log.format = 'xml'", "text or json"),
            ("tls.cert.file = 'c'", "tls.key.file"),
            ("tls.listeners = 'grpc'", "tls.cert.file"),
            ("tls.cert.file = 'c'\ntls.key.file = 'k'", "tls.ca.file"),
            ("tls.listeners = 'grpc,web'", "grpc, kafka, http and peer"),
            (
                "auth.admin.password.file = 'missing'",
                "cannot read missing",
            ),
            ("peers = 'a:1'", "ID=HOST:PORT"),
            ("peers = '1=a:1,1=b:1'", "node 1 is there twice"),
            ("peers = '1=a:1,2=A:1'", "a:1 is there twice"),
            ("peers = '1=0.0.0.0:1'", "nobody can connect"),
            ("join = 'a:1'", "needs --node-id"),
            ("join = 'a:1'\npeers = '1=b:1'", "only one of them"),
            (
                "join = 'a:1'\nnode.id = 4\npeer.listen = '0.0.0.0:1'",
                "--peer-advertise",
            ),
            ("peers = '1=a:1'", "needs --node-id"),
            ("peers = '1=a:1'\nnode.id = 2", "does not list this node"),
        ] {
            let message = read(file, &[], &["data.dir=d"]).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}

//! Watches the cluster for the console and the metrics.
//!
//! Each node measures its own traffic and the lag of the groups that it coordinates, and sends both to its peers with
//! its heartbeats. So any node can show the whole cluster's last minutes.

mod lag;
mod topic_lags;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_cluster::{Catalog, ClusterHealth, LeaderRouter, MetadataClient};
use millrace_groups::Shards;
use millrace_metrics::METRICS;
use millrace_pacing::next_tick;
use millrace_record::{NodeId, now_ms};
use millrace_replication::Replication;
use millrace_topics::{Partitions, Traffic};
use parking_lot::Mutex;
use prost::Message;

use self::topic_lags::{LagSample, TopicLags};

const TICK: Duration = Duration::from_secs(1);
const LOAD_KEPT_MS: i64 = 5 * 60_000;
const LAG_INTERVAL_MS: i64 = 4500;
const LAG_KEPT_MS: i64 = 15 * 60_000;
/// A group that no node has reported for this long is forgotten.
const LAG_SILENCE_MS: i64 = 60_000;
/// Bounds a history even if the clock is set back.
const MAX_SAMPLES: usize = 400;

/// Samples, oldest first, each after its time in milliseconds since 1970.
pub type History<T> = VecDeque<(i64, T)>;

/// What a node is doing. The rates are of what its own clients write and read.
#[derive(Clone, Copy, PartialEq, Message)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Load {
    #[prost(uint64, tag = "1")]
    pub written_records_per_second: u64,
    #[prost(uint64, tag = "2")]
    pub written_bytes_per_second: u64,
    #[prost(uint64, tag = "3")]
    pub read_bytes_per_second: u64,
    #[prost(uint64, tag = "4")]
    pub disk_free_bytes: u64,
    #[prost(uint64, tag = "5")]
    pub disk_size_bytes: u64,
    #[prost(uint64, tag = "6")]
    pub journal_bytes: u64,
}

/// What a node tells the others.
#[derive(Message)]
struct Report {
    #[prost(message, optional, tag = "1")]
    load: Option<Load>,
    /// Each group's lag in all its topics.
    #[prost(btree_map = "string, uint64", tag = "2")]
    lags: BTreeMap<String, u64>,
    /// Each group's lag by topic. A node of an earlier release leaves this out.
    #[prost(btree_map = "string, message", tag = "3")]
    topic_lags: BTreeMap<String, TopicLags>,
}

#[derive(Default)]
pub struct Samples {
    own_lags: Mutex<BTreeMap<String, TopicLags>>,
    /// How many offsets were removed unread, for each group coordinated here that has lost any.
    own_removed_unread: Mutex<BTreeMap<String, u64>>,
    /// How many partitions are missing from each group's lag.
    own_unmeasured: Mutex<BTreeMap<String, u64>>,
    loads: Mutex<History<Load>>,
    lags: Mutex<HashMap<String, History<LagSample>>>,
}

fn note<T>(history: &mut History<T>, now: i64, sample: T, kept_ms: i64) {
    while history.len() >= MAX_SAMPLES || history.front().is_some_and(|(at, _)| *at < now - kept_ms)
    {
        history.pop_front();
    }
    history.push_back((now, sample));
}

impl Samples {
    pub fn load_history(&self) -> History<Load> {
        self.loads.lock().clone()
    }

    /// A group's lag in the topics that pass `is_shown`.
    pub fn lag_history(&self, group: &str, is_shown: impl Fn(&str) -> bool) -> History<u64> {
        let history = self.lags.lock().get(group).cloned().unwrap_or_default();
        let mut decided = HashMap::new();
        let mut is_counted = |name: &Arc<str>| {
            let decision = decided.entry(name.clone());
            *decision.or_insert_with(|| is_shown(name))
        };
        let total = |(at, sample): (i64, LagSample)| (at, sample.total_in(&mut is_counted));
        history.into_iter().map(total).collect()
    }

    fn report(&self, traffic: [u64; 3], elapsed: Duration) -> Report {
        let rate = |count: u64| (count as f64 / elapsed.as_secs_f64()).round() as u64;
        let [written_records, written_bytes, read_bytes] = traffic;
        let load = Load {
            written_records_per_second: rate(written_records),
            written_bytes_per_second: rate(written_bytes),
            read_bytes_per_second: rate(read_bytes),
            disk_free_bytes: METRICS.disk_free_bytes.get() as u64,
            disk_size_bytes: METRICS.disk_size_bytes.get() as u64,
            journal_bytes: METRICS.journal_bytes.get() as u64,
        };
        let topic_lags = self.own_lags.lock().clone();
        let total = |(group, lags): (&String, &TopicLags)| (group.clone(), lags.total());
        Report {
            load: Some(load),
            lags: topic_lags.iter().map(total).collect(),
            topic_lags,
        }
    }

    fn remember(&self, now: i64, reports: impl Iterator<Item = Report>) {
        let mut total = Load::default();
        let mut lags = self.lags.lock();
        let age = |history: &History<LagSample>| {
            history.back().map_or(i64::MAX, |(at, _)| (now - at).abs())
        };
        for mut report in reports {
            let load = report.load.unwrap_or_default();
            let add = |sum: &mut u64, more| *sum = sum.saturating_add(more);
            let records = load.written_records_per_second;
            let bytes = load.written_bytes_per_second;
            add(&mut total.written_records_per_second, records);
            add(&mut total.written_bytes_per_second, bytes);
            add(&mut total.read_bytes_per_second, load.read_bytes_per_second);
            for (group, lag) in report.lags {
                let measured = report.topic_lags.remove(&group);
                let history = lags.entry(group).or_default();
                if age(history) > LAG_INTERVAL_MS {
                    let measured = measured.unwrap_or_else(|| TopicLags::anywhere(lag));
                    let sample = LagSample::new(measured, history.back().map(|(_, last)| last));
                    note(history, now, sample, LAG_KEPT_MS);
                }
            }
        }
        lags.retain(|_, history| age(history) < LAG_SILENCE_MS);
        note(&mut self.loads.lock(), now, total, LOAD_KEPT_MS);
    }
}

/// Measures this node, and remembers what every node has measured.
pub struct Monitor {
    pub(crate) metadata: Arc<MetadataClient>,
    pub(crate) router: Arc<LeaderRouter>,
    pub(crate) replication: Arc<Replication>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) shards: Arc<Shards>,
    pub(crate) health: Arc<ClusterHealth>,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) samples: Samples,
}

impl Monitor {
    /// Measures and remembers, for as long as the node runs.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let catalog = self.metadata.joined().await;
        tokio::select! {
            never = self.exchange_reports(catalog) => never,
            never = self.measure_lags(catalog) => never,
        }
    }

    async fn exchange_reports(&self, catalog: &Catalog) -> Infallible {
        let mut since = Instant::now();
        let mut version = 0;
        loop {
            next_tick(TICK).await;
            let elapsed = std::mem::replace(&mut since, Instant::now()).elapsed();
            let report = self.samples.report(self.traffic.take(), elapsed);
            let peers = self.replication.peers();
            peers.publish(report.encode_to_vec().into());
            let nodes = catalog.nodes().into_iter();
            let reports = nodes.filter_map(|node| self.report_of(node));
            self.samples.remember(now_ms(), reports);
            if std::mem::replace(&mut version, catalog.version()) != version {
                METRICS.topics.retain(|name| catalog.topic(name).is_some());
            }
        }
    }

    fn report_of(&self, node: NodeId) -> Option<Report> {
        Report::decode(self.replication.peers().report(node)?).ok()
    }

    pub(crate) fn load(&self, node: NodeId) -> Option<Load> {
        self.report_of(node)?.load
    }

    /// Refreshes the gauges that are computed on demand, and renders all metrics.
    pub(crate) async fn metrics(&self) -> String {
        let is_ready = self.health.readiness().await.is_ok();
        METRICS.ready.set(is_ready.into());
        let census = self.health.census();
        let unled_shards = census.unled_shards;
        for (gauge, count) in [
            (&METRICS.nodes_up, census.nodes_up),
            (&METRICS.nodes_down, census.nodes_down),
            (&METRICS.replicas, census.replicas),
            (&METRICS.partitions_led, census.led),
            (&METRICS.replicas_out_of_sync, census.out_of_sync),
            (&METRICS.partitions_without_leader, census.unled),
            (&METRICS.coordinator_shards_without_leader, unled_shards),
        ] {
            gauge.set(count.into());
        }
        // Held to the end, so that another scrape does not find the series gone.
        let lags = self.samples.own_lags.lock();
        METRICS.group_lag.reset();
        for (group, lag) in &*lags {
            let gauge = METRICS.group_lag.with_label_values(&[group]);
            gauge.set(lag.total() as i64);
        }
        for (gauges, counts) in [
            (
                &METRICS.group_removed_unread,
                &self.samples.own_removed_unread,
            ),
            (&METRICS.group_unmeasured, &self.samples.own_unmeasured),
        ] {
            gauges.reset();
            for (group, &count) in &*counts.lock() {
                gauges.with_label_values(&[group]).set(count as i64);
            }
        }
        METRICS.render()
    }
}

//! Every metric that a node has. The other crates count into [`METRICS`], and the HTTP front shows it.
//!
//! The crate knows nothing of what it counts. Each series exists from the start, and each label has a bounded set of
//! values. Start with [`Metrics`].

mod topics;

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    TextEncoder,
};

pub use prometheus::TEXT_FORMAT;
pub use topics::{TopicMetrics, Topics};

/// This process's metrics. A process runs one node.
pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

const SECONDS: [f64; 16] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    30.0,
];

/// The metrics.
#[allow(missing_docs, reason = "their help texts say it")]
pub struct Metrics {
    registry: Registry,
    pub topics: Topics,
    pub write_seconds: Histogram,
    pub read_seconds: Histogram,
    pub sync_seconds: Histogram,
    pub refused_writes: IntCounter,
    pub unconfirmed_writes: IntCounter,
    pub grpc_requests: IntCounter,
    pub kafka_requests: IntCounter,
    pub http_requests: IntCounter,
    pub connections: IntGauge,
    pub unsent_bytes: IntGauge,
    pub arriving_bytes: IntGauge,
    pub shed_connections: IntCounter,
    pub failed_logins: IntCounter,
    pub denials: IntCounter,
    pub committed_transactions: IntCounter,
    pub aborted_transactions: IntCounter,
    pub refused_peers: IntCounter,
    pub tls_reloads: IntCounter,
    pub tls_files_unusable: IntGauge,
    pub tls_node_expiry: IntGauge,
    pub tls_ca_expiry: IntGauge,
    pub leader_changes: IntCounter,
    pub peer_disconnects: IntCounter,
    pub ready: IntGauge,
    pub nodes_up: IntGauge,
    pub nodes_down: IntGauge,
    pub replicas: IntGauge,
    pub partitions_led: IntGauge,
    pub partitions_without_leader: IntGauge,
    pub coordinator_shards_without_leader: IntGauge,
    pub replicas_out_of_sync: IntGauge,
    pub groups: IntGauge,
    pub evictions: IntCounter,
    pub group_lag: IntGaugeVec,
    pub group_removed_unread: IntGaugeVec,
    pub group_unmeasured: IntGaugeVec,
    pub journal_written_bytes: IntCounter,
    pub journal_bytes: IntGauge,
    pub disk_free_bytes: IntGauge,
    pub disk_size_bytes: IntGauge,
    pub disk_full: IntGauge,
    pub damaged_files: IntGauge,
    pub repaired_files: IntCounter,
    pub repaired_logs: IntCounter,
    pub repaired_batches: IntCounter,
}

/// Makes metrics and registers them.
struct Maker(Registry);

impl Maker {
    fn add<M: Collector + Clone + 'static>(&self, made: prometheus::Result<M>) -> M {
        let added =
            made.and_then(|metric| self.0.register(Box::new(metric.clone())).map(|()| metric));
        added.expect("the names are valid, and each is used once")
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::new(name, help))
    }

    fn counters(&self, name: &str, label: &str, help: &str) -> IntCounterVec {
        self.add(IntCounterVec::new(Opts::new(name, help), &[label]))
    }

    fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.add(IntGauge::new(name, help))
    }

    fn gauges(&self, name: &str, label: &str, help: &str) -> IntGaugeVec {
        self.add(IntGaugeVec::new(Opts::new(name, help), &[label]))
    }

    fn times(&self, name: &str, help: &str) -> Histogram {
        let options = HistogramOpts::new(name, help).buckets(SECONDS.into());
        self.add(Histogram::with_opts(options))
    }
}

impl Metrics {
    #[rustfmt::skip]
    fn new() -> Self {
        let new = Maker(Registry::new());
        new.gauges("millrace_build_info", "version", "Always 1").with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let failures = new.counters("millrace_failed_writes_total", "outcome", "Writes that were not acknowledged");
        let requests = new.counters("millrace_requests_total", "protocol", "Requests. A gRPC stream counts once");
        let nodes = new.gauges("millrace_nodes", "state", "The cluster's nodes, as this one sees them");
        let expiries = new.gauges("millrace_tls_expiry_timestamp_seconds", "certificate", "When a certificate in use expires, or 0 if there is none");
        let repairs = new.counters("millrace_repairs_total", "kind", "Damage that has been repaired");
        Self {
            topics: Topics::new([
                new.counters("millrace_produced_records_total", "topic", "Records acknowledged through this node"),
                new.counters("millrace_produced_bytes_total", "topic", "The size of their batches, as sent"),
                new.counters("millrace_fetched_bytes_total", "topic", "The size of the batches read through this node"),
            ]),
            write_seconds: new.times("millrace_write_seconds", "From taking a batch until a majority has synced it"),
            read_seconds: new.times("millrace_read_seconds", "One read from one partition, without waiting for records"),
            sync_seconds: new.times("millrace_sync_seconds", "One write to the journal, with its sync"),
            refused_writes: failures.with_label_values(&["nothing_stored"]),
            unconfirmed_writes: failures.with_label_values(&["unknown"]),
            grpc_requests: requests.with_label_values(&["grpc"]),
            kafka_requests: requests.with_label_values(&["kafka"]),
            http_requests: requests.with_label_values(&["http"]),
            connections: new.gauge("millrace_connections", "Open connections to this node, from clients and peers"),
            unsent_bytes: new.gauge("millrace_unsent_bytes", "Responses that clients have not taken"),
            arriving_bytes: new.gauge("millrace_arriving_bytes", "Requests that have not all arrived, or that wait"),
            shed_connections: new.counter("millrace_shed_connections_total", "Connections closed because they held memory that other clients needed"),
            failed_logins: new.counter("millrace_failed_logins_total", "Wrong user names and passwords"),
            denials: new.counter("millrace_denials_total", "Things refused to a user who lacks the right"),
            committed_transactions: new.counter("millrace_committed_transactions_total", "Committed transactions that this node has finished"),
            aborted_transactions: new.counter("millrace_aborted_transactions_total", "Aborted transactions that this node has finished"),
            refused_peers: new.counter("millrace_refused_peers_total", "Connections to the peer address that gave no proof"),
            tls_reloads: new.counter("millrace_tls_reloads_total", "Times that changed certificates were taken into use"),
            tls_files_unusable: new.gauge("millrace_tls_files_unusable", "1 while the TLS files are faulty, and earlier ones are in use"),
            tls_node_expiry: expiries.with_label_values(&["node"]),
            tls_ca_expiry: expiries.with_label_values(&["ca"]),
            leader_changes: new.counter("millrace_leader_changes_total", "Times that a replica on this node became leader"),
            peer_disconnects: new.counter("millrace_peer_disconnects_total", "Times that this node found a connected peer to be down"),
            ready: new.gauge("millrace_ready", "1 while this node is caught up"),
            nodes_up: nodes.with_label_values(&["up"]),
            nodes_down: nodes.with_label_values(&["down"]),
            replicas: new.gauge("millrace_replicas", "Partitions that have a replica on this node"),
            partitions_led: new.gauge("millrace_partitions_led", "Partitions that this node leads"),
            partitions_without_leader: new.gauge("millrace_partitions_without_leader", "In the whole cluster, as this node sees it"),
            coordinator_shards_without_leader: new.gauge("millrace_coordinator_shards_without_leader", "Their groups cannot commit. As this node sees it"),
            replicas_out_of_sync: new.gauge("millrace_replicas_out_of_sync", "Of the partitions that this node leads"),
            groups: new.gauge("millrace_groups", "Consumer groups that this node coordinates"),
            evictions: new.counter("millrace_coordinator_evictions_total", "Idle groups and transactional ids that were deleted to make room for new ones"),
            group_lag: new.gauges("millrace_group_lag_records", "group", "Records that a group has yet to read, and can"),
            group_removed_unread: new.gauges("millrace_group_removed_unread_records", "group", "Offsets that were removed before a group got to them"),
            group_unmeasured: new.gauges("millrace_group_unmeasured_partitions", "group", "Partitions of a group whose lag is unknown"),
            journal_written_bytes: new.counter("millrace_journal_written_bytes_total", "Bytes written to the journal"),
            journal_bytes: new.gauge("millrace_journal_bytes", "The size of the journal's files"),
            disk_free_bytes: new.gauge("millrace_disk_free_bytes", "Free space on the data folder's disk"),
            disk_size_bytes: new.gauge("millrace_disk_size_bytes", "The size of that disk"),
            disk_full: new.gauge("millrace_disk_full", "1 while this node has no free disk space for records"),
            damaged_files: new.gauge("millrace_damaged_files", "Damaged journal files that are still needed"),
            repaired_files: repairs.with_label_values(&["file"]),
            repaired_logs: repairs.with_label_values(&["log"]),
            repaired_batches: repairs.with_label_values(&["batch"]),
            registry: new.0,
        }
    }

    /// All of them, in Prometheus's text format.
    pub fn render(&self) -> String {
        let text = TextEncoder::new().encode_to_string(&self.registry.gather());
        text.expect("gathering leaves out a family without series")
    }
}

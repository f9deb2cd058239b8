//! `bench`.

use std::fs;

use tempfile::TempDir;

use crate::harness::*;

#[tokio::test]
async fn a_local_run_reports_the_documented_figures_and_leaves_no_data() {
    let folder = TempDir::new().unwrap();
    let bench = millrace("bench --local --partitions 4 --duration 1s --rate 5000 --json --dir")
        .arg(folder.path());
    let report = bench.succeeds().await.json();

    assert!(
        (1..=5_001).contains(&report["records"].as_u64().unwrap()),
        "{report}"
    );
    for fault in ["lost", "duplicated", "reordered"] {
        assert_eq!(report[fault], 0, "{report}");
    }
    let [records, megabytes] =
        ["records_per_second", "megabytes_per_second"].map(|rate| report[rate].as_f64().unwrap());
    assert!((megabytes * 1e6 / records - 1024.0).abs() < 1.0, "{report}");
    for latency in ["ack_latency_ms", "end_to_end_latency_ms"] {
        let percentiles =
            ["p50", "p99", "p999"].map(|name| report[latency][name].as_f64().unwrap());
        assert!(percentiles[0] > 0.0 && percentiles.is_sorted(), "{report}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[tokio::test]
async fn a_run_against_a_cluster_deletes_its_topic_and_its_group() {
    let cluster = Cluster::start(3).await;
    let bench = cluster.cli(
        "bench --partitions 2 --duration 500ms --rate 2000 --producers 2 --consumers 2 --json",
    );
    assert!(bench.succeeds().await.json()["records"].as_u64().unwrap() > 0);
    assert_eq!(cluster.api(1).list().await, []);
    assert_eq!(cluster.client().admin().list_groups().await.unwrap(), []);
}

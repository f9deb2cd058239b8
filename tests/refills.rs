//! Replicas that are lost or have lost something, and what takes their place.

mod lone_nodes;
mod lone_replicas;
mod recovery;
mod regression;
mod slow_disks;
mod slow_links;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use millrace_client::NewTopic;

use crate::harness::*;

/// A value that is found nowhere else in a folder.
fn marker(number: u64) -> String {
    format!("<record {number:04}>")
}

/// Appends markers to a topic's partition 0, each as a batch of its own at the offset that it names.
async fn append_markers(api: &Api, topic: &str, numbers: Range<u64>) {
    for number in numbers {
        assert_eq!(api.append(topic, 0, &[&marker(number)]).await, number);
    }
}

/// Markers, each at the offset that it names.
fn in_place(numbers: Range<u64>) -> Vec<(u64, String)> {
    numbers.map(|it| (it, marker(it))).collect()
}

/// Each of a topic's committed records, as its offset and its value.
async fn records(cluster: &Cluster, topic: &str) -> Vec<(u64, String)> {
    let line = format!("consume {topic} --json --until-end");
    let lines = cluster.cli(&line).succeeds().await.json_lines();
    lines.into_iter().map(record_of).collect()
}

/// The offset and the value in a line of `consume --json`.
fn record_of(line: serde_json::Value) -> (u64, String) {
    let value = line["value"].as_str().unwrap();
    (line["offset"].as_u64().unwrap(), value.into())
}

async fn create(cluster: &Cluster, topic: &str, partitions: u32, replicas: u32) {
    let new = NewTopic::new(topic)
        .partitions(partitions)
        .replicas(replicas);
    cluster.client().admin().create_topic(new).await.unwrap();
}

async fn holders(cluster: &Cluster, topic: &str, partition: usize) -> Vec<u32> {
    let mut described = cluster.api(1).describe(topic).await.unwrap();
    described.partitions.swap_remove(partition).replicas
}

fn set_aside(cluster: &Cluster, id: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(cluster.data_dir(id)).unwrap();
    let paths = entries.map(|it| it.unwrap().path());
    let is_set_aside = |path: &PathBuf| path.to_string_lossy().contains("/damaged-");
    paths.filter(is_set_aside).collect()
}

/// The journal file that holds `text`, its bytes, and where in them the text is.
fn find_in_journal(dir: &Path, text: &str) -> Option<(PathBuf, Vec<u8>, usize)> {
    fs::read_dir(dir.join("journal")).ok()?.find_map(|entry| {
        let path = entry.ok()?.path();
        let bytes = fs::read(&path).ok()?;
        let mut windows = bytes.windows(text.len());
        let at = windows.position(|it| it == text.as_bytes())?;
        Some((path, bytes, at))
    })
}

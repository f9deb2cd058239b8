//! Rot in a node's files: what is served meanwhile, how it is repaired, and what `millrace check` says of it.

mod batches;
mod erasure;
mod files;
mod links;
mod match_index;
mod open_files;
mod private;
mod stored;

use std::path::PathBuf;

use crate::harness::*;

/// A value that is found nowhere else in a folder.
fn marker(number: u64) -> String {
    format!("<record {number:04}>")
}

/// Appends markers to `log`, each as a batch of its own.
async fn append_markers(api: &Api, numbers: std::ops::Range<u64>) {
    for number in numbers {
        assert_eq!(api.append("log", 0, &[&marker(number)]).await, number);
    }
}

fn markers(count: u64) -> Vec<String> {
    (0..count).map(marker).collect()
}

/// Resolves once each live replica of `log` has applied all that it has acknowledged.
async fn level(cluster: &Cluster) {
    let admin = cluster.client().admin();
    admin.trim_topic("log", 0, 0).await.unwrap();
}

/// Nodes that cache nothing, with `count` markers in `log`.
async fn with_markers(size: u32, count: u64) -> Cluster {
    let mut cluster = Cluster::start_with(size, &["cache.bytes=0"]).await;
    cluster.set(&["scrub.bytes.per.second=1GiB"]);
    cluster.api(1).create("log", 1).await;
    append_markers(&cluster.api(1), 0..count).await;
    level(&cluster).await;
    cluster
}

fn check(cluster: &Cluster, id: u32) -> Command {
    millrace("check --json").arg(cluster.data_dir(id))
}

/// What `millrace check` says will be done about a stopped node's damage.
async fn remedies(cluster: &Cluster, id: u32) -> Vec<String> {
    let report = check(cluster, id).exits(1).await.json();
    let problems = report["problems"].as_array().unwrap().iter();
    let mut remedies: Vec<_> = problems
        .map(|it| it["remedy"].as_str().unwrap().to_owned())
        .collect();
    remedies.dedup();
    remedies
}

fn set_aside(cluster: &Cluster, id: u32) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(cluster.data_dir(id)).unwrap();
    let paths = entries.map(|it| it.unwrap().path());
    paths
        .filter(|it| {
            it.file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .starts_with("damaged")
        })
        .collect()
}

/// Waits until the cluster is healthy, and a copy of a running node's folder passes the check.
async fn until_repaired(cluster: &mut Cluster, id: u32) {
    let copy = cluster.data_dir(id).with_extension("copy");
    eventually("the node has repaired its folder", async || {
        cluster.healthy().await;
        cluster.node(id).signal(rustix::process::Signal::STOP);
        let copying =
            shell(r#"rm -rf "$TO" && cp -a "$FROM" "$TO""#).env("FROM", cluster.data_dir(id));
        copying.env("TO", &copy).spawn().ends().await;
        cluster.node(id).signal(rustix::process::Signal::CONT);
        let mut check = millrace("check").arg(&copy).spawn();
        let is_sound = check.ends().await.success() && set_aside(cluster, id).is_empty();
        require(check.output().text().to_owned(), |_| is_sound)
    })
    .await;
    cluster.healthy().await;
}

/// Stops the cluster, and checks that a node's own disk is sound and has these values in `log`.
async fn assert_holds(cluster: &mut Cluster, id: u32, expected: &[String]) {
    level(cluster).await;
    cluster.stop_all().await;
    assert_eq!(check(cluster, id).succeeds().await.json()["damaged"], false);
    cluster.launch(id);
    let api = cluster.api(id);
    api.status().await;
    assert_eq!(
        values(&api.read_range("log", 0, 0..expected.len() as u64).await),
        expected
    );
}

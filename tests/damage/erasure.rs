//! Deleted bytes leave the disk, however much of their files is live.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use millrace_client::NewTopic;
use millrace_proto::v1;

use super::*;
use crate::storm::rig::Rig;

const HALF_A_DAY_AND_A_MINUTE: i64 = 12 * 3600 + 60;

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let inside = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => vec![path],
    };
    entries.flat_map(|entry| inside(entry.path())).collect()
}

/// The files of all nodes that hold `text`.
fn holding(cluster: &Cluster, text: &str) -> Vec<PathBuf> {
    let mut all = Vec::from_iter(cluster.ids().flat_map(|id| files(&cluster.data_dir(id))));
    all.retain(|path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text));
    all
}

fn let_half_a_day_pass(rig: &Rig) {
    for id in rig.cluster.ids() {
        rig.set(id, |it| it.clock_ahead_seconds += HALF_A_DAY_AND_A_MINUTE);
    }
}

/// Waits until no file holds a value that begins with "gone-".
async fn until_erased(rig: &Rig) {
    // A node starts to count when it has noticed a deletion, so the clocks keep running fast.
    let mut jumped = Instant::now();
    eventually("the deleted bytes are gone", async || {
        if jumped.elapsed() > Duration::from_secs(2) {
            jumped = Instant::now();
            let_half_a_day_pass(rig);
        }
        require(holding(&rig.cluster, "gone-"), Vec::is_empty)
    })
    .await;
}

/// Waits until a node has looked at what is overdue, which it shows by writing sled afresh.
async fn until_sled_is_rewritten(rig: &Rig) {
    let sled = rig.cluster.data_dir(1).join("sled");
    let before = files(&sled);
    let_half_a_day_pass(rig);
    eventually("sled is written afresh", async || {
        require(files(&sled), |now| {
            !now.iter().any(|it| before.contains(it))
        })
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn deleted_records_users_and_groups_leave_files_that_stay_mostly_live() {
    let mut rig = Rig::start(3, &["compaction.interval.ms=50ms"]).await;
    let (api, admin) = (rig.cluster.api(1), rig.cluster.client().admin());
    let topic = |name| {
        NewTopic::new(name)
            .partitions(1)
            .config("retention.ms", "-1")
    };
    for topic in [
        topic("log"),
        topic("deleted"),
        // With a size limit it is looked at twice a second.
        topic("trimmed").config("retention.bytes", "1000000000"),
        (topic("compacted").config("cleanup.policy", "compact"))
            .config("max.compaction.lag.ms", "1"),
    ] {
        admin.create_topic(topic).await.unwrap();
    }
    let live = "<live>".repeat(100_000);
    api.append("log", 0, &[&live]).await;
    api.append("deleted", 0, &["gone-with-its-topic"]).await;
    api.append("trimmed", 0, &["gone-in-a-whole-batch"]).await;
    api.append("trimmed", 0, &["gone-from-half-a-batch", "stays"])
        .await;
    admin
        .create_user("gone-user", "a long password", false)
        .await
        .unwrap();
    let commit = v1::CommitOffsetsRequest {
        group: "gone-group".into(),
        offsets: vec![group_offset("log", 0, 0)],
    };
    api.groups().commit_offsets(commit).await.unwrap();
    for value in ["gone-by-compaction", "newer"] {
        let write = to_partition("compacted", 0, vec![keyed("key", value)]);
        api.produce(write).await.unwrap();
    }
    admin.delete_topic("deleted").await.unwrap();
    admin.trim_topic("trimmed", 0, 2).await.unwrap();
    admin.delete_user("gone-user").await.unwrap();
    admin.delete_group("gone-group").await.unwrap();
    assert!(!holding(&rig.cluster, "gone-").is_empty());
    rig.cluster.stop(2).await;
    rig.launch(2);

    until_erased(&rig).await;

    let settled = holding(&rig.cluster, "<live>");
    for _ in 0..2 {
        until_sled_is_rewritten(&rig).await;
    }
    assert_eq!(holding(&rig.cluster, "<live>"), settled);
    rig.cluster.stop_all().await;
    check(&rig.cluster, 1).succeeds().await;
    rig.cluster.ids().for_each(|id| rig.launch(id));
    rig.cluster.healthy().await;
    assert!(!rig.cluster.node(1).output().stderr.contains("rebuilding"));
    assert!(api.read_values("log").await == [[live]]);
    assert_eq!(values(&api.read_range("trimmed", 0, 2..3).await), ["stays"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_batch_without_a_healthy_copy_keeps_no_deleted_record_on_the_disk() {
    let mut rig = Rig::start(1, &["scrub.bytes.per.second=1GiB"]).await;
    let (api, admin) = (rig.cluster.api(1), rig.cluster.client().admin());
    let log = NewTopic::new("log").partitions(1);
    admin
        .create_topic(log.config("retention.ms", "-1"))
        .await
        .unwrap();
    api.create("deleted", 1).await;
    api.append("deleted", 0, &["gone-with-its-topic"]).await;
    api.append("log", 0, &["rotten, and still legible"]).await;
    api.append("log", 0, &["sound"]).await;
    rig.cluster.stop(1).await;
    garble(&rig.cluster.data_dir(1), "rotten");
    rig.launch(1);
    admin.delete_topic("deleted").await.unwrap();

    until_erased(&rig).await;
    assert!(!holding(&rig.cluster, "still legible").is_empty());
    let read = api.fetch(fetch_request("log", 0, 0)).await;
    assert_refused(read, v1::ErrorCode::Damaged);
    assert_eq!(values(&api.read_range("log", 0, 1..2).await), ["sound"]);
}

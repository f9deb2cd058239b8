//! Records that are removed, and the space that comes back.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use millrace_client::{ConfigChange, ErrorCode, NewTopic, StartAt};
use millrace_proto::v1;
use serde_json::json;

use crate::harness::*;

const MIB: u64 = 1 << 20;

fn journal_bytes(cluster: &Cluster, id: u32) -> u64 {
    let files = fs::read_dir(cluster.data_dir(id).join("journal")).unwrap();
    // A file may be removed between the listing and the look at it.
    files
        .filter_map(|file| file.ok()?.metadata().ok())
        .map(|file| file.len())
        .sum()
}

pub async fn until_every_journal_is_under(cluster: &Cluster, bytes: u64) {
    eventually("space has come back", async || {
        let sizes = cluster.ids().map(|id| journal_bytes(cluster, id));
        require(Vec::from_iter(sizes), |sizes| {
            sizes.iter().all(|&size| size < bytes)
        })
    })
    .await;
}

async fn create(cluster: &Cluster, name: &str, partitions: u32, (setting, value): (&str, &str)) {
    let topic = NewTopic::new(name)
        .partitions(partitions)
        .config(setting, value);
    cluster.client().admin().create_topic(topic).await.unwrap();
}

/// In each round, writes a batch of ten records and 1 MB to `busy`, and the round's number to `quiet`.
async fn write_mixed(api: &Api, rounds: Range<u32>) {
    let value = "x".repeat(100_000);
    for round in rounds {
        api.append("busy", 0, &[&*value; 10]).await;
        api.append("quiet", 0, &[&round.to_string()]).await;
    }
}

async fn assert_quiet_is_whole(cluster: &Cluster, count: u32) {
    for id in cluster.ids() {
        let expected = Vec::from_iter((0..count).map(|it| it.to_string()));
        assert_eq!(cluster.api(id).read_values("quiet").await, [expected]);
    }
}

#[tokio::test]
async fn a_trim_removes_records_on_every_node_for_good_and_offsets_go_on() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["a", "b", "c"]).await;
    let trim =
        |options: &str| cluster.cli(&format!("topic trim log --partition 0 --json {options}"));
    trim("--before 2")
        .exits(2)
        .await
        .complains_of(&["--yes", "remove 2 records"]);
    trim("--before 4 --yes")
        .exits(1)
        .await
        .complains_of(&["at most its end, 3"]);
    for before in [2, 1] {
        let report = trim(&format!("--before {before} --yes"))
            .succeeds()
            .await
            .json();
        assert_eq!(
            report,
            json!({"name": "log", "partition": 0, "start_offset": 2})
        );
    }
    for _restart in 0..2 {
        assert_eq!(
            cluster.printed("consume log --until-end --from 1h").await,
            "c\n"
        );
        for id in cluster.ids() {
            let refusal = cluster.api(id).fetch(fetch_request("log", 0, 1)).await;
            assert_mentions(
                &assert_refused(refusal, v1::ErrorCode::OffsetOutOfRange),
                &["from 2 up to 3"],
            );
        }
        cluster.kill_all();
        cluster.launch_all().await;
    }
    assert_eq!(
        cluster.client().admin().trim_topic("log", 0, 3).await,
        Ok(3)
    );
    assert_eq!(cluster.api(2).append("log", 0, &["d"]).await, 3);
}

#[tokio::test]
async fn records_go_once_they_have_been_stored_for_the_retention_time_whatever_their_timestamps() {
    let cluster = Cluster::start(3).await;
    create(&cluster, "brief", 1, ("retention.ms", "2s")).await;
    create(&cluster, "compacted", 1, ("cleanup.policy", "compact")).await;
    let at_once = ConfigChange::new().set("retention.ms", "1");
    cluster
        .client()
        .admin()
        .alter_topic("compacted", at_once)
        .await
        .unwrap();
    let (api, started) = (cluster.api(1), Instant::now());
    for topic in ["compacted", "brief"] {
        let records = [0, i64::MAX].map(|it| v1::Record {
            timestamp: Some(it),
            ..keyed("k", "v")
        });
        api.produce(to_partition(topic, 0, records.into()))
            .await
            .unwrap();
    }
    api.partitions_when("brief", "the records are gone", |it| {
        it.start_offset == Some(2)
    })
    .await;
    assert!(started.elapsed() >= Duration::from_secs(2));
    assert_eq!(api.read("compacted").await[0].len(), 2);
}

#[tokio::test]
async fn a_busy_topics_space_comes_back_though_it_shares_files_with_a_quiet_one_and_nodes_crash() {
    let mut cluster = Cluster::start(3).await;
    create(&cluster, "busy", 1, ("retention.bytes", "2.5MB")).await;
    create(&cluster, "quiet", 1, ("retention.ms", "-1")).await;
    for round in 0..4 {
        write_mixed(&cluster.api(1), round * 15..round * 15 + 15).await;
        cluster.kill_all();
        cluster.launch_all().await;
    }
    let kept = cluster
        .api(1)
        .partitions_when("busy", "three batches are left", |it| {
            it.start_offset == Some(570)
        })
        .await;
    assert_eq!(kept[0].end_offset, Some(600));
    until_every_journal_is_under(&cluster, 10 * MIB).await;

    cluster.kill_all();
    cluster.launch_all().await;
    assert_quiet_is_whole(&cluster, 60).await;
    assert_eq!(
        cluster.api(3).read_range("busy", 0, 570..600).await.len(),
        30
    );
}

#[tokio::test]
async fn a_deleted_topics_space_comes_back_also_on_a_node_that_was_down() {
    let mut cluster = Cluster::start(3).await;
    for topic in ["busy", "quiet"] {
        cluster.api(1).create(topic, 1).await;
    }
    write_mixed(&cluster.api(1), 0..20).await;
    cluster.kill(3);
    cluster.client().admin().delete_topic("busy").await.unwrap();
    cluster.bring_back(3).await;
    until_every_journal_is_under(&cluster, 4 * MIB).await;
    assert_quiet_is_whole(&cluster, 20).await;
}

#[tokio::test]
async fn a_replica_that_missed_removed_records_fetches_only_what_is_left() {
    let mut cluster = Cluster::start_with(3, &["raft.log.bytes=1KiB"]).await;
    for topic in ["busy", "quiet"] {
        cluster.api(1).create(topic, 1).await;
    }
    write_mixed(&cluster.api(1), 0..2).await;
    cluster.kill(3);
    write_mixed(&cluster.api(1), 2..20).await;
    // Within a batch.
    assert_eq!(
        cluster.client().admin().trim_topic("busy", 0, 185).await,
        Ok(185)
    );
    eventually("the others have let go of them", async || {
        require([1, 2].map(|id| journal_bytes(&cluster, id)), |it| {
            it.iter().all(|&size| size < 8 * MIB)
        })
    })
    .await;
    cluster.bring_back(3).await;
    assert_mentions(&cluster.node(3).output().stderr, &["fetched offsets"]);
    until_every_journal_is_under(&cluster, 8 * MIB).await;

    cluster.kill(1);
    cluster.kill(2);
    assert_eq!(
        cluster.api(3).read_range("busy", 0, 185..200).await.len(),
        15
    );
    assert!(
        cluster
            .api(3)
            .fetch(fetch_request("busy", 0, 10))
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_group_whose_place_was_removed_is_told_and_goes_on_from_the_first_record_left() {
    let cluster = Cluster::with_log(1).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.deal("log", 1, 0..5).await;
    for group in ["early", "late", "timed"] {
        admin.commit_offsets(group, [(log(0), 1)]).await.unwrap();
    }
    admin.trim_topic("log", 0, 3).await.unwrap();
    for (options, printed, warning) in [
        ("--group early", "3\n4\n", Some("goes on from 3")),
        ("--group late --from end", "3\n4\n", Some("goes on from 3")),
        (
            "--group timed --from 2100-01-01T00:00:00Z",
            "3\n4\n",
            Some("goes on from 3"),
        ),
        ("--group new", "3\n4\n", None),
    ] {
        let output = cluster
            .cli(&format!("consume log --until-end {options}"))
            .succeeds()
            .await;
        assert_eq!(
            (output.text(), output.stderr.contains("removed")),
            (printed, warning.is_some())
        );
        output.complains_of(warning.as_slice());
    }
    assert_eq!(cluster.committed("late").await, "log-0=5");
}

#[tokio::test]
async fn a_reader_from_the_start_goes_on_past_removed_records_and_one_from_an_offset_fails() {
    let cluster = Cluster::start(1).await;
    for topic in ["busy", "quiet"] {
        cluster.api(1).create(topic, 1).await;
    }
    // More than a node sends ahead.
    write_mixed(&cluster.api(1), 0..20).await;
    let client = cluster.client();
    let mut from_start = client.reader("busy", 0, StartAt::Start).await.unwrap();
    let mut from_offset = client.reader("busy", 0, StartAt::Offset(0)).await.unwrap();
    assert_eq!(from_start.next().await.unwrap().offset, 0);
    client.admin().trim_topic("busy", 0, 190).await.unwrap();

    let mut offsets = Vec::new();
    while offsets.last() != Some(&199) {
        offsets.push(
            within_deadline("it goes on", from_start.next())
                .await
                .unwrap()
                .offset,
        );
    }
    assert!(offsets.is_sorted() && offsets.contains(&190) && !offsets.contains(&189));
    assert_eq!(
        from_offset.next().await.unwrap_err().code(),
        ErrorCode::OffsetOutOfRange
    );
}

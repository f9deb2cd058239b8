//! The data folders of format 1 in `format-1/`, which commit `a01b7af` wrote. They never change.

use millrace_client::{Client, Grant, NewTopic, Resource, Right, TopicPartition};
use millrace_proto::v1::{self, Verdict};
use millrace_record::Batch;

use crate::harness::*;
use crate::storm::rig::Rig;

const PASSWORD: &str = "correct horse";
/// So that the test does not depend on the day on which it runs.
const FOR_EVER: (&str, &str) = ("retention.ms", "-1");
const KEYS: usize = 20;

/// `stopped` is from a clean stop. `killed` is from a `kill -9`, so its keys are rebuilt and its Raft logs replayed.
fn archive(name: &str) -> String {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    format!("{root}/tests/upgrade/format-1/{name}.tar.gz")
}

fn mailer_grant() -> Grant {
    Grant::new("mailer", Right::Read, Resource::Topic("awkward".into()))
}

/// A record for each key, with the round as its value.
fn round_of_keys(round: usize) -> Vec<v1::Record> {
    let record = |key| keyed(&format!("key-{key}"), &round.to_string());
    (0..KEYS).map(record).collect()
}

#[tokio::test]
#[ignore = "writes the folders, with the released binary"]
async fn write() {
    for name in ["stopped", "killed"] {
        let mut cluster = Cluster::unstarted(1).await;
        cluster.program = released_binary();
        cluster.set(&["compaction.interval.ms=50"]);
        cluster.launch_all().await;
        fill(&cluster).await;
        match name {
            "stopped" => cluster.stop(1).await,
            _ => cluster.kill(1),
        }
        let pack = r#"tar --sparse --numeric-owner --exclude ballast -czf "$0" -C "$1" ."#;
        shell(pack)
            .arg(archive(name))
            .arg(cluster.data_dir(1))
            .succeeds()
            .await;
    }
}

async fn fill(cluster: &Cluster) {
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let topic = |name| {
        NewTopic::new(name)
            .partitions(1)
            .config(FOR_EVER.0, FOR_EVER.1)
    };
    let table = topic("table").config("cleanup.policy", "compact");
    for topic in [
        topic("awkward"),
        topic("log"),
        topic("resized"),
        topic("deleted"),
        table,
    ] {
        admin.create_topic(topic).await.unwrap();
    }
    for round in 0..3 {
        api.produce(to_topic("table", round_of_keys(round)))
            .await
            .unwrap();
    }
    eventually("the table is compacted", async || {
        let fetched = api.fetch(fetch_request("table", 0, 0)).await.unwrap();
        require(fetched.records.len(), |&count| count == KEYS)
    })
    .await;
    for (round, partitions) in [4, 2, 2].into_iter().enumerate() {
        api.produce(to_topic("resized", round_of_keys(round)))
            .await
            .unwrap();
        api.resize("resized", partitions).await.unwrap();
    }
    admin.delete_topic("deleted").await.unwrap();
    admin.create_user("mailer", PASSWORD, false).await.unwrap();
    admin.grant([mailer_grant()]).await.unwrap();
    api.produce(to_partition("awkward", 0, awkward_records()))
        .await
        .unwrap();
    api.append("log", 0, &["trimmed", "plain"]).await;
    admin.trim_topic("log", 0, 1).await.unwrap();
    let read = "consume awkward --group readers --count 5 --json";
    cluster.cli(read).succeeds().await;

    let mut transactor = Transactor::start_with(&api, "payer", 3_600_000)
        .await
        .unwrap();
    for (value, verdict) in [("committed", Verdict::Commit), ("aborted", Verdict::Abort)] {
        transactor.write(0, &[value]).await.unwrap();
        transactor.end(verdict).await.unwrap();
    }
    transactor.write(0, &["open"]).await.unwrap();
    transactor.send_offset("", 2).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_folder_that_the_release_stopped_opens_whole() {
    open("stopped", 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_folder_that_the_release_was_killed_on_opens_whole_years_later() {
    open("killed", 1000 * 24 * 3600).await;
}

async fn open(name: &str, seconds_later: i64) {
    let mut rig = Rig::around(Cluster::unstarted(1).await).await;
    let unpack = shell(r#"mkdir -p "$1" && tar -xzf "$0" -C "$1""#).arg(archive(name));
    unpack.arg(rig.cluster.data_dir(1)).succeeds().await;
    millrace("check")
        .arg(rig.cluster.data_dir(1))
        .succeeds()
        .await;
    rig.set(1, |machine| machine.clock_ahead_seconds = seconds_later);
    rig.launch(1);
    rig.cluster.healthy().await;
    assert_topics(&rig.cluster).await;
    assert_keys(&rig.cluster).await;
    assert_groups_and_transactions(&rig.cluster).await;

    rig.cluster.stop(1).await;
    let locked = rig.cluster.serve(1, &[]).file("password", PASSWORD);
    rig.launch_as(1, locked.arg("--set=auth.admin.password.file=password"));
    assert_users(&rig.cluster).await;
}

async fn assert_topics(cluster: &Cluster) {
    let api = cluster.api(1);
    let topics = api.list().await;
    let shapes = Vec::from_iter(
        topics
            .iter()
            .map(|topic| (&*topic.name, topic.partition_count)),
    );
    assert_eq!(
        shapes,
        [("awkward", 1), ("log", 1), ("resized", 2), ("table", 1)]
    );
    let numbered = (0..)
        .zip(awkward_records())
        .map(|(offset, record)| v1::Record {
            offset: Some(offset),
            ..record
        });
    assert_eq!(api.read("awkward").await, [Vec::from_iter(numbered)]);

    // The topic keeps the default limit of its day.
    let large = cluster.cli("produce awkward --format raw");
    large.input(vec![b'x'; 5 << 20]).succeeds().await;
}

async fn assert_keys(cluster: &Cluster) {
    let fetched = cluster
        .api(1)
        .fetch(fetch_request("table", 0, 0))
        .await
        .unwrap();
    assert_eq!(values(&fetched.records), ["2"; KEYS]);
    assert_eq!(fetched.records[0].offset(), 2 * KEYS as u64);

    let read = cluster.cli("consume resized --group fresh --until-end --json");
    let records = read.succeeds().await.json_lines();
    for key in 0..KEYS {
        let of_key = records
            .iter()
            .filter(|record| record["key"] == format!("key-{key}"));
        assert_eq!(
            Vec::from_iter(of_key.map(|record| &record["value"])),
            ["0", "1", "2"]
        );
    }
    assert!(records.iter().any(|record| record["partition"] == 3));
}

async fn assert_groups_and_transactions(cluster: &Cluster) {
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let offsets = async |group| Vec::from_iter(admin.committed_offsets(group).await.unwrap());
    assert_eq!(
        offsets("readers").await,
        [(TopicPartition::new("awkward", 0), 5)]
    );
    assert_eq!(offsets(GROUP).await, []);
    let committed = async || values(&api.fetch(fetch_request("log", 0, 1)).await.unwrap().records);
    assert_eq!(committed().await, ["plain", "committed"]);
    assert_refused(
        api.fetch(fetch_request("log", 0, 0)).await,
        v1::ErrorCode::OffsetOutOfRange,
    );

    let request = v1::FetchRequest {
        format: v1::Format::Batches.into(),
        isolation: v1::Isolation::Uncommitted.into(),
        ..fetch_request("log", 0, 1)
    };
    let open = api.fetch(request).await.unwrap().batches.pop().unwrap();
    let open = Batch::parse(open).unwrap().producer().unwrap();
    let mut transactor = Transactor {
        api: api.clone(),
        id: "payer".into(),
        producer: v1::Producer {
            id: open.id,
            epoch: open.epoch as u32,
            sequence: 1,
        },
    };
    transactor.write(0, &["resumed"]).await.unwrap();
    transactor.end(Verdict::Commit).await.unwrap();
    eventually("the transaction can be read", async || {
        require(committed().await, |values| {
            values == &["plain", "committed", "open", "resumed"]
        })
    })
    .await;
    let settled = admin.settled_offsets(GROUP).await.unwrap();
    assert_eq!(
        Vec::from_iter(settled),
        [(TopicPartition::new("log", 0), 2)]
    );
}

async fn assert_users(cluster: &Cluster) {
    let as_user = |name| Client::with_login(cluster.client(), name, PASSWORD).admin();
    assert_eq!(
        as_user("admin").list_grants(None).await.unwrap(),
        [mailer_grant()]
    );
    let visible = as_user("mailer").list_topics().await.unwrap();
    assert_eq!(
        Vec::from_iter(visible.iter().map(|topic| &topic.name)),
        ["awkward"]
    );
}

//! Compacted topics, against a map of what each key should hold.

use std::collections::BTreeMap;

use millrace_client::{ConfigChange, NewTopic};
use millrace_proto::v1;
use millrace_record::Compression;

use crate::harness::*;
use crate::kafka::Wire;

/// A record's offset, key and value.
type Entry = (u64, String, Option<String>);

async fn with_compacted_log(size: u32, settings: &[&str], config: &[(&str, &str)]) -> Cluster {
    let cluster =
        Cluster::start_with(size, &[&["compaction.interval.ms=50"], settings].concat()).await;
    let topic = NewTopic::new("log")
        .partitions(1)
        .config("cleanup.policy", "compact")
        .config("segment.ms", "1");
    let topic = config
        .iter()
        .fold(topic, |topic, &(key, value)| topic.config(key, value));
    cluster.client().admin().create_topic(topic).await.unwrap();
    cluster
}

fn text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).unwrap().into()
}

fn tombstone(key: &str) -> v1::Record {
    v1::Record {
        value: None,
        ..keyed(key, "")
    }
}

/// What one node serves up to `end`, in small portions.
async fn entries(api: &Api, end: u64) -> Result<Vec<Entry>, String> {
    let (mut entries, mut offset) = (Vec::new(), 0);
    while offset < end {
        let request = v1::FetchRequest {
            max_bytes: 600,
            ..fetch_request("log", 0, offset)
        };
        let response = api.fetch(request).await.map_err(|error| error.message)?;
        assert!(response.next_offset > offset);
        offset = response.next_offset;
        let entry = |it: &v1::Record| (it.offset(), text(it.key()), it.value.as_deref().map(text));
        entries.extend(response.records.iter().map(entry));
    }
    Ok(entries)
}

async fn until_served(cluster: &Cluster, id: u32, end: u64, expected: &[Entry]) {
    let api = cluster.api(id);
    api.status().await;
    eventually("it is compacted", async || {
        require(entries(&api, end).await?, |it| it == expected)
    })
    .await;
}

/// Each live key's offset and value.
#[derive(Default)]
struct Model {
    live: BTreeMap<String, (u64, String)>,
    /// The last record, if that is a tombstone.
    last_tombstone: Option<Entry>,
    end: u64,
}

impl Model {
    /// Writes and deletes at random, through both protocols.
    async fn churn(&mut self, cluster: &Cluster, via: u32, random: &mut fastrand::Rng) {
        for round in 0..20 {
            let changes = (0..random.usize(1..12)).map(|_| {
                (
                    format!("k{}", random.u32(..120)),
                    random.u8(..3),
                    random.u64(..),
                )
            });
            let records: Vec<_> = changes
                .map(|(key, kind, value)| {
                    if kind == 0 {
                        tombstone(&key)
                    } else {
                        keyed(&key, &format!("{value:0>40}"))
                    }
                })
                .collect();
            let api = cluster.api(via);
            let offset = if round % 2 == 0 {
                base_offset(
                    &api.produce(to_partition("log", 0, records.clone()))
                        .await
                        .unwrap()
                        .results[0],
                )
            } else {
                let batch = batch(records.clone(), Compression::None, None);
                Wire::to(cluster, api.leader("log").await)
                    .await
                    .append(batch)
                    .await
                    .unwrap()
            };
            assert_eq!(offset, self.end);
            for record in records {
                self.live.remove(&text(record.key()));
                self.live.extend(
                    record
                        .value
                        .as_deref()
                        .map(|value| (text(record.key()), (self.end, text(value)))),
                );
                let entry = (self.end, text(record.key()), None);
                self.last_tombstone = record.value.is_none().then_some(entry);
                self.end += 1;
            }
        }
    }

    fn entries(&self) -> Vec<Entry> {
        let mut entries: Vec<_> = self
            .live
            .iter()
            .map(|(key, (offset, value))| (*offset, key.clone(), Some(value.clone())))
            .collect();
        entries.sort();
        entries.extend(self.last_tombstone.clone());
        entries
    }
}

#[tokio::test]
async fn every_replica_matches_the_model_through_restarts_leader_changes_and_a_late_join() {
    // Far fewer keys in a pass than there are.
    let settings = ["compaction.max.keys=25", "raft.log.bytes=1KiB"];
    let mut cluster = with_compacted_log(3, &settings, &[("delete.retention.ms", "50")]).await;
    let (mut model, mut random) = (Model::default(), fastrand::Rng::with_seed(1));
    for round in 0..6 {
        let leader = cluster.api(1).leader("log").await;
        model.churn(&cluster, leader, &mut random).await;
        let victim = if round % 2 == 0 {
            leader
        } else {
            cluster.others(leader)[0]
        };
        cluster.kill(victim);
        let via = cluster.others(victim)[0];
        cluster
            .api(via)
            .partitions_when("log", "another leads", |it| {
                it.leader.is_some_and(|it| it != victim)
            })
            .await;
        model.churn(&cluster, via, &mut random).await;
        cluster.bring_back(victim).await;
    }
    cluster.join(4);
    cluster.healthy_as(&[1, 2, 3, 4]).await;
    cluster.cli("topic alter log --replicas 4").succeeds().await;

    let expected = model.entries();
    for id in 1..=4 {
        until_served(&cluster, id, model.end, &expected).await;
    }
    let leader = cluster.api(1).leader("log").await;
    let through_kafka = Wire::to(&cluster, leader).await.read_up_to(model.end).await;
    let through_kafka = through_kafka.iter().map(|it| {
        (
            it.offset as u64,
            text(it.key.as_ref().unwrap()),
            it.value.as_deref().map(text),
        )
    });
    assert_eq!(through_kafka.collect::<Vec<_>>(), expected);
    let lines: String = expected
        .iter()
        .flat_map(|(_, _, value)| [value.as_deref().unwrap_or_default(), "\n"])
        .collect();
    for options in ["", "--partition 0", "--group workers"] {
        assert_eq!(
            cluster
                .printed(&format!("consume log --until-end {options}"))
                .await,
            lines
        );
    }
}

#[tokio::test]
async fn a_key_stays_deleted_on_a_replica_that_never_saw_its_tombstone() {
    let mut cluster =
        with_compacted_log(3, &["raft.log.bytes=1KiB"], &[("delete.retention.ms", "0")]).await;
    let leader = cluster.api(1).leader("log").await;
    let (api, away) = (cluster.api(leader), cluster.others(leader)[0]);
    let write = async |records| {
        base_offset(
            &api.produce(to_partition("log", 0, records))
                .await
                .unwrap()
                .results[0],
        )
    };
    write(vec![keyed("doomed", "x"), keyed("kept", "y")]).await;
    write(vec![keyed("alone", "z")]).await;
    assert_eq!(cluster.api(away).read("log").await[0].len(), 3);
    cluster.stop(away).await;

    write(vec![tombstone("doomed"), tombstone("alone")]).await;
    for _ in 0..100 {
        write(vec![keyed("filler", &"f".repeat(1000))]).await;
    }
    let end = write(vec![tombstone("filler")]).await + 1;
    let expected = [
        (1, "kept".into(), Some("y".into())),
        (end - 1, "filler".into(), None),
    ];
    for id in cluster.others(away) {
        until_served(&cluster, id, end, &expected).await;
    }
    // With its disk counted as full it stays as it was, and must not be what a reader is served from.
    cluster.set(&["disk.reserve.bytes=1PiB"]);
    cluster.launch(away);
    cluster.api(away).status().await;
    cluster.api(away).leader("log").await;
    assert_eq!(entries(&cluster.api(away), end).await.unwrap(), expected);
    cluster.stop(away).await;

    cluster.set(&["disk.reserve.bytes=8MiB"]);
    cluster.bring_back(away).await;
    cluster.node(away).logs("fetched offsets").await;
    assert_eq!(entries(&cluster.api(away), end).await.unwrap(), expected);
    assert_eq!(cluster.printed("consume log --until-end").await, "y\n\n");
}

#[tokio::test]
async fn a_tombstone_stays_for_its_time_and_young_records_for_theirs() {
    let cluster = with_compacted_log(1, &[], &[]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let refusal = api
        .produce(to_partition("log", 0, text_records(&["x"])))
        .await;
    assert_mentions(
        &assert_refused(refusal, v1::ErrorCode::InvalidBatch),
        &["compacted", "no key"],
    );

    let records = vec![keyed("a", "1"), tombstone("a"), keyed("b", "2")];
    api.produce(to_partition("log", 0, records)).await.unwrap();
    let (deletion, b) = ((1, "a".into(), None), |offset, value: &str| {
        (offset, "b".into(), Some(value.into()))
    });
    until_served(&cluster, 1, 3, &[deletion.clone(), b(2, "2")]).await;
    api.produce(to_partition("log", 0, vec![keyed("b", "3")]))
        .await
        .unwrap();
    until_served(&cluster, 1, 4, &[deletion, b(3, "3")]).await;

    let lag = ConfigChange::new().set("min.compaction.lag.ms", "1h");
    admin.alter_topic("log", lag).await.unwrap();
    api.produce(to_partition("log", 0, vec![keyed("b", "4")]))
        .await
        .unwrap();
    admin
        .alter_topic("log", ConfigChange::new().set("delete.retention.ms", "0"))
        .await
        .unwrap();
    until_served(&cluster, 1, 5, &[b(3, "3"), b(4, "4")]).await;
}

#[tokio::test]
async fn the_last_record_stays_until_another_follows_it() {
    let cluster = with_compacted_log(1, &[], &[("delete.retention.ms", "0")]).await;
    let api = cluster.api(1);
    let write = async |records| api.produce(to_partition("log", 0, records)).await.unwrap();
    let entry =
        |offset, key: &str, value: Option<&str>| (offset, key.into(), value.map(Into::into));
    write(vec![keyed("a", "1"), keyed("b", "2"), keyed("c", "3")]).await;
    write(vec![tombstone("b"), tombstone("c")]).await;
    until_served(
        &cluster,
        1,
        5,
        &[entry(0, "a", Some("1")), entry(4, "c", None)],
    )
    .await;
    write(vec![keyed("d", "4")]).await;
    let expected = [entry(0, "a", Some("1")), entry(5, "d", Some("4"))];
    until_served(&cluster, 1, 6, &expected).await;
}

#[tokio::test]
async fn the_head_is_left_alone_until_its_size_or_the_longest_lag_ends_it() {
    let config = [("segment.ms", "604800000"), ("segment.bytes", "1048576")];
    let cluster = with_compacted_log(1, &[], &config).await;
    let api = cluster.api(1);
    let write = async |records| api.produce(to_partition("log", 0, records)).await.unwrap();
    let until_left = async |expected: &[u64]| {
        eventually("it is compacted", async || {
            let offsets = entries(&api, 6).await?.into_iter().map(|it| it.0);
            require(Vec::from_iter(offsets), |it| it == expected)
        })
        .await
    };
    write(vec![keyed("order", "draft"), keyed("order", "placed")]).await;
    // This batch fills the head by itself.
    let states = ["created", "paid", "shipped"].map(|it| keyed("order", it));
    write([&[keyed("large", &"x".repeat(1 << 20))][..], &states].concat()).await;
    until_left(&[1, 2, 3, 4, 5]).await;

    let lag = ConfigChange::new().set("max.compaction.lag.ms", "1");
    let admin = cluster.client().admin();
    admin.alter_topic("log", lag).await.unwrap();
    until_left(&[2, 5]).await;
}

#[tokio::test]
async fn compaction_gives_space_back_and_retention_applies_too_if_the_policy_says_both() {
    let cluster = with_compacted_log(1, &[], &[("retention.ms", "1")]).await;
    let (api, value) = (cluster.api(1), "x".repeat(100_000));
    for _ in 0..30 {
        api.produce(to_partition("log", 0, vec![keyed("k", &value); 10]))
            .await
            .unwrap();
    }
    until_served(&cluster, 1, 300, &[(299, "k".into(), Some(value))]).await;
    crate::retention::until_every_journal_is_under(&cluster, 5 << 20).await;

    let both = ConfigChange::new().set("cleanup.policy", "compact,delete");
    cluster
        .client()
        .admin()
        .alter_topic("log", both)
        .await
        .unwrap();
    api.partitions_when("log", "all has gone", |it| it.start_offset == Some(300))
        .await;
}

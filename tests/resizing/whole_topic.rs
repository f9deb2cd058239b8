//! Readers of a whole topic get each key's records in order through resizes.

use std::collections::BTreeMap;

use millrace_client::StartAt;

use super::*;

const KEYS: usize = 50;

/// Gives every key the round's number.
async fn write_round(api: &Api, round: u32) {
    let records = (0..KEYS).map(|key| keyed(&format!("key-{key}"), &round.to_string()));
    let written = api
        .produce(to_topic("log", records.collect()))
        .await
        .unwrap();
    written.results.iter().for_each(|it| _ = base_offset(it));
}

#[track_caller]
fn assert_each_key_has(expected: &str, records: impl IntoIterator<Item = (String, String)>) {
    let mut values = BTreeMap::<_, String>::new();
    for (key, value) in records {
        values.entry(key).or_default().push_str(&value);
    }
    assert_eq!(Vec::from_iter(values.into_values()), [expected; KEYS]);
}

async fn dump(cluster: &Cluster, topic: &str) -> Output {
    let line = format!("consume {topic} --json --until-end");
    cluster.cli(&line).succeeds().await
}

fn keys_and_values(dump: &Output) -> Vec<(String, String)> {
    let text = |field: &serde_json::Value| field.as_str().unwrap().to_owned();
    let lines = dump.json_lines().into_iter();
    lines
        .map(|it| (text(&it["key"]), text(&it["value"])))
        .collect()
}

#[tokio::test]
async fn a_backup_of_a_resized_topic_and_its_restored_copy_keep_each_keys_order() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 2).await;
    write_round(&api, 0).await;
    for (round, partitions) in [(1, 5), (2, 3), (3, 4)] {
        api.resize("log", partitions).await.unwrap();
        write_round(&api, round).await;
    }
    let saved = dump(&cluster, "log").await;
    assert_each_key_has("0123", keys_and_values(&saved));

    for (copy, partitions, option) in [("same", 4, "--keep-partition"), ("other", 3, "")] {
        api.create(copy, partitions).await;
        let restore = cluster.cli(&format!("produce {copy} --format jsonl {option}"));
        restore.input(&saved.stdout).succeeds().await;
        assert_each_key_has("0123", keys_and_values(&dump(&cluster, copy).await));
    }
}

#[tokio::test]
async fn a_reader_that_is_behind_keeps_the_order_through_resizes_that_it_has_not_heard_of() {
    let cluster = Cluster::with_log(2).await;
    let (api, client) = (cluster.api(1), cluster.client());
    let mut reader = client.topic_reader("log", StartAt::Start).await.unwrap();
    let mut following = cluster.cli("consume log --json").spawn();
    write_round(&api, 0).await;
    following.printed_lines(KEYS).await;
    following.signal(rustix::process::Signal::STOP);
    write_round(&api, 1).await;
    for (round, partitions) in [(2, 3), (3, 1)] {
        api.resize("log", partitions).await.unwrap();
        write_round(&api, round).await;
    }
    following.signal(rustix::process::Signal::CONT);
    let printed = following.printed_lines(4 * KEYS).await;
    assert_each_key_has("0123", keys_and_values(&printed));

    let mut read = Vec::new();
    while read.len() < 4 * KEYS {
        let record = within_deadline("a record comes", reader.next())
            .await
            .unwrap();
        let text = |field: Option<bytes::Bytes>| String::from_utf8(field.unwrap().into()).unwrap();
        read.push((text(record.key), text(record.value)));
    }
    assert_each_key_has("0123", read);
}

#[tokio::test]
async fn records_after_a_resize_wait_for_a_transaction_from_before_it() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 2).await;
    api.append("log", 0, &["before"]).await;
    let mut transactor = Transactor::start(&api, "t").await;
    transactor.write(1, &["open"]).await.unwrap();
    api.resize("log", 3).await.unwrap();
    api.append("log", 0, &["after"]).await;
    api.append("log", 2, &["after"]).await;

    let following = cluster.cli("consume log").spawn();
    following.printed_lines(1).await;
    let bounded = cluster.cli("consume log --until-end").succeeds().await;
    assert_eq!(bounded.text(), "before\n");
    bounded.complains_of(&["resize", "transaction"]);
    transactor.end(Verdict::Commit).await.unwrap();
    let all = following.printed_lines(4).await;
    assert_eq!(all.text(), "before\nopen\nafter\nafter\n");
}

//! `consume --group`, and `group`.

use millrace_proto::v1;
use millrace_proto::v1::consume_request::Request;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

/// One node, whose topic `log` holds the numbers from 0 to 5.
async fn with_six_records(partitions: u32) -> Cluster {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", partitions).await;
    cluster.api(1).deal("log", partitions, 0..6).await;
    cluster
}

#[tokio::test]
async fn each_run_goes_on_where_the_last_stopped() {
    for delivery in ["at-least-once", "at-most-once"] {
        let cluster = with_six_records(1).await;
        let consume = async |options: &str| {
            let line = format!("consume log --group workers --delivery {delivery} {options}");
            cluster
                .cli(&line)
                .succeeds()
                .await
                .text()
                .replace('\n', " ")
        };
        assert_eq!(consume("--count 2 --from 1").await, "1 2 ");
        assert_eq!(consume("--until-end --from start").await, "3 4 5 ");
        assert_eq!(consume("--until-end").await, "");
        assert_eq!(cluster.committed(GROUP).await, "log-0=6");
    }
}

#[tokio::test]
async fn a_signal_commits_leaves_and_exits_zero() {
    for signal in [Signal::INT, Signal::TERM] {
        let cluster = with_six_records(2).await;
        let mut consumer = cluster.cli("consume log --group workers").spawn();
        consumer.printed_lines(6).await;
        consumer.signal(signal);
        let output = consumer.exits(0).await;
        assert_eq!(
            output.stderr,
            "workers: partitions assigned: [log-0, log-1]\n"
        );
        let listed = cluster.cli("group list --json").succeeds().await.json();
        assert_eq!(
            listed,
            json!([{"name": "workers", "state": "empty", "member_count": 0}])
        );
        assert_eq!(cluster.committed(GROUP).await, "log-0=3 log-1=3");
    }
}

#[tokio::test]
async fn until_end_neither_prints_nor_commits_later_records_and_waits_for_the_other_members() {
    let cluster = with_six_records(2).await;
    let api = cluster.api(1);
    let mut other = Member::join(&api, join_request()).await;
    let mut consumer = cluster
        .cli("consume log --group workers --until-end")
        .spawn();
    while other.next().await != "revoked 1" {}
    api.deal("log", 2, 6..10).await;
    other.send(Request::Release(log_partitions(&[1]))).await;

    consumer.printed_lines(3).await;
    assert!(consumer.is_running());
    let offsets = vec![group_offset("log", 0, 3)];
    other.send(Request::Commit(v1::Commit { offsets })).await;
    assert_eq!(consumer.exits(0).await.text(), "1\n3\n5\n");
    assert_eq!(cluster.committed(GROUP).await, "log-0=3 log-1=3");
}

#[tokio::test]
async fn a_record_that_could_not_be_written_is_not_committed() {
    let cluster = with_six_records(1).await;
    let script = r#""$M" consume log --group workers >/dev/full"#;
    let command = shell(script)
        .env("M", MILLRACE)
        .env("MILLRACE_SERVERS", cluster.servers());
    command
        .exits(1)
        .await
        .complains_of(&["cannot write to standard output"]);
    assert_eq!(cluster.committed(GROUP).await, "");
}

#[tokio::test]
async fn describe_has_the_documented_shape() {
    let cluster = with_six_records(2).await;
    let reset = cluster.cli("group reset workers --topic log --partition 0 --to 1 --yes");
    reset.succeeds().await;
    let consumer = cluster.consumer(patient().client_id("a")).await;

    let partitions = [0, 1].map(|partition| json!({"topic": "log", "partition": partition}));
    let expected = json!({
        "name": "workers", "state": "stable", "coordinator": 1, "member_count": 1,
        "members": [{"id": consumer.member_id(), "client_id": "a", "topics": ["log"], "partitions": partitions}],
        "offsets": [
            {"topic": "log", "partition": 0, "committed": 1, "end_offset": 3, "lag": 2, "waiting_for": null},
            {"topic": "log", "partition": 1, "committed": null, "end_offset": 3, "lag": 3, "waiting_for": null},
        ],
    });
    assert_eq!(
        cluster
            .cli("group describe workers --json")
            .succeeds()
            .await
            .json(),
        expected
    );
    let table = cluster.cli("group describe workers").succeeds().await;
    assert_mentions(table.text(), &["is stable", "LAG", &consumer.member_id()]);
    let typo = cluster.cli("group describe worker").exits(1).await;
    typo.complains_of(&[r#"group "worker" does not exist; did you mean "workers"?"#]);
}

#[tokio::test]
async fn reset_and_delete_show_first_ask_and_are_refused_while_there_are_members() {
    let cluster = with_six_records(2).await;
    let (reset, delete) = (
        "group reset workers --topic log --to 1",
        "group delete workers",
    );
    let worker = cluster.worker().await;
    read_by(std::slice::from_ref(&worker), 6).await;
    for line in [reset, delete] {
        cluster
            .cli(line)
            .arg("--yes")
            .exits(1)
            .await
            .complains_of(&["stop its consumers first"]);
    }
    worker.close().await;

    cluster
        .cli(reset)
        .exits(2)
        .await
        .complains_of(&["COMMITTED", "NEW", "add --yes"]);
    cluster
        .cli(delete)
        .exits(2)
        .await
        .complains_of(&["add --yes"]);
    let beyond = cluster.cli("group reset workers --topic log --to 4 --yes");
    beyond.exits(1).await.complains_of(&["log-0 ends at 3"]);
    assert_eq!(cluster.committed(GROUP).await, "log-0=3 log-1=3");

    let report = cluster
        .cli(reset)
        .args(["--yes", "--json"])
        .succeeds()
        .await
        .json();
    assert_eq!(
        report["offsets"][1],
        json!({"topic": "log", "partition": 1, "previous": 3, "committed": 1})
    );
    assert_eq!(cluster.committed(GROUP).await, "log-0=1 log-1=1");
    cluster.cli(delete).arg("--yes").succeeds().await;
    assert_eq!(cluster.committed(GROUP).await, "");
    cluster
        .cli(delete)
        .arg("--yes")
        .exits(1)
        .await
        .complains_of(&["does not exist"]);
}

#[tokio::test]
async fn group_options_need_a_group_and_a_group_takes_no_partition() {
    for options in [
        "--assignor range",
        "--delivery at-most-once",
        "--group g --partition 0",
    ] {
        millrace(&format!("consume log {options}"))
            .exits(2)
            .await
            .complains_of(&["--group"]);
    }
}

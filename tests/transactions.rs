//! Transactions: what readers see of them, what ends them, and what they outlast.

mod deadlines;
mod library;
mod pipeline;
mod rewinding;
mod storage;

use kafka_protocol::ResponseError;
use millrace_client::{NewTopic, TransactionState};
use millrace_proto::v1::Verdict::{Abort, Commit};
use millrace_proto::v1::{self, ErrorCode};
use millrace_record::{Compression, ProducerStamp};
use serde_json::json;

use crate::harness::*;
use crate::kafka::Wire;

/// What a node serves of a partition of `log` from `offset` to its end, in small portions, as in "0=a 3=b".
async fn try_read(
    api: &Api,
    partition: u32,
    mut offset: u64,
    isolation: v1::Isolation,
) -> Result<String, String> {
    let mut seen = Vec::new();
    loop {
        let request = v1::FetchRequest {
            isolation: isolation.into(),
            max_bytes: 200,
            ..fetch_request("log", partition, offset)
        };
        let response = api.fetch(request).await.map_err(|error| error.message)?;
        let texts = response.records.iter().zip(values(&response.records));
        seen.extend(texts.map(|(record, value)| format!("{}={value}", record.offset())));
        if std::mem::replace(&mut offset, response.next_offset) == response.next_offset {
            return Ok(seen.join(" "));
        }
    }
}

/// Waits until a node serves this of a partition, to a reader who asks for nothing in particular.
async fn until_read(api: &Api, partition: u32, expected: &str) {
    eventually(&format!("{expected:?} is read"), async || {
        require(
            try_read(api, partition, 0, v1::Isolation::Unspecified).await?,
            |it| it == expected,
        )
    })
    .await;
}

async fn until_state(cluster: &Cluster, id: &str, state: TransactionState) {
    let admin = cluster.client().admin();
    eventually(&format!("it is {state}"), async || {
        require(
            admin
                .describe_transaction(id)
                .await
                .unwrap()
                .transaction
                .state,
            |it| *it == state,
        )
    })
    .await;
}

#[tokio::test]
async fn records_and_offsets_are_seen_together_after_a_commit_and_never_after_an_abort() {
    let cluster = Cluster::with_log(2).await;
    let (api, mut it) = (
        cluster.api(1),
        Transactor::start(&cluster.api(2), "copier").await,
    );
    api.append("log", 0, &["before"]).await;
    it.write(0, &["a"]).await.unwrap();
    it.write(1, &["b"]).await.unwrap();
    it.send_offset("", 1).await.unwrap();
    api.append("log", 0, &["behind"]).await;
    assert_eq!(cluster.printed("consume log --until-end").await, "before\n");
    assert_eq!(
        cluster
            .printed("consume log --until-end --partition 0 --uncommitted")
            .await,
        "before\na\nbehind\n"
    );
    assert_eq!(cluster.committed(GROUP).await, "");
    let described = cluster
        .cli("transaction describe copier --json")
        .succeeds()
        .await
        .json();
    assert_eq!(
        (&described["state"], &described["groups"]),
        (&json!("open"), &json!([GROUP]))
    );
    assert_eq!(
        described["partitions"][0],
        json!({"topic": "log", "partition": 0, "first_offset": 1, "end_offset": 3, "held_back": 2})
    );
    assert_mentions(
        &cluster.printed("transaction list").await,
        &["copier", "open", GROUP],
    );
    let shown = cluster
        .http(3, "GET /api/transaction?name=copier", &[])
        .await
        .json();
    assert_eq!(
        shown["partitions"][1],
        json!({"topic": "log", "partition": 1, "first": 0, "end": 1})
    );

    it.end(Commit).await.unwrap();
    until_read(&api, 0, "0=before 1=a 2=behind").await;
    until_read(&api, 1, "0=b").await;
    cluster.until_committed("log-0=1").await;

    it.write(0, &["undone", "too"]).await.unwrap();
    it.send_offset("", 2).await.unwrap();
    it.end(Abort).await.unwrap();
    it.write(0, &["c"]).await.unwrap();
    it.end(Commit).await.unwrap();
    for id in cluster.ids() {
        until_read(&cluster.api(id), 0, "0=before 1=a 2=behind 7=c").await;
    }
    assert_eq!(
        try_read(&api, 0, 5, v1::Isolation::Committed)
            .await
            .unwrap(),
        "7=c"
    );
    assert_eq!(
        try_read(&api, 0, 3, v1::Isolation::Uncommitted)
            .await
            .unwrap(),
        "4=undone 5=too 7=c"
    );
    assert_eq!(cluster.committed(GROUP).await, "log-0=1");
    assert_eq!(
        cluster
            .printed("consume log --until-end --group other")
            .await
            .lines()
            .count(),
        5
    );
    assert_eq!(cluster.committed("other").await, "log-0=9 log-1=2");
}

#[tokio::test]
async fn a_late_request_never_reaches_the_next_transaction_and_a_new_producer_fences_the_old() {
    let cluster = Cluster::with_log(2).await;
    let (api, mut it) = (
        cluster.api(1),
        Transactor::start(&cluster.api(1), "copier").await,
    );
    it.write(0, &["a"]).await.unwrap();
    let mut late = it.clone();
    it.end(Commit).await.unwrap();
    it.write(0, &["b"]).await.unwrap();
    for partition in [0, 1] {
        assert_refused(
            late.write(partition, &["late"]).await,
            ErrorCode::TransactionAborted,
        );
    }
    assert_refused(late.send_offset("", 0).await, ErrorCode::TransactionAborted);
    late.end(Commit).await.unwrap();
    until_read(&api, 0, "0=a").await;

    let mut heir = Transactor::start(&cluster.api(2), "copier").await;
    assert_refused(it.write(0, &["zombie"]).await, ErrorCode::ProducerFenced);
    assert_mentions(
        &assert_refused(it.end(Commit).await, ErrorCode::ProducerFenced),
        &["copier", "later producer"],
    );
    heir.write(0, &["c"]).await.unwrap();
    heir.end(Commit).await.unwrap();
    until_read(&api, 0, "0=a 4=c").await;
    assert_eq!(api.end_offsets("log").await, [6, 0]);
}

#[tokio::test]
async fn no_write_opens_a_transaction_that_the_coordinator_does_not_know() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let (mut it, mut other) = (
        Transactor::start(&api, "copier").await,
        Transactor::start(&api, "other").await,
    );
    other.write(0, &["open"]).await.unwrap();
    let request = it.request("log", 0, text_records(&["x"]));
    for (request, code) in [
        (
            v1::ProduceRequest {
                transactional_id: "unknown".into(),
                ..request.clone()
            },
            ErrorCode::TransactionNotFound,
        ),
        (
            v1::ProduceRequest {
                producer: Some(other.producer),
                ..request.clone()
            },
            ErrorCode::ProducerFenced,
        ),
        (
            v1::ProduceRequest {
                producer: None,
                ..request.clone()
            },
            ErrorCode::InvalidBatch,
        ),
        (
            v1::ProduceRequest {
                transactional_id: "a\0b".into(),
                ..request
            },
            ErrorCode::InvalidRequest,
        ),
        (
            batch_request(
                "log",
                millrace_record::Batch::marker(other.producer.id, 0, true).into_bytes(),
            ),
            ErrorCode::InvalidBatch,
        ),
    ] {
        assert_refused(api.produce(request).await, code);
    }
    assert_refused(
        it.end(v1::Verdict::Unspecified).await,
        ErrorCode::InvalidRequest,
    );
    assert_refused(it.send_offset("", 9).await, ErrorCode::OffsetOutOfRange);
    assert_mentions(
        &assert_refused(
            Transactor::start_with(&api, "slow", u32::MAX).await,
            ErrorCode::InvalidRequest,
        ),
        &["1 hour"],
    );
    assert_eq!(api.end_offsets("log").await, [1]);
    cluster
        .cli("transaction describe nobody")
        .exits(1)
        .await
        .complains_of(&["nobody", "does not exist"]);
}

#[tokio::test]
async fn a_write_that_leaves_out_its_producers_transactional_id_is_refused() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    let mut it = Transactor::start(&cluster.api(2), "copier").await;
    let id = it.producer.id;
    let packed = |sequence| {
        let stamp = ProducerStamp {
            id,
            epoch: it.producer.epoch as i16,
            sequence,
        };
        batch(text_records(&["stray"]), Compression::None, Some(stamp))
    };
    let (first_packed, next_packed) = (packed(0), packed(1));
    let refuses = async |request| {
        let refusal = assert_refused(api.produce(request).await, ErrorCode::InvalidRequest);
        assert_mentions(&refusal, &["transactional_id"]);
    };
    let stray = |it: &Transactor, partition| v1::ProduceRequest {
        producer: Some(it.producer),
        ..to_partition("log", partition, text_records(&["stray"]))
    };
    refuses(stray(&it, 0)).await;
    refuses(batch_request("log", first_packed.into_bytes())).await;
    it.write(0, &["undone"]).await.unwrap();
    for partition in [0, 1] {
        refuses(stray(&it, partition)).await;
    }
    let mut wire = Wire::to(&cluster, api.leader("log").await).await;
    assert_eq!(
        wire.append(next_packed).await,
        Err(ResponseError::InvalidTxnState.code())
    );

    it.end(Abort).await.unwrap();
    assert_eq!(cluster.printed("consume log --until-end").await, "");
}

#[tokio::test]
async fn one_left_open_is_aborted_at_its_timeout_or_by_an_operator() {
    let cluster = Cluster::with_log(1).await;
    let api = cluster.api(1);
    let (mut hasty, mut patient) = (
        Transactor::start_with(&api, "hasty", 500).await.unwrap(),
        Transactor::start(&api, "patient").await,
    );
    // On a slow machine the timeout may even overtake it.
    _ = hasty.write(0, &["timed out"]).await;
    until_state(&cluster, "hasty", TransactionState::Aborted).await;
    assert_refused(hasty.end(Commit).await, ErrorCode::TransactionAborted);
    patient.write(0, &["given up"]).await.unwrap();
    let offset = api.append("log", 0, &["behind"]).await;
    cluster
        .cli("transaction abort patient")
        .exits(2)
        .await
        .complains_of(&["--yes"]);
    assert_mentions(
        &cluster.printed("transaction abort patient --yes").await,
        &["Aborted"],
    );
    until_read(&api, 0, &format!("{offset}=behind")).await;

    patient.end(Abort).await.unwrap();
    let next = patient.write(0, &["next"]).await.unwrap();
    patient.end(Commit).await.unwrap();
    until_read(&api, 0, &format!("{offset}=behind {next}=next")).await;
}

#[tokio::test]
async fn a_new_owner_waits_for_the_offsets_of_the_last() {
    let cluster = Cluster::with_log(1).await;
    let (api, mut it) = (
        cluster.api(1),
        Transactor::start(&cluster.api(1), "copier").await,
    );
    api.append("log", 0, &["a", "b"]).await;
    for (verdict, expected) in [(Abort, "assigned 0@0"), (Commit, "assigned 0@2")] {
        let mut first = Member::join(
            &api,
            v1::Join {
                member_id: "first".into(),
                ..join_request()
            },
        )
        .await;
        assert_eq!(first.next().await, "assigned 0@0");
        assert_refused(it.send_offset("", 2).await, ErrorCode::GroupNotEmpty);
        it.send_offset("first", 2).await.unwrap();
        first
            .send(v1::consume_request::Request::Leave(v1::Leave {}))
            .await;
        cluster.settled(0).await;
        let mut second = Member::join(&cluster.api(2), join_request()).await;
        second.is_left_alone().await;
        assert_refused(it.send_offset("first", 2).await, ErrorCode::MemberFenced);
        it.end(verdict).await.unwrap();
        assert_eq!(second.next().await, expected);
        second
            .send(v1::consume_request::Request::Leave(v1::Leave {}))
            .await;
        cluster.settled(0).await;
    }
}

#[tokio::test]
async fn a_decided_transaction_is_finished_by_the_next_leader_and_a_deleted_partition_counts_as_marked()
 {
    let mut cluster = Cluster::with_log(1).await;
    let admin = cluster.client().admin();
    let mut it = Transactor::start(&cluster.api(1), "copier").await;
    let coordinator = admin
        .describe_transaction("copier")
        .await
        .unwrap()
        .coordinator;
    for name in ["lone", "doomed"] {
        admin
            .create_topic(NewTopic::new(name).partitions(3).replicas(1))
            .await
            .unwrap();
    }
    let partitions = admin.describe_topic("lone").await.unwrap().partitions;
    let lone = partitions
        .iter()
        .find(|it| it.replicas != [coordinator])
        .unwrap();
    it.api = cluster.api(coordinator);
    it.write(0, &["a"]).await.unwrap();
    it.write_records("lone", lone.id, text_records(&["b"]))
        .await
        .unwrap();
    it.write_records("doomed", 0, text_records(&["c"]))
        .await
        .unwrap();
    admin.delete_topic("doomed").await.unwrap();

    cluster.kill(lone.replicas[0]);
    it.end(Commit).await.unwrap();
    until_read(&it.api, 0, "0=a").await;
    until_state(&cluster, "copier", TransactionState::Committing).await;
    assert_mentions(
        &assert_refused(it.write(0, &["next"]).await, ErrorCode::Unavailable),
        &["still ending"],
    );
    cluster.kill(coordinator);
    cluster.launch(lone.replicas[0]);
    until_state(&cluster, "copier", TransactionState::Committed).await;
    assert_eq!(
        cluster
            .printed(&format!("consume lone --partition {} --until-end", lone.id))
            .await,
        "b\n"
    );
}

#[tokio::test]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn a_transaction_that_its_coordinator_has_lost_is_aborted() {
    let mut cluster = Cluster::unstarted(1).await;
    cluster.launch_as(1, cluster.serve(1, &[]).env("PLANTED_BUG", "lost-markers"));
    cluster.healthy().await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let mut it = Transactor::start(&api, "copier").await;
    it.write(0, &["orphan"]).await.unwrap();
    it.send_offset("", 1).await.unwrap();
    it.end(Abort).await.unwrap();
    api.append("log", 0, &["behind"]).await;
    until_read(&api, 0, "1=behind").await;
    let mut member = Member::join(&api, join_request()).await;
    assert_eq!(member.next().await, "assigned 0@0");
}

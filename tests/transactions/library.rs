//! The Rust client's transactions.

use millrace_client::{ErrorCode, Record, TransactionOptions};

use super::*;

#[tokio::test]
async fn a_transaction_that_is_dropped_has_failed_or_was_aborted_does_not_commit_and_the_next_does()
{
    let cluster = Cluster::with_log(1).await;
    let (client, api, options) = (
        cluster.client(),
        cluster.api(1),
        TransactionOptions::default().timeout(10 * DEADLINE),
    );
    let mut producer = client
        .transactional_producer("copier", options.clone())
        .await
        .unwrap();
    let mut dropped = producer.begin().await.unwrap();
    dropped.send("log", Record::new("dropped")).await.unwrap();
    dropped.flush().await.unwrap();
    drop(dropped);
    until_state(&cluster, "copier", TransactionState::Aborted).await;

    let mut failed = producer.begin().await.unwrap();
    failed.send("log", Record::new("failed")).await.unwrap();
    failed.flush().await.unwrap();
    failed.send("absent", Record::new("x")).await.unwrap_err();
    assert_eq!(
        failed.commit().await.unwrap_err().code(),
        ErrorCode::TopicNotFound
    );

    for sends_more in [false, true] {
        let mut ended = producer.begin().await.unwrap();
        ended.send("log", Record::new("ended")).await.unwrap();
        ended.flush().await.unwrap();
        assert!(client.admin().abort_transaction("copier").await.unwrap());
        for _ in 0..3 * u32::from(sends_more) {
            // Each fails, and none may be taken for the next transaction's.
            _ = ended.send("log", Record::new("after")).await;
            _ = ended.flush().await;
        }
        let error = ended.commit().await.unwrap_err();
        assert_eq!(
            (error.code(), error.outcome_unknown()),
            (ErrorCode::TransactionAborted, false)
        );
    }

    for value in ["a", "b"] {
        let mut transaction = producer.begin().await.unwrap();
        transaction.send("log", Record::new(value)).await.unwrap();
        transaction
            .send_offsets(GROUP, [(log(0), 1)])
            .await
            .unwrap();
        transaction.commit().await.unwrap();
    }
    assert!(producer.resolve().await.unwrap());
    until_read(&api, 0, "8=a 10=b").await;
    assert_eq!(
        client.admin().settled_offsets(GROUP).await,
        Ok([(log(0), 1)].into())
    );

    let _heir = client
        .transactional_producer("copier", options)
        .await
        .unwrap();
    let mut fenced = producer.begin().await.unwrap();
    fenced.send("log", Record::new("fenced")).await.unwrap();
    let error = fenced.commit().await.unwrap_err();
    assert_eq!(
        (error.code(), error.outcome_unknown()),
        (ErrorCode::ProducerFenced, false)
    );
}

#[tokio::test]
async fn a_pipeline_hands_out_again_what_was_not_committed() {
    let cluster = Cluster::with_log(1).await;
    let client = cluster.client();
    cluster.api(1).create("in", 1).await;
    cluster.api(1).append("in", 0, &["1", "2"]).await;
    let producer = client
        .transactional_producer("copier", TransactionOptions::default())
        .await
        .unwrap();
    let mut pipeline = client
        .pipeline(GROUP, ["in"], patient(), producer)
        .await
        .unwrap();
    for round in 0..3 {
        let (records, mut output) = within_deadline("there are records", pipeline.next())
            .await
            .unwrap();
        assert_eq!(Vec::from_iter(records.iter().map(number)), [1, 2]);
        output
            .send("log", Record::new(format!("round {round}")))
            .await
            .unwrap();
        until_state(&cluster, "copier", TransactionState::Open).await;
        if round == 1 {
            client.admin().abort_transaction("copier").await.unwrap();
        }
        if round > 0 {
            assert_eq!(output.commit().await, Ok(round == 2));
        }
    }
    pipeline.close().await.unwrap();
    cluster.until_committed("in-0=2").await;
    assert_eq!(
        cluster.printed("consume log --until-end").await,
        "round 2\n"
    );
}

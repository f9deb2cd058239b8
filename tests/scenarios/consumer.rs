//! What the Rust consumer promises beyond its group's rules.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use millrace_client::{CommitMode, ErrorCode, Event, StartAt};
use millrace_proto::v1;

use crate::harness::*;

const OFTEN: Duration = Duration::from_millis(100);

#[tokio::test]
async fn only_finished_records_are_committed_by_the_clock_and_by_dropping() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["0", "1", "2", "3"]).await;
    let mut consumer = cluster.consumer(patient().commit_interval(OFTEN)).await;
    next_number(&mut consumer).await;
    next_number(&mut consumer).await;
    cluster.until_committed("log-0=1").await;

    next_number(&mut consumer).await;
    assert_eq!(consumer.more().as_ref().map(number), Some(3));
    drop(consumer);
    cluster.settled(0).await;
    assert_eq!(cluster.committed(GROUP).await, "log-0=2");
}

#[tokio::test]
async fn a_manual_consumer_commits_only_when_told() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..3).await;
    let manual = patient().commit_mode(CommitMode::Manual);
    let mut consumer = cluster.consumer(manual.commit_interval(OFTEN)).await;
    next_number(&mut consumer).await;
    consumer.commit().await.unwrap();
    next_number(&mut consumer).await;

    for (partition, offset, code) in [
        (0, 4, ErrorCode::OffsetOutOfRange),
        (1, 0, ErrorCode::NotOwner),
    ] {
        let refusal = consumer.commit_offsets([(log(partition), offset)]).await;
        assert_eq!(
            refusal.map_err(|it| (it.code(), it.outcome_unknown())),
            Err((code, false))
        );
    }
    consumer.close().await.unwrap();
    assert_eq!(cluster.committed(GROUP).await, "log-0=1");
}

#[tokio::test]
async fn at_most_once_commits_ahead_and_gives_back_what_a_clean_close_leaves() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["0", "1", "2"]).await;
    let mut consumer = cluster
        .consumer(patient().commit_mode(CommitMode::AtMostOnce))
        .await;
    next_number(&mut consumer).await;
    assert_eq!(cluster.committed(GROUP).await, "log-0=3");
    drop(consumer);
    cluster.settled(0).await;
    assert_eq!(cluster.committed(GROUP).await, "log-0=1");
}

#[tokio::test]
async fn a_wait_that_is_cancelled_again_and_again_loses_no_record() {
    let cluster = Cluster::with_log(1).await;
    let mut consumer = cluster.consumer(patient()).await;
    let (api, mut read) = (cluster.api(1), Vec::new());
    let reading = async {
        while read.len() < 50 {
            read.extend(
                consumer
                    .next()
                    .now_or_never()
                    .map(|it| number(&it.unwrap())),
            );
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(
        api.deal("log", 1, 0..52),
        within_deadline("all is read", reading)
    );
    read.extend(
        consumer
            .take(2)
            .map(|it| number(&it.unwrap()))
            .collect::<Vec<_>>()
            .await,
    );
    assert_eq!(read, Vec::from_iter(0..52));
}

#[tokio::test]
async fn seek_pause_resume_and_put_back_take_effect_at_the_next_record() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    api.append("log", 0, &["0", "1", "2", "3"]).await;
    let mut consumer = cluster.consumer(patient()).await;
    assert_eq!(next_number(&mut consumer).await, 0);
    consumer.put_back();
    assert_eq!(next_number(&mut consumer).await, 0);

    consumer.pause(&log(0)).unwrap();
    api.append("log", 1, &["10"]).await;
    assert_eq!(next_number(&mut consumer).await, 10);
    consumer.resume(&log(0)).unwrap();
    assert_eq!(next_number(&mut consumer).await, 1);

    assert_eq!(consumer.seek(&log(0), StartAt::Offset(3)).await, Ok(3));
    assert_eq!(next_number(&mut consumer).await, 3);
    assert_eq!(consumer.seek(&log(0), StartAt::Start).await, Ok(0));
    let beyond = consumer.seek(&log(0), StartAt::Offset(5)).await;
    assert_eq!(beyond.unwrap_err().code(), ErrorCode::OffsetOutOfRange);
    assert_eq!(next_number(&mut consumer).await, 0);
    assert_eq!(consumer.positions(), [(log(0), 1), (log(1), 1)]);
}

#[tokio::test]
async fn a_revocation_passes_the_records_that_were_fetched_ahead() {
    let cluster = Cluster::with_log(2).await;
    cluster.api(1).append("log", 1, &["0", "1", "2"]).await;
    let mut first = cluster.consumer(patient()).await;
    assert_eq!(next_number(&mut first).await, 0);
    let second = [cluster.worker().await];
    // A refusal is answered only after the changes that came before it.
    let beyond = first.commit_offsets([(log(0), 1)]).await;
    assert_eq!(beyond.unwrap_err().code(), ErrorCode::OffsetOutOfRange);
    assert_eq!(next_event(&mut first).await, Event::Revoked(vec![log(1)]));
    tokio::select! {
        record = first.next() => panic!("the first consumer got {record:?}"),
        read = read_by(&second, 2) => assert_eq!(read, [1, 2]),
    }
}

#[tokio::test]
async fn heartbeats_go_on_while_the_application_blocks_its_runtime() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..1).await;
    let session = Duration::from_secs(3);
    let mut consumer = cluster.consumer(patient().session_timeout(session)).await;
    next_number(&mut consumer).await;
    std::thread::sleep(session * 2);
    consumer.commit().await.unwrap();
    assert_eq!(cluster.committed(GROUP).await, "log-0=1");
}

#[tokio::test]
async fn a_consumer_that_makes_no_progress_loses_its_partitions_and_joins_again_when_it_asks() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).append("log", 0, &["0", "1"]).await;
    let options = patient().processing_timeout(Duration::from_secs(2));
    let mut stalled = cluster.consumer(options).await;
    next_number(&mut stalled).await;
    let started = Instant::now();
    next_number(&mut stalled).await;

    let mut heir = cluster.consumer(patient()).await;
    assert_eq!(next_number(&mut heir).await, 1);
    assert!(started.elapsed() > Duration::from_secs(2));
    let refusal = stalled.commit().await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::MemberFenced);
    assert_mentions(&refusal.to_string(), &["no progress for 2s"]);

    heir.close().await.unwrap();
    assert_eq!(next_event(&mut stalled).await, Event::Lost(vec![log(0)]));
    cluster.api(1).deal("log", 1, 2..3).await;
    assert_eq!(next_number(&mut stalled).await, 2);
}

#[tokio::test]
async fn the_commit_of_a_consumer_that_was_fenced_is_refused() {
    let cluster = Cluster::with_log(1).await;
    cluster.api(1).deal("log", 1, 0..1).await;
    let mut consumer = cluster.consumer(patient()).await;
    next_number(&mut consumer).await;
    let successor = v1::Join {
        member_id: consumer.member_id(),
        attachment: 1000,
        ..join_request()
    };
    let _successor = Member::join(&cluster.api(1), successor).await;

    let refusal = consumer.commit().await.unwrap_err();
    assert_eq!(
        (refusal.code(), refusal.outcome_unknown()),
        (ErrorCode::MemberFenced, false)
    );
    assert_eq!(cluster.committed(GROUP).await, "");
}

#[tokio::test]
async fn a_consumer_that_cannot_join_says_why() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client();
    let refusal = client
        .consumer("a\nb", ["log"], patient())
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::InvalidRequest);

    cluster.kill(1);
    let client = client.with_timeout(Duration::from_millis(300));
    let joining = within_deadline("it gives up", client.consumer(GROUP, ["log"], patient()));
    assert_eq!(joining.await.unwrap_err().code(), ErrorCode::Unreachable);
}

#[tokio::test]
async fn more_ends_with_its_response() {
    let cluster = Cluster::with_log(1).await;
    for number in 0..3 {
        let larger_than_a_response = format!("{}{number}", "0".repeat(1 << 20));
        cluster
            .api(1)
            .append("log", 0, &[&larger_than_a_response])
            .await;
    }
    let mut consumer = cluster.consumer(patient()).await;
    next_number(&mut consumer).await;
    // The next response arrives meanwhile.
    consumer.commit_offsets([(log(0), 0)]).await.unwrap();
    assert_eq!(consumer.more(), None);
}

#[tokio::test]
async fn a_start_beyond_one_partitions_end_is_an_error_and_spoils_no_commit_of_another() {
    let cluster = Cluster::with_log(2).await;
    cluster.api(1).append("log", 0, &["0", "1", "2"]).await;
    let mut consumer = cluster.consumer(patient().start(StartAt::Offset(1))).await;
    let mut seen = Vec::new();
    for _ in 0..3 {
        let next = within_deadline("there is a record or an error", consumer.next()).await;
        seen.push(next.map(|it| number(&it)).map_err(|error| error.code()));
    }
    seen.sort_by_key(|it| it.ok());
    assert_eq!(seen, [Err(ErrorCode::OffsetOutOfRange), Ok(1), Ok(2)]);
    let pending = consumer.commit_offsets([(log(0), 2)]).now_or_never();
    assert_eq!(pending, None);
    consumer.close().await.unwrap();
    assert_eq!(cluster.committed(GROUP).await, "log-0=3");
}

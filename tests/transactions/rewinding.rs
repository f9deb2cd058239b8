//! A member on generated stubs gets the records of an aborted transaction again, and cannot commit past them.

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;

use super::*;

/// One node whose `log` has the numbers 0 to 5, and its member "m", which gets two records at a time.
async fn start(credit: u32) -> (Cluster, Member) {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    api.append("log", 0, &["0", "1", "2", "3", "4", "5"]).await;
    let join = v1::Join {
        member_id: "m".into(),
        max_records: 2,
        credit,
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    assert_eq!(member.next().await, "assigned 0@0");
    (cluster, member)
}

/// Passes over every other event, so it never sends a `release`.
async fn next_values(member: &mut Member) -> String {
    loop {
        if let Some(Event::Records(it)) = member.try_next().await.unwrap() {
            return values(&it.records).join(" ");
        }
    }
}

#[tokio::test]
async fn the_records_come_again_after_an_abort_a_timeout_and_a_fencing() {
    let (cluster, mut member) = start(1).await;
    let api = cluster.api(1);
    assert_eq!(next_values(&mut member).await, "0 1");
    let mut comes_next = async |expected: &str| {
        member.send(Request::Credit(1)).await;
        assert_eq!(next_values(&mut member).await, expected);
    };
    let mut it = Transactor::start(&api, "copier").await;
    it.send_offset("m", 2).await.unwrap();
    it.end(Abort).await.unwrap();
    comes_next("0 1").await;
    it.send_offset("m", 2).await.unwrap();
    it.end(Commit).await.unwrap();
    comes_next("2 3").await;

    it.send_offset("m", 4).await.unwrap();
    let mut heir = Transactor::start_with(&api, "copier", 300).await.unwrap();
    comes_next("2 3").await;

    // On a slow machine the timeout may even overtake it.
    _ = heir.send_offset("m", 4).await;
    until_state(&cluster, "copier", TransactionState::Aborted).await;
    comes_next("2 3").await;

    // This time the transaction is over before it has the offset.
    assert_refused(
        heir.send_offset("m", 4).await,
        ErrorCode::TransactionAborted,
    );
    heir.end(Abort).await.unwrap();
    comes_next("2 3").await;
    assert_eq!(cluster.committed(GROUP).await, "log-0=2");
}

#[tokio::test]
async fn records_that_were_sent_ahead_cannot_be_committed_past_aborted_ones() {
    let (cluster, mut member) = start(3).await;
    let api = cluster.api(1);
    for expected in ["0 1", "2 3", "4 5"] {
        assert_eq!(next_values(&mut member).await, expected);
    }
    let mut it = Transactor::start(&api, "copier").await;
    it.send_offset("m", 2).await.unwrap();
    let other = Transactor::start(&api, "other").await;
    let refusal = assert_refused(other.send_offset("m", 4).await, ErrorCode::Unavailable);
    assert_mentions(&refusal, &["another transaction"]);

    it.end(Abort).await.unwrap();
    assert_eq!(member.next().await, "revoked 0");
    let refusal = assert_refused(it.send_offset("m", 4).await, ErrorCode::NotOwner);
    assert_mentions(&refusal, &["aborted", "come again"]);
    it.end(Abort).await.unwrap();
    let plain = member.commit(vec![group_offset("log", 0, 6)]).await;
    assert_refused(plain, ErrorCode::NotOwner);

    member.send(Request::Release(log_partitions(&[0]))).await;
    assert_eq!(member.next().await, "assigned 0@0");
    member.send(Request::Credit(3)).await;
    for expected in ["0 1", "2 3", "4 5"] {
        assert_eq!(next_values(&mut member).await, expected);
    }
    it.send_offset("m", 6).await.unwrap();
    it.end(Commit).await.unwrap();
    cluster.until_committed("log-0=6").await;
}

#[tokio::test]
async fn a_member_that_does_the_aborted_work_again_from_memory_gets_nothing_twice() {
    let (cluster, mut member) = start(1).await;
    let mut it = Transactor::start(&cluster.api(1), "copier").await;
    assert_eq!(next_values(&mut member).await, "0 1");
    for verdict in [Abort, Commit] {
        it.send_offset("m", 2).await.unwrap();
        it.end(verdict).await.unwrap();
    }
    member.send(Request::Credit(1)).await;
    assert_eq!(next_values(&mut member).await, "2 3");
}

#[tokio::test]
async fn an_earlier_abort_lets_no_offset_pass_a_later_and_shorter_one() {
    let (cluster, mut member) = start(3).await;
    let mut it = Transactor::start(&cluster.api(1), "copier").await;
    for aborted in [4, 2] {
        for expected in ["0 1", "2 3", "4 5"] {
            assert_eq!(next_values(&mut member).await, expected);
        }
        it.send_offset("m", aborted).await.unwrap();
        it.end(Abort).await.unwrap();
        assert_eq!(member.next().await, "revoked 0");
        // Being refused once does not make the offset one that may be sent again.
        for _ in 0..2 {
            assert_refused(it.send_offset("m", aborted + 2).await, ErrorCode::NotOwner);
            it.end(Abort).await.unwrap();
        }
        member.send(Request::Release(log_partitions(&[0]))).await;
        assert_eq!(member.next().await, "assigned 0@0");
        member.send(Request::Credit(3)).await;
    }
}

#[tokio::test]
async fn a_member_that_never_releases_gets_the_records_again_once_all_that_it_has_are_refused() {
    let (cluster, mut member) = start(2).await;
    let mut it = Transactor::start(&cluster.api(1), "copier").await;
    for expected in ["0 1", "2 3"] {
        assert_eq!(next_values(&mut member).await, expected);
    }
    it.send_offset("m", 2).await.unwrap();
    it.end(Abort).await.unwrap();
    assert_eq!(member.next().await, "revoked 0");
    member.send(Request::Credit(1)).await;
    assert_refused(it.send_offset("m", 4).await, ErrorCode::NotOwner);
    it.end(Abort).await.unwrap();
    member.send(Request::Credit(1)).await;
    assert_eq!(next_values(&mut member).await, "0 1");
}

#[tokio::test]
async fn offsets_that_are_refused_for_one_partition_rewind_the_others_too() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 2).await;
    api.deal("log", 2, 0..4).await;
    let join = v1::Join {
        member_id: "m".into(),
        credit: 2,
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    let mut unread = 4;
    while unread > 0 {
        unread -= next_values(&mut member).await.split(' ').count();
    }
    let mut it = Transactor::start(&api, "copier").await;
    it.send_offset("m", 1).await.unwrap();
    it.end(Abort).await.unwrap();
    assert_eq!(member.next().await, "revoked 0");

    let both = v1::SendOffsetsRequest {
        transactional_id: it.id.clone(),
        producer: Some(it.producer),
        group: GROUP.into(),
        member_id: "m".into(),
        attachment: 0,
        redoes_aborted: false,
        offsets: vec![group_offset("log", 0, 2), group_offset("log", 1, 2)],
    };
    let sent = answer(api.transactions().send_offsets(both).await);
    assert_refused(sent, ErrorCode::NotOwner);
    it.end(Abort).await.unwrap();
    assert_eq!(member.next().await, "revoked 1");
    member.send(Request::Release(log_partitions(&[0, 1]))).await;
    assert_eq!(member.next().await, "assigned 0@0 1@0");
}

#[tokio::test]
async fn an_abort_before_any_offsets_rewinds_every_partition_at_the_next_offsets() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 2).await;
    api.create("out", 1).await;
    api.deal("log", 2, 0..4).await;
    let join = v1::Join {
        member_id: "m".into(),
        credit: 2,
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    let mut unread = 4;
    while unread > 0 {
        unread -= next_values(&mut member).await.split(' ').count();
    }
    let mut it = Transactor::start(&api, "copier").await;
    // Neither a new producer nor a commit without offsets makes up for an abort, even of nothing.
    it.end(Abort).await.unwrap();
    let mut it = Transactor::start(&api, "copier").await;
    let output = it.write_records("out", 0, text_records(&["a"]));
    output.await.unwrap();
    it.end(Commit).await.unwrap();
    for _ in 0..2 {
        assert_refused(it.send_offset("m", 2).await, ErrorCode::NotOwner);
    }
    it.end(Abort).await.unwrap();
    assert_eq!(member.next().await, "revoked 0 1");
    assert_refused(it.send_offset("m", 2).await, ErrorCode::NotOwner);
    it.end(Abort).await.unwrap();
    member.send(Request::Release(log_partitions(&[0, 1]))).await;
    assert_eq!(member.next().await, "assigned 0@0 1@0");
    it.send_offset("m", 2).await.unwrap();
    it.end(Commit).await.unwrap();
    cluster.until_committed("log-0=2").await;
}

#[tokio::test]
async fn an_offset_that_no_leader_can_check_is_refused_and_rewinds_the_member() {
    let mut cluster = Cluster::start(3).await;
    let topic = millrace_client::NewTopic::new("log")
        .partitions(1)
        .replicas(1);
    cluster.client().admin().create_topic(topic).await.unwrap();
    let victim = cluster.api(1).leader("log").await;
    cluster.kill(victim);
    let api = cluster.api(cluster.others(victim)[0]);
    let join = v1::Join {
        member_id: "m".into(),
        ..join_request()
    };
    let mut member = Member::join(&api, join).await;
    assert_eq!(member.next().await, "assigned 0@0");
    let it = Transactor::start(&api, "copier").await;
    let refusal = assert_refused(it.send_offset("m", 1000).await, ErrorCode::NotOwner);
    assert_mentions(&refusal, &["could not be checked"]);
    while member.next().await != "revoked 0" {}
}

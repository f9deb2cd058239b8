//! What is served only for a time: a member's partitions, and the records of a node that is cut off.

use futures_util::FutureExt;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_client::{Client, NewTopic};
use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;
use millrace_proto::v1::{self, ErrorCode};
use rustix::process::Signal;

use super::kept;
use crate::harness::*;
use crate::kafka::Wire;
use crate::storm::machine::Machine;
use crate::storm::rig::Rig;

fn launch(rig: &mut Rig, id: u32) {
    rig.launch_as(id, Machine::suspendable(rig.cluster.serve(id, &[])));
}

/// A cluster of machines that can be suspended, whose every replica of `log` has "0", "1" and "2".
async fn start(size: u32) -> Rig {
    let mut rig = Rig::around(Cluster::unstarted(size).await).await;
    rig.cluster.ids().for_each(|id| launch(&mut rig, id));
    rig.cluster.healthy().await;
    let admin = rig.cluster.client().admin();
    admin
        .create_topic(NewTopic::new("log").partitions(1))
        .await
        .unwrap();
    rig.cluster.api(1).append("log", 0, &["0", "1", "2"]).await;
    // A trim is answered once every replica has applied it.
    admin.trim_topic("log", 0, 0).await.unwrap();
    rig.cluster.healthy().await;
    rig
}

async fn until_nodes_are_up(api: &Api, count: usize) {
    let up = |status: &v1::GetStatusResponse| status.nodes.iter().filter(|it| it.up).count();
    api.status_when(&format!("{count} nodes are up"), |it| up(it) == count)
        .await;
}

async fn assert_too_stale(api: &Api) {
    let refusal = assert_refused(
        api.fetch(fetch_request("log", 0, 0)).await,
        ErrorCode::Unavailable,
    );
    assert_mentions(&refusal, &["cut off", "stale.reads.max.ms"]);
}

/// How many bytes of `log` a node gives a Kafka client.
async fn fetched_by_kafka(cluster: &Cluster, id: u32) -> usize {
    let partition = FetchPartition::default().with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(TopicName("log".into()));
    let request = FetchRequest::default().with_topics(vec![topic.with_partitions(vec![partition])]);
    let mut response = Wire::to(cluster, id).await.ask(&request, 12).await;
    let records = response.responses[0].partitions[0].records.take();
    records.unwrap_or_default().len()
}

#[tokio::test]
async fn a_node_that_is_cut_off_for_30_s_serves_no_records_unless_it_is_told_to() {
    let mut rig = start(3).await;
    let id = rig.cluster.api(1).leader("log").await;
    let api = rig.cluster.api(id);
    assert!(fetched_by_kafka(&rig.cluster, id).await > 0);
    rig.isolate(id);
    until_nodes_are_up(&api, 1).await;
    assert_eq!(kept(&api, "log").await, ["0", "1", "2"]);

    rig.set(id, |it| it.suspended_seconds = 31);
    let page = rig
        .cluster
        .http(id, "GET /api/records?topic=log&partition=0&offset=0", &[]);
    let ((), page, by_kafka) = tokio::join!(
        assert_too_stale(&api),
        page,
        fetched_by_kafka(&rig.cluster, id)
    );
    assert_eq!((page.status, by_kafka), (503, 0), "{page:?}");

    rig.cluster.stop(id).await;
    launch(&mut rig, id);
    api.status().await;
    assert_too_stale(&api).await;

    rig.cluster.stop(id).await;
    rig.cluster.set(&["stale.reads.max.ms=1h"]);
    launch(&mut rig, id);
    api.status().await;
    assert_eq!(kept(&api, "log").await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_replica_that_has_lost_its_own_majority_for_30_s_serves_no_records() {
    let mut rig = start(5).await;
    let replicas = rig
        .cluster
        .api(1)
        .describe("log")
        .await
        .unwrap()
        .partitions
        .remove(0)
        .replicas;
    let api = rig.cluster.api(replicas[0]);
    replicas[1..].iter().for_each(|&id| rig.cluster.kill(id));
    api.status_when("the metadata alone has a leader", |it| {
        it.moves.is_some() && it.nodes.iter().all(|it| it.leaders == 0)
    })
    .await;
    assert_eq!(kept(&api, "log").await, ["0", "1", "2"]);
    rig.set(replicas[0], |it| it.suspended_seconds = 31);
    api.status_when("it has a majority of the nodes again", |it| {
        it.moves.is_some()
    })
    .await;
    assert_too_stale(&api).await;

    launch(&mut rig, replicas[1]);
    api.leader("log").await;
    assert_eq!(kept(&api, "log").await, ["0", "1", "2"]);
}

#[tokio::test]
async fn a_node_that_was_suspended_sends_no_records_on_the_lease_from_before() {
    let mut rig = start(3).await;
    let join = v1::Join {
        session_timeout_ms: 20_000,
        max_records: 1,
        ..join_request()
    };
    let mut member = Member::join(&rig.cluster.api(3), join).await;
    assert_eq!(member.next().await, "assigned 0@0");
    assert_eq!(member.next().await, "records 0@1: 0");

    rig.isolate(3);
    rig.cluster.node(3).signal(Signal::STOP);
    rig.set(3, |it| it.suspended_seconds = 21);
    member.send(Request::Credit(1)).await;
    rig.cluster.node(3).signal(Signal::CONT);
    while let Ok(Some(event)) = member.try_next().await {
        assert!(!matches!(event, Event::Records(_)), "{event:?}");
    }
}

/// Takes a record, and then another for each line of input, if one is to be had at once. At the end it waits for one.
#[tokio::test]
#[ignore = "another test runs it as a process"]
async fn consumer() {
    let Ok(server) = std::env::var("CONSUMER_SERVER") else {
        return;
    };
    let client = Client::new([server]);
    let mut consumer = client.consumer(GROUP, ["log"], patient()).await.unwrap();
    eprintln!("first {}", next_number(&mut consumer).await);
    for _ in std::io::stdin().lines() {
        let record = consumer.next().now_or_never();
        eprintln!("at once {:?}", record.map(|it| number(&it.unwrap())));
    }
    eprintln!("later {}", next_number(&mut consumer).await);
}

#[tokio::test]
async fn a_consumer_that_was_suspended_hands_out_nothing_until_its_lease_is_renewed() {
    let mut rig = start(1).await;
    let command = own_test("time::leases::consumer").env("CONSUMER_SERVER", rig.cluster.address(1));
    let mut consumer = rig.machines[&2].host(Machine::suspendable(command)).spawn();
    consumer.logs("first 0").await;
    rig.cluster.node(1).signal(Signal::STOP);
    consumer.write("\n");
    consumer.logs("at once Some(1)").await;

    rig.set(2, |it| it.suspended_seconds = 3600);
    consumer.write("\n");
    consumer.logs("at once None").await;
    rig.cluster.node(1).signal(Signal::CONT);
    consumer.close_input();
    consumer.logs("later 2").await;
}

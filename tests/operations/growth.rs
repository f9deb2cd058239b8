//! Replicas that a cluster gains by itself as it gains nodes.

use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, TopicName};
use millrace_client::TopicPartition;

use super::*;
use crate::kafka::Wire;

const UNLED_SHARDS: &str = "millrace_coordinator_shards_without_leader";

#[tokio::test]
async fn groups_commit_with_two_nodes_of_five_down_and_a_gauge_shows_when_they_cannot() {
    let mut cluster = Cluster::start(5).await;
    let create = cluster.cli("topic create log --partitions 1 --replicas 5");
    create.succeeds().await;
    cluster.api(1).append("log", 0, &["a"]).await;
    [4, 5].into_iter().for_each(|id| cluster.kill(id));

    let admin = cluster.client().admin();
    for group in (0..48).map(|number| format!("group-{number}")) {
        let offsets = [(TopicPartition::new("log", 0), 1)];
        admin.commit_offsets(&group, offsets).await.unwrap();
    }
    until_unled_shards(&cluster, 0.0).await;
    cluster.kill(3);
    until_unled_shards(&cluster, 12.0).await;
}

async fn until_unled_shards(cluster: &Cluster, count: f64) {
    eventually("the gauge shows the shards without a leader", async || {
        let metrics = cluster.http(1, "GET /metrics", &[]).await;
        require(metrics.metric(UNLED_SHARDS), |it| *it == Some(count))
    })
    .await;
}

#[tokio::test]
async fn topics_that_took_the_default_on_one_node_have_three_replicas_once_three_are_healthy() {
    let mut cluster = with_a_commit(Cluster::unstarted(1).await, 2).await;
    let create = cluster.cli("topic create scratch --replicas 1");
    create.succeeds().await;
    cluster.join(2);
    cluster.join(3);
    cluster.healthy_as(&[1, 2, 3]).await;

    for (name, count) in [("log", 3), ("seen", 3), ("scratch", 1)] {
        let described = cluster.api(2).describe(name).await.unwrap();
        assert_eq!(described.topic.unwrap().replica_count, count, "{name}");
        for partition in described.partitions {
            assert_eq!(partition.replicas.len(), count as usize, "{name}");
        }
    }
    cluster.kill(1);
    assert_eq!(cluster.api(2).read_values("seen").await, [["a", "b"]]);
}

#[tokio::test]
async fn a_topic_that_was_placed_by_hand_gains_its_third_replica_and_stays_until_it_is_handed_back()
{
    let mut cluster = Cluster::start(2).await;
    let partitions = (0..8).map(|index| {
        let partition = CreatableReplicaAssignment::default().with_partition_index(index);
        partition.with_broker_ids(vec![BrokerId(2), BrokerId(1)])
    });
    let topic = CreatableTopic::default()
        .with_name(TopicName("log".into()))
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_assignments(partitions.collect());
    let create = CreateTopicsRequest::default().with_topics(vec![topic]);
    let created = Wire::to(&cluster, 1).await.ask(&create, 7).await;
    assert_eq!(created.topics[0].error_code, 0, "{created:?}");
    for nodes in [&[1, 2, 3][..], &[1, 2, 3, 4]] {
        cluster.join(nodes.len() as u32);
        cluster.healthy_as(nodes).await;
    }
    let balanced = async || {
        cluster.cli("cluster balance").succeeds().await;
        let partitions = cluster.api(1).describe("log").await.unwrap().partitions;
        Vec::from_iter(partitions.into_iter().map(|it| it.replicas))
    };
    assert_eq!(balanced().await, [[2, 1, 3]; 8]);
    cluster.cli("topic alter log --replicas 3").succeeds().await;
    assert_eq!(
        balanced()
            .await
            .concat()
            .iter()
            .filter(|&&it| it == 4)
            .count(),
        6
    );
}

//! A deleted key stays deleted, although a resize has left its value in another partition.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::{CreatePartitionsRequest, TopicName};
use millrace_client::ConfigChange;

use super::*;

#[tokio::test]
async fn a_topic_is_not_made_compacted_while_it_has_records_from_before_a_resize() {
    let cluster = Cluster::start(1).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let compact = async |topic, policy| {
        let change = ConfigChange::new().set("cleanup.policy", policy);
        admin.alter_topic(topic, change).await
    };
    for topic in ["log", "empty"] {
        api.create(topic, 2).await;
    }
    api.append("log", 1, &["before"]).await;
    for topic in ["log", "empty"] {
        api.resize(topic, 4).await.unwrap();
        api.append(topic, 1, &["after"]).await;
    }
    compact("empty", "compact").await.unwrap();
    for policy in ["compact", "compact,delete"] {
        let refusal = compact("log", policy).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidRequest);
        assert_mentions(&refusal.to_string(), &["resized", "new compacted topic"]);
    }
    admin.trim_topic("log", 1, 1).await.unwrap();
    compact("log", "compact").await.unwrap();
}

#[tokio::test]
async fn a_compacted_topic_that_was_grown_by_force_keeps_its_tombstones() {
    let cluster = Cluster::start_with(1, &["compaction.interval.ms=10ms"]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    let value = placed([(0, 1), (1, 2)], "old");
    let tombstone = Record {
        value: None,
        ..value.clone()
    };
    // The topic that is never resized shows when a tombstone's time is up. It is written last.
    for topic in ["grown", "plain"] {
        let new = NewTopic::new(topic)
            .partitions(1)
            .config("cleanup.policy", "compact")
            .config("segment.ms", "1");
        admin
            .create_topic(new.config("delete.retention.ms", "50ms"))
            .await
            .unwrap();
        api.produce(to_topic(topic, vec![value.clone()]))
            .await
            .unwrap();
    }
    admin.force_resize_topic("grown", 2).await.unwrap();
    let read = async |topic| {
        let line = format!("consume {topic} --until-end");
        cluster.printed(&line).await
    };
    // A partition's last record would stay in any case.
    let records = vec![tombstone, keyed("last", "last")];
    api.produce(to_partition("grown", 1, records.clone()))
        .await
        .unwrap();
    for _ in 0..2 {
        api.produce(to_topic("plain", records.clone()))
            .await
            .unwrap();
        eventually("the tombstone is gone", async || {
            require(read("plain").await, |it| it == "last\n")
        })
        .await;
    }
    assert_eq!(read("grown").await, "old\n\nlast\n");
}

#[tokio::test]
async fn kafkas_clients_grow_a_compacted_topic_only_while_it_is_empty() {
    let cluster = Cluster::start(1).await;
    let (api, mut wire) = (cluster.api(1), Wire::to(&cluster, 1).await);
    let create = "topic create log --partitions 1 --config cleanup.policy=compact";
    cluster.printed(create).await;
    let mut grow = async |count, validate_only| {
        let topic = CreatePartitionsTopic::default().with_name(TopicName("log".into()));
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic.with_count(count).with_assignments(None)])
            .with_timeout_ms(30_000)
            .with_validate_only(validate_only);
        wire.ask(&request, 3).await.results.remove(0)
    };
    assert_eq!(grow(2, false).await.error_code, 0);
    let value = to_partition("log", 1, vec![keyed("k", "old")]);
    api.produce(value).await.unwrap();
    for validate_only in [true, false] {
        let refusal = grow(3, validate_only).await;
        assert_eq!(refusal.error_code, ResponseError::PolicyViolation.code());
        assert_mentions(&refusal.error_message.unwrap(), &["compacted", "new topic"]);
    }
    assert_eq!(api.list().await[0].partition_count, 2);
}

//! Topics that are being created.

use kafka_protocol::ResponseError::{InvalidTopicException, PolicyViolation};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::{CreateTopicsRequest, MetadataRequest, TopicName};

use super::*;

/// KafkaJS lists every topic before an admin call, and gives up for good if any partition has no leader.
#[tokio::test]
async fn a_topic_is_first_listed_with_its_leaders() {
    const TOPICS: usize = 5;
    let cluster = Cluster::start(3).await;
    let creating = async {
        for number in 0..TOPICS {
            cluster.api(1).create(&format!("topic-{number}"), 3).await;
        }
    };
    let listing = async {
        let mut wire = Wire::to(&cluster, 2).await;
        let all = MetadataRequest::default().with_topics(None);
        let mut listed = 0;
        while listed < TOPICS {
            let topics = wire.ask(&all, 9).await.topics;
            for partition in topics.iter().flat_map(|it| &it.partitions) {
                assert_eq!(partition.error_code, 0, "{topics:?}");
            }
            listed = topics.len();
        }
    };
    tokio::join!(creating, listing);
}

#[tokio::test]
async fn the_topics_of_one_request_count_each_other_although_they_are_created_together() {
    let cluster = Cluster::start_with(3, &["max.cluster.partitions=90"]).await;
    let mut wire = Wire::to(&cluster, 1).await;
    let names = ["a.b".into(), "a_b".into()].into_iter();
    let names = Vec::from_iter(names.chain((0..100).map(|number| format!("topic-{number}"))));
    let topics = names.iter().map(|name| {
        CreatableTopic::default()
            .with_name(TopicName(name.clone().into()))
            .with_num_partitions(1)
            .with_replication_factor(1)
    });
    let request = CreateTopicsRequest::default().with_topics(topics.collect());
    let results = wire.ask(&request, 5).await.topics;
    assert!(results.iter().map(|it| it.name.as_str()).eq(&names));
    let codes = Vec::from_iter(results.iter().map(|it| it.error_code));
    assert_eq!(codes[..2], [0, InvalidTopicException.code()]);
    let count = |code| codes.iter().filter(|&&it| it == code).count();
    assert_eq!((count(0), count(PolicyViolation.code())), (90, 11));

    let all = MetadataRequest::default().with_topics(None);
    let topics = wire.ask(&all, 9).await.topics;
    let nodes = Vec::from_iter(topics.iter().map(|it| it.partitions[0].replica_nodes[0].0));
    let share = |node| nodes.iter().filter(|&&it| it == node).count();
    assert_eq!([1, 2, 3].map(share), [30; 3]);
}

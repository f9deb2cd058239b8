//! What Metadata says of a topic that is being created.

use kafka_protocol::messages::MetadataRequest;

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

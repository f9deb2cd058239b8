//! A topic's life, and what the cluster tells of itself.

use std::collections::BTreeMap;

use millrace_proto::v1::{self, ErrorCode};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::*;

fn config(settings: &[(&str, &str)]) -> BTreeMap<String, String> {
    settings
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect()
}

async fn alter(
    api: &Api,
    settings: &[(&str, &str)],
    reset: &[&str],
) -> Result<v1::Topic, v1::Error> {
    let request = v1::AlterTopicRequest {
        replica_count: 0,
        name: "log".into(),
        config: config(settings),
        reset_config: reset.iter().map(|&name| name.into()).collect(),
    };
    Ok(answer(api.topics().alter_topic(request).await)?
        .topic
        .unwrap())
}

#[tokio::test]
async fn a_new_topic_is_listed_and_writable_through_every_node_at_once() {
    let cluster = Cluster::start(3).await;
    let second = cluster.api(1).create("second", 0).await;
    let first = cluster.api(2).create("first", 1).await;
    assert_eq!(
        (
            second.partition_count,
            second.replica_count,
            second.layout_epoch
        ),
        (3, 3, 1)
    );
    for id in [3, 1, 2] {
        assert_eq!(
            cluster.api(id).list().await,
            [first.clone(), second.clone()]
        );
        cluster.api(id).append("first", 0, &[&id.to_string()]).await;
    }
    assert_eq!(cluster.api(1).read_values("first").await, [["3", "1", "2"]]);
}

#[tokio::test]
async fn of_several_creations_of_one_name_exactly_one_wins() {
    let cluster = Cluster::start(3).await;
    let request = v1::CreateTopicRequest {
        name: "log".into(),
        ..Default::default()
    };
    let race = cluster
        .ids()
        .map(async |id| cluster.api(id).create_as(request.clone()).await);
    let (won, lost): (Vec<_>, Vec<_>) = futures_util::future::join_all(race)
        .await
        .into_iter()
        .partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    for result in lost {
        assert_refused(result, ErrorCode::TopicExists);
    }

    let tolerant = v1::CreateTopicRequest {
        partition_count: 9,
        if_not_exists: true,
        ..request
    };
    let response = answer(cluster.api(1).topics().create_topic(tolerant).await).unwrap();
    assert_eq!(
        (response.created, response.topic),
        (false, won[0].clone().ok())
    );
}

#[tokio::test]
async fn creations_of_one_name_count_once_toward_the_clusters_partitions() {
    let cluster = Cluster::start_with(3, &["max.cluster.partitions=15"]).await;
    let request = v1::CreateTopicRequest {
        name: "log".into(),
        partition_count: 10,
        if_not_exists: true,
        ..Default::default()
    };
    let api = cluster.api(1);
    let race = (0..16).map(|_| api.create_as(request.clone()));
    for topic in futures_util::future::join_all(race).await {
        assert_eq!(topic.unwrap().partition_count, 10);
    }
}

#[tokio::test]
async fn settings_are_changed_all_or_none_and_can_be_reset() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    let defaults = api.create("log", 1).await.config;
    assert_eq!(defaults["max.message.bytes"], "3145728");

    let altered = alter(
        &api,
        &[("retention.ms", "2d"), ("retention.bytes", "64MiB")],
        &[],
    )
    .await
    .unwrap();
    assert_eq!(altered.config["retention.ms"], "172800000");
    assert_eq!(altered.config["retention.bytes"], "67108864");

    let half_wrong = alter(
        &api,
        &[("retention.bytes", "1GiB"), ("retention.ms", "soon")],
        &[],
    )
    .await;
    assert_mentions(
        &assert_refused(half_wrong, ErrorCode::InvalidRequest),
        &["retention.ms"],
    );
    let misspelt = alter(&api, &[("retention.sm", "1d")], &[]).await;
    assert_mentions(
        &assert_refused(misspelt, ErrorCode::InvalidRequest),
        &["retention.sm", "retention.ms"],
    );
    assert_eq!(cluster.api(2).list().await, [altered]);

    let reset = alter(&cluster.api(3), &[], &["retention.ms"])
        .await
        .unwrap()
        .config;
    assert_eq!(reset["retention.ms"], defaults["retention.ms"]);
    assert_eq!(reset["retention.bytes"], "67108864");
}

#[tokio::test]
async fn a_raised_size_limit_applies_on_every_node_at_once() {
    let cluster = Cluster::start(3).await;
    let request = v1::CreateTopicRequest {
        name: "log".into(),
        config: config(&[("max.message.bytes", "1KiB")]),
        ..Default::default()
    };
    cluster.api(1).create_as(request).await.unwrap();
    let write = to_partition("log", 0, vec![record([0; 2_000])]);
    assert_refused(
        cluster.api(2).produce(write.clone()).await,
        ErrorCode::TooLarge,
    );

    alter(&cluster.api(1), &[("max.message.bytes", "4KiB")], &[])
        .await
        .unwrap();
    for id in [3, 2, 1] {
        cluster.api(id).produce(write.clone()).await.unwrap();
    }
    assert_eq!(cluster.api(1).end_offsets("log").await, [3, 0, 0]);
}

#[tokio::test]
async fn a_topic_grows_with_its_records_in_place() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    api.append("log", 0, &["old"]).await;

    let grown = api.resize("log", 2).await.unwrap();
    assert_eq!((grown.partition_count, grown.layout_epoch), (2, 2));
    assert_eq!(api.resize("log", 2).await.unwrap(), grown);
    assert_refused(api.resize("log", 0).await, ErrorCode::InvalidRequest);

    cluster.api(2).append("log", 1, &["new"]).await;
    assert_eq!(cluster.api(3).read_values("log").await, [["old"], ["new"]]);
}

#[tokio::test]
async fn a_topic_made_again_under_its_old_name_is_a_new_one() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    let old = api.create("log", 1).await;
    api.append("log", 0, &["old", "older"]).await;
    api.delete("log", &old.id).await.unwrap();
    for id in cluster.ids() {
        assert_eq!(cluster.api(id).list().await, []);
        assert_refused(
            cluster.api(id).fetch(fetch_request("log", 0, 0)).await,
            ErrorCode::TopicNotFound,
        );
    }

    assert_ne!(api.create("log", 1).await.id, old.id);
    let write = v1::ProduceRequest {
        topic_id: old.id.clone(),
        ..to_topic("log", text_records(&["late"]))
    };
    assert_refused(api.produce(write).await, ErrorCode::TopicNotFound);
    let read = v1::FetchRequest {
        topic_id: old.id.clone(),
        ..fetch_request("log", 0, 0)
    };
    assert_refused(api.fetch(read).await, ErrorCode::TopicNotFound);
    assert_refused(api.delete("log", &old.id).await, ErrorCode::TopicNotFound);

    assert_eq!(api.append("log", 0, &["new"]).await, 0);
    assert_eq!(api.read_values("log").await, [["new"]]);
}

#[tokio::test]
async fn a_node_that_was_down_learns_of_the_topics_deleted_and_created_meanwhile() {
    let mut cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    for name in ["gone", "log"] {
        api.create(name, 1).await;
        api.append(name, 0, &["old"]).await;
    }
    cluster.stop(3).await;
    for name in ["gone", "log"] {
        api.delete(name, "").await.unwrap();
    }
    let recreated = api.create("log", 1).await;
    api.append("log", 0, &["new"]).await;

    cluster.bring_back(3).await;
    assert_eq!(cluster.api(3).list().await, [recreated]);
    assert_eq!(cluster.api(3).read_values("log").await, [["new"]]);
}

#[tokio::test]
async fn replicas_and_leaders_are_spread_evenly_across_many_small_topics() {
    let cluster = Cluster::start(3).await;
    let api = cluster.api(1);
    for (number, replica_count) in [1, 1, 1, 3, 3, 3, 3, 3, 3].into_iter().enumerate() {
        let request = v1::CreateTopicRequest {
            name: format!("topic-{number}"),
            partition_count: 1,
            replica_count,
            ..Default::default()
        };
        api.create_as(request).await.unwrap();
    }
    let status = api
        .status_when("the cluster is healthy", |status| status.healthy)
        .await;
    let load: Vec<_> = status
        .nodes
        .iter()
        .map(|node| (node.leaders, node.replicas))
        .collect();
    assert_eq!(load, [(3, 7); 3]);
}

#[tokio::test]
async fn routes_name_each_leader_and_its_address() {
    let cluster = Cluster::start(3).await;
    let topic = cluster.api(1).create("log", 6).await;
    cluster.healthy().await;
    let api = cluster.api(2);
    let routes = answer(
        api.cluster()
            .get_routes(v1::GetRoutesRequest {
                topic: "log".into(),
            })
            .await,
    )
    .unwrap();

    let partitions = api.describe("log").await.unwrap().partitions;
    let leaders = partitions.iter().map(|partition| v1::Route {
        leader: Some(partition.leader()),
    });
    assert_eq!(routes.routes, leaders.collect::<Vec<_>>());
    assert_eq!(
        routes.addresses,
        cluster.ids().map(|id| (id, cluster.address(id))).collect()
    );
    assert_eq!(routes.topic, Some(topic));
}

#[tokio::test]
async fn every_node_answers_grpcs_standard_health_check() {
    let cluster = Cluster::start(3).await;
    for id in cluster.ids() {
        let checked = HealthClient::new(cluster.api(id).channel)
            .check(HealthCheckRequest::default())
            .await;
        assert_eq!(answer(checked).unwrap().status(), ServingStatus::Serving);
    }
}

//! What becomes of the partitions that a shrink removes.

use millrace_client::{ConfigChange, StartAt};
use millrace_proto::v1;

use super::*;

#[tokio::test]
async fn a_removed_partition_is_readable_and_not_writable_until_the_topic_grows_again() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    api.append("log", 1, &["old"]).await;
    let shrunk = api.resize("log", 1).await.unwrap();
    assert_eq!(
        (
            shrunk.partition_count,
            shrunk.draining_count,
            shrunk.layout_epoch
        ),
        (1, 1, 2)
    );
    assert_eq!(api.resize("log", 1).await.unwrap(), shrunk);

    let refused = cluster
        .api(2)
        .produce(to_partition("log", 1, vec![record("refused")]))
        .await;
    assert_mentions(
        &assert_refused(refused, ErrorCode::PartitionNotFound),
        &["draining"],
    );
    let producer = cluster
        .client()
        .producer("log", Default::default())
        .await
        .unwrap();
    let by_library = async || {
        producer
            .send_to(1, millrace_client::Record::new("newest"))
            .await?
            .await
    };
    assert_eq!(
        by_library().await.unwrap_err().code(),
        Code::PartitionNotFound
    );
    assert_eq!(
        cluster
            .printed("consume log --from start --until-end")
            .await,
        "old\n"
    );
    assert_mentions(
        &cluster.printed("topic describe log").await,
        &["Partition 1 is draining", "1 (draining)"],
    );
    let json = cluster
        .cli("topic describe log --json")
        .succeeds()
        .await
        .json();
    assert_eq!(
        [0, 1].map(|it| json["partitions"][it]["draining"].clone()),
        [false, true]
    );

    let compacting = cluster
        .cli("topic alter log --config cleanup.policy=compact")
        .exits(1)
        .await;
    compacting.complains_of(&["draining"]);

    assert_eq!(api.resize("log", 2).await.unwrap().draining_count, 0);
    assert_eq!(cluster.api(3).append("log", 1, &["new"]).await, 1);
    assert_eq!(by_library().await.unwrap().offset, 2);
    assert_eq!(api.read_values("log").await[1], ["old", "new", "newest"]);
}

#[tokio::test]
async fn batches_routed_before_a_resize_are_refused_unless_they_are_stored() {
    let cluster = Cluster::with_log(2).await;
    let api = cluster.api(1);
    let id = answer(
        api.records()
            .create_producer(v1::CreateProducerRequest {})
            .await,
    )
    .unwrap()
    .producer_id;
    let request = |layout_epoch, sequence| {
        let stamp = millrace_record::ProducerStamp {
            id,
            epoch: 0,
            sequence,
        };
        v1::ProduceRequest {
            layout_epoch,
            ..batch_request(
                "log",
                batch(vec![record("a")], Compression::None, Some(stamp)).into_bytes(),
            )
        }
    };
    api.produce(request(1, 0)).await.unwrap();
    api.resize("log", 3).await.unwrap();
    assert_eq!(
        base_offset(&api.produce(request(1, 0)).await.unwrap().results[0]),
        0
    );
    assert_refused(api.produce(request(1, 1)).await, ErrorCode::LayoutChanged);
    assert_refused(api.produce(request(3, 1)).await, ErrorCode::InvalidRequest);
    assert_eq!(
        base_offset(&api.produce(request(2, 1)).await.unwrap().results[0]),
        1
    );
}

#[tokio::test]
async fn retention_frees_a_draining_partition_and_a_new_one_goes_on_from_its_offsets() {
    let mut cluster = Cluster::start_with(3, &["resize.grace.ms=1s"]).await;
    let (api, client) = (cluster.api(1), cluster.client());
    api.create("log", 3).await;
    let producer = client.producer("log", Default::default()).await.unwrap();
    let write = async |value: &'static str| {
        producer
            .send_to(2, millrace_client::Record::new(value))
            .await
            .unwrap()
            .await
            .unwrap()
            .offset
    };
    assert_eq!([write("0").await, write("1").await], [0, 1]);
    let mut reader = client.reader("log", 2, StartAt::End).await.unwrap();
    let worker = [Worker::join(
        &client,
        GROUP,
        &["log"],
        patient().commit_interval(order::COMMIT_INTERVAL),
    )
    .await];
    read_by(&worker, 2).await;
    api.resize("log", 1).await.unwrap();
    let retain = async |time| {
        client
            .admin()
            .alter_topic("log", ConfigChange::new().set("retention.ms", time))
            .await
            .unwrap()
    };
    retain("1").await;
    for id in cluster.ids() {
        let is_freed =
            |status: &v1::GetStatusResponse| status.nodes.iter().all(|it| it.replicas == 1);
        cluster
            .api(id)
            .status_when("the partitions are freed", is_freed)
            .await;
    }
    cluster
        .group_when("the group has let go of them", |it| {
            shares(it) == [[0]] && it.offsets.len() == 1
        })
        .await;
    retain("-1").await;

    cluster.kill_all();
    cluster.launch_all().await;
    assert_eq!(
        cluster
            .api(2)
            .resize("log", 3)
            .await
            .unwrap()
            .draining_count,
        0
    );
    assert_eq!(write("2").await, 2);
    assert_eq!(read_by(&worker, 3).await, [0, 1, 2]);
    assert_eq!(
        number(&within_deadline("it is read", reader.next()).await.unwrap()),
        2
    );
}

/// The partitions of this test are past those that take a trial seal.
#[tokio::test]
async fn the_last_partitions_of_a_wide_topic_are_sealed_and_go_on_from_their_offsets() {
    let cluster = Cluster::start_with(1, &["resize.grace.ms=1s"]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.create("log", 258).await;
    let write = async |layout_epoch, partition| {
        let one = batch(vec![record("a")], Compression::None, None);
        let mut request = batch_request("log", one.into_bytes());
        (request.layout_epoch, request.batches[0].partition) = (layout_epoch, partition);
        api.produce(request).await
    };
    let offset = async |layout_epoch, partition| {
        base_offset(&write(layout_epoch, partition).await.unwrap().results[0])
    };
    assert_eq!(offset(1, 257).await, 0);
    api.resize("log", 257).await.unwrap();
    assert_refused(write(1, 256).await, ErrorCode::LayoutChanged);
    let retain = async |time| {
        let change = ConfigChange::new().set("retention.ms", time);
        admin.alter_topic("log", change).await.unwrap()
    };
    retain("1").await;
    api.status_when("the last is freed", |it| it.nodes[0].replicas == 257)
        .await;
    retain("-1").await;

    api.resize("log", 259).await.unwrap();
    assert_eq!([offset(3, 257).await, offset(3, 258).await], [1, 0]);
    api.resize("log", 260).await.unwrap();
    assert_refused(write(3, 258).await, ErrorCode::LayoutChanged);
    assert_eq!(offset(4, 258).await, 1);
}

#[tokio::test]
async fn kafkas_producers_write_to_draining_partitions_which_stay_until_they_have_stopped() {
    let mut cluster = Cluster::start_with(1, &["resize.grace.ms=10s"]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.create("log", 8).await;
    api.append("log", 7, &["before"]).await;
    api.resize("log", 2).await.unwrap();
    let mut wire = Wire::to(&cluster, 1).await;
    let one = || batch(vec![record("after")], Compression::None, None);
    for partition in 0..8 {
        let offset = wire.append_to(partition, one()).await;
        assert_eq!(offset, Ok(u64::from(partition == 7)));
    }
    for options in ["", "--group workers"] {
        let line = format!("consume log --from start --until-end {options}");
        assert_eq!(cluster.printed(&line).await.lines().count(), 9);
    }
    let described = cluster.printed("topic describe log").await;
    assert_mentions(&described, &["Kafka client last wrote", "none is freed"]);

    // Another topic, which no Kafka client writes to, shows when an emptied partition's time is up.
    api.create("other", 2).await;
    assert!(wire.append(one()).await.is_ok());
    for partition in 2..8 {
        admin
            .trim_topic("log", partition, 1 + u64::from(partition == 7))
            .await
            .unwrap();
    }
    api.resize("other", 1).await.unwrap();
    eventually("the other topic has drained", async || {
        assert!(Wire::to(&cluster, 1).await.append(one()).await.is_ok());
        let draining = Vec::from_iter(api.list().await.iter().map(|it| it.draining_count));
        require(draining, |it| *it == [6, 0])
    })
    .await;

    cluster.stop(1).await;
    cluster.set(&["resize.grace.ms=10"]);
    cluster.launch_all().await;
    let is_freed = |status: &v1::GetStatusResponse| status.nodes[0].replicas == 3;
    cluster
        .api(1)
        .status_when("the partitions are freed", is_freed)
        .await;
    assert_eq!(Wire::to(&cluster, 1).await.leader_epochs().await.len(), 2);
}

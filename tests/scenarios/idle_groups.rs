//! Groups that programs make up and leave behind.

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, GroupId};
use millrace_proto::v1;
use millrace_record::partition_for_key;

use crate::harness::*;
use crate::kafka::Wire;

const SHARDS: u32 = 12;
const GROUPS_IN_A_SHARD: usize = 10_000;

async fn commit(api: &Api, group: &str, offset: u64) {
    let request = v1::CommitOffsetsRequest {
        group: group.into(),
        offsets: vec![group_offset("log", 0, offset)],
    };
    answer(api.groups().commit_offsets(request).await).unwrap();
}

/// Names of groups that share a shard with [`GROUP`].
fn names_in_one_shard() -> impl Iterator<Item = String> {
    let shard_of = |name: &str| partition_for_key(name.as_bytes(), SHARDS);
    let names = (0..).map(|number| format!("made-up-{number}"));
    names.filter(move |name| shard_of(name) == shard_of(GROUP))
}

async fn until_gauge_is(cluster: &Cluster, count: usize) {
    eventually("the gauge counts the groups", async || {
        let metrics = cluster.http(1, "GET /metrics", &[]).await;
        require(metrics.metric("millrace_groups"), |it| {
            *it == Some(count as f64)
        })
    })
    .await;
}

#[tokio::test]
async fn an_idle_group_goes_once_its_topics_keep_none_of_its_offsets() {
    let cluster = Cluster::start_with(1, &["group.retention.ms=300ms"]).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    api.create("log", 1).await;
    api.deal("log", 1, 0..3).await;
    commit(&api, GROUP, 1).await;
    let _member = Member::join(&api, join_request()).await;
    commit(&api, "kept", 2).await;
    commit(&api, "overtaken", 1).await;
    until_gauge_is(&cluster, 3).await;

    admin.trim_topic("log", 0, 2).await.unwrap();
    until_gauge_is(&cluster, 2).await;
    let left = admin.list_groups().await.unwrap();
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| &it.name)),
        ["kept", GROUP]
    );
}

#[tokio::test]
async fn a_full_shard_gives_up_its_longest_idle_group_for_a_new_one() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let mut names = names_in_one_shard();
    let [revived, oldest, newest] = [(); 3].map(|()| names.next().unwrap());

    commit(&api, GROUP, 0).await;
    let _member = Member::join(&api, join_request()).await;
    commit(&api, &revived, 0).await;
    commit(&api, &oldest, 0).await;
    let others = stream::iter(names.take(GROUPS_IN_A_SHARD - 3));
    let api = &api;
    others
        .for_each_concurrent(500, |name| async move { commit(api, &name, 0).await })
        .await;
    commit(api, &revived, 0).await;

    commit(api, &newest, 0).await;
    assert_eq!(cluster.committed(&oldest).await, "");
    for kept in [GROUP, &revived, &newest] {
        assert_eq!(cluster.committed(kept).await, "log-0=0");
    }
    until_gauge_is(&cluster, GROUPS_IN_A_SHARD).await;
}

#[tokio::test]
async fn a_shard_full_of_groups_with_members_does_not_blame_a_new_groups_size() {
    let cluster = Cluster::start(1).await;
    let join = async |wire: &mut Wire, group: &str| {
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_member_id("m".into())
            .with_rebalance_timeout_ms(60_000)
            .with_topic_partitions(Some(Vec::new()))
            .with_subscribed_topic_names(Some(Vec::new()));
        wire.ask(&request, 1).await
    };
    let names = Vec::from_iter(names_in_one_shard().take(GROUPS_IN_A_SHARD));
    stream::iter(names.chunks(50))
        .for_each_concurrent(None, async |names| {
            let mut wire = Wire::to(&cluster, 1).await;
            for name in names {
                assert_eq!(join(&mut wire, name).await.error_code, 0);
            }
        })
        .await;
    let refusal = join(&mut Wire::to(&cluster, 1).await, GROUP).await;
    assert_eq!(refusal.error_code, ResponseError::PolicyViolation.code());
    assert_mentions(&refusal.error_message.unwrap(), &["none is idle"]);
}

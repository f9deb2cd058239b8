//! Groups from outside.

use futures_util::future::join_all;
use millrace_proto::v1::{self, Error, ErrorCode};

use super::through_a_follower;
use crate::harness::*;

async fn commit(api: &Api, group: &str, offsets: Vec<v1::GroupOffset>) -> Result<(), Error> {
    let group = group.into();
    let request = v1::CommitOffsetsRequest { group, offsets };
    answer(api.groups().commit_offsets(request).await).map(drop)
}

#[tokio::test]
async fn offsets_are_committed_and_read_without_joining_but_not_behind_a_members_back() {
    let (cluster, api) = through_a_follower().await;
    api.append("log", 0, &["a", "b"]).await;
    let noted = v1::GroupOffset {
        metadata: "né".into(),
        ..group_offset("log", 0, 1)
    };
    commit(&api, GROUP, vec![noted]).await.unwrap();
    for node in cluster.ids() {
        let request = v1::GetOffsetsRequest {
            group: GROUP.into(),
            topic: "log".into(),
            page_token: None,
        };
        let read = answer(cluster.api(node).groups().get_offsets(request).await).unwrap();
        let [offset] = &read.offsets[..] else {
            panic!("{read:?}")
        };
        assert_eq!((offset.offset, &*offset.metadata), (1, "né"));
    }

    for (bad, code) in [
        (group_offset("absent", 0, 0), ErrorCode::TopicNotFound),
        (group_offset("log", 1, 0), ErrorCode::PartitionNotFound),
        (group_offset("log", 0, 3), ErrorCode::OffsetOutOfRange),
    ] {
        assert_refused(
            commit(&api, GROUP, vec![group_offset("log", 0, 2), bad]).await,
            code,
        );
    }
    assert_refused(
        commit(&api, GROUP, Vec::new()).await,
        ErrorCode::InvalidRequest,
    );
    let mut member = Member::join(&api, join_request()).await;
    assert_eq!(member.next().await, "assigned 0@1");
    let behind_its_back = commit(&api, GROUP, vec![group_offset("log", 0, 2)]).await;
    assert_refused(behind_its_back, ErrorCode::GroupNotEmpty);
    assert_eq!(cluster.committed(GROUP).await, "log-0=1");
}

#[tokio::test]
async fn groups_of_all_shards_are_listed_in_order_over_several_pages() {
    let (cluster, api) = through_a_follower().await;
    let names: Vec<_> = (0..1010).map(|number| format!("g{number:04}")).collect();
    for names in names.chunks(100) {
        let commits = names
            .iter()
            .map(|name| commit(&api, name, vec![group_offset("log", 0, 0)]));
        join_all(commits).await.into_iter().for_each(Result::unwrap);
    }
    let listed = cluster.client().admin().list_groups().await.unwrap();
    assert_eq!(
        Vec::from_iter(listed.into_iter().map(|group| group.name)),
        names
    );
}

#[tokio::test]
async fn without_a_majority_the_status_and_a_join_say_so() {
    let mut cluster = Cluster::with_log(1).await;
    cluster.kill(2);
    cluster.kill(3);
    let api = cluster.api(1);
    let names_the_coordinator =
        |it: &String| it.contains("coordinator") && it.contains("no majority");
    api.status_when("the coordinator is reported", |it| {
        it.problems.iter().any(names_the_coordinator)
    })
    .await;
    let refusal = Member::try_join(&api, join_request()).await;
    assert_mentions(
        &assert_refused(refusal, ErrorCode::Unavailable),
        &["node 2 and node 3"],
    );
}

//! Nothing is too large for the message that has to carry it.

use millrace_proto::v1::{self, ErrorCode};
use millrace_record::{Compression, partition_for_key};

use crate::harness::*;

/// Offsets with the longest metadata, for the first partitions of `log`.
async fn commit_long_offsets(api: &Api, group: &str, partitions: u32) -> Vec<v1::GroupOffset> {
    let offsets = (0..partitions).map(|partition| v1::GroupOffset {
        metadata: format!("{partition:4096}"),
        ..group_offset("log", partition, 0)
    });
    let request = v1::CommitOffsetsRequest {
        group: group.into(),
        offsets: offsets.collect(),
    };
    answer(api.groups().commit_offsets(request.clone()).await).unwrap();
    request.offsets
}

/// The metadata of a group's offsets, and how many pages they came in.
async fn read_metadata(api: &Api, group: &str) -> (Vec<String>, u32) {
    let (mut metadata, mut pages, mut token) = (Vec::new(), 0, String::new());
    while pages == 0 || !token.is_empty() {
        let request = v1::GetOffsetsRequest {
            group: group.into(),
            page_token: Some(token),
            ..Default::default()
        };
        let page = answer(api.groups().get_offsets(request).await).unwrap();
        metadata.extend(page.offsets.into_iter().map(|it| it.metadata));
        (token, pages) = (page.next_page_token, pages + 1);
    }
    (metadata, pages)
}

#[tokio::test]
async fn offsets_beyond_grpcs_default_limit_come_in_pages() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1_030).await;
    let committed = commit_long_offsets(&api, GROUP, 1_030).await;
    let (metadata, pages) = read_metadata(&api, GROUP).await;
    assert!(committed.iter().map(|it| &it.metadata).eq(&metadata));
    assert_eq!(pages, 3);
}

#[tokio::test]
async fn a_large_snapshot_reaches_a_replica_in_pieces() {
    let mut cluster = Cluster::start_with(3, &["raft.log.bytes=64KiB"]).await;
    let api = cluster.api(1);
    api.create("log", 16).await;
    cluster.stop(3).await;
    let names = (0..).map(|number| format!("group-{number}"));
    let groups = names.filter(|name| partition_for_key(name.as_bytes(), 12) == 0);
    let (groups, mut committed) = (Vec::from_iter(groups.take(50)), Vec::new());
    for group in &groups {
        committed = commit_long_offsets(&api, group, 16).await;
    }
    cluster.bring_back(3).await;
    let log = cluster.node(3).output().stderr;
    assert_mentions(&log, &["a snapshot has arrived in 4 pieces"]);

    // Node 2 misses a commit, so only node 3 can lead the shard once node 1 has gone.
    cluster.stop(2).await;
    commit_long_offsets(&api, &groups[0], 16).await;
    cluster.kill(1);
    cluster.launch(2);
    let api = cluster.api(3);
    eventually("node 3 leads the shard", async || {
        let request = v1::DescribeGroupRequest {
            group: groups[0].clone(),
            page_token: None,
        };
        let described = answer(api.groups().describe_group(request).await);
        require(described.map(|it| it.coordinator), |it| *it == Ok(3))
    })
    .await
    .unwrap();
    for group in &groups {
        let (metadata, _) = read_metadata(&api, group).await;
        assert!(committed.iter().map(|it| &it.metadata).eq(&metadata));
    }
}

#[tokio::test]
async fn by_default_every_record_that_is_accepted_reaches_a_default_client() {
    let cluster = Cluster::start(1).await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    let large = vec![record(vec![0; 5 << 20])];
    let batches = Compression::ALL.map(|codec| batch(large.clone(), codec, None).into_bytes());
    let writes = batches.map(|batch| batch_request("log", batch));
    let writes = Vec::from_iter(writes.into_iter().chain([to_topic("log", large)]));
    for write in writes.clone() {
        let refusal = assert_refused(api.produce(write).await, ErrorCode::TooLarge);
        assert_mentions(&refusal, &["max.message.bytes"]);
    }

    // Headers take more room in gRPC than in a batch.
    let header = v1::Header {
        key: "k".into(),
        value: Some("v".into()),
    };
    let largest = v1::Record {
        headers: vec![header; 65_536],
        ..record(vec![0; (3 << 20) - 4 * 65_536 - 100])
    };
    for (offset, codec) in (0..).zip([Compression::None, Compression::Zstd]) {
        let batch = batch(vec![largest.clone()], codec, None).into_bytes();
        api.produce(batch_request("log", batch)).await.unwrap();
        for format in [v1::Format::Records, v1::Format::Batches] {
            let request = v1::FetchRequest {
                format: format.into(),
                max_bytes: u32::MAX,
                ..fetch_request("log", 0, offset)
            };
            assert_eq!(api.fetch(request).await.unwrap().next_offset, offset + 1);
        }
    }

    let raise = "topic alter log --config max.message.bytes=8MiB";
    cluster.printed(raise).await;
    for write in writes {
        api.produce(write).await.unwrap();
    }
}

#[tokio::test]
async fn a_listing_is_whole_when_one_shard_has_most_of_it() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client();
    let names = (0..3000).map(|number| format!("id-{number:04}"));
    let is_chosen =
        |name: &String| partition_for_key(name.as_bytes(), 12) == 0 || name.ends_with("00");
    let names = Vec::from_iter(names.filter(is_chosen));
    for name in &names {
        let starting = client.transactional_producer(name, Default::default());
        starting.await.unwrap();
    }
    let listed = client.admin().list_transactions(true).await.unwrap();
    assert_eq!(Vec::from_iter(listed.into_iter().map(|it| it.id)), names);
}

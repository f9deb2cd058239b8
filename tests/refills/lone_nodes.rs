//! Nodes that go on from a damaged folder with no other node to admit them.

use millrace_proto::v1::{ErrorCode, Verdict};

use super::lone_replicas::{assert_is_kept, crash_with_a_bad_header, with_solo};
use super::*;
use crate::harness::Listener;

const WHOLE_HEADER: Range<usize> = 0..44;

/// Checks that of `count` markers only the last but two is gone, and that those after it lie past all their offsets.
fn assert_lacks_one(mut before: Vec<(u64, String)>, count: u64) {
    let (offsets, after): (Vec<_>, Vec<_>) = before.drain(count as usize - 3..).unzip();
    assert_eq!(before, in_place(0..count - 3));
    assert_eq!(after, [marker(count - 2), marker(count - 1)]);
    assert!(offsets[0] >= count, "{offsets:?}");
}

/// Crashes a cluster of one, and cuts its journal at the write that holds `text`.
async fn crash_with_a_cut(cluster: &mut Cluster, text: &str) {
    cluster.kill(1);
    let (path, bytes, at) = find_in_journal(&cluster.data_dir(1), text).unwrap();
    fs::write(path, &bytes[..at / 4096 * 4096]).unwrap();
    salvage(cluster).await;
}

/// Checks that a cluster of one sets nothing aside unasked, and then asks it to.
async fn salvage(cluster: &mut Cluster) {
    let (before, file) = (set_aside(cluster, 1), cluster.data_dir(1).join("alone"));
    let refused = cluster.serve(1, &[]).exits(1).await;
    refused.complains_of(&["is damaged", file.to_str().unwrap()]);
    assert_eq!(set_aside(cluster, 1), before);
    fs::write(file, "").unwrap();
    cluster.launch(1);
    cluster.node(1).logs("goes on alone").await;
}

#[tokio::test]
async fn a_header_that_is_gone_costs_a_cluster_of_one_only_that_batch() {
    let mut cluster = Cluster::start(1).await;
    create(&cluster, "solo", 1, 1).await;
    create(&cluster, "log", 1, 1).await;
    cluster.api(1).append("log", 0, &["a", "b"]).await;
    let mut member = Member::join(&cluster.api(1), join_request()).await;
    assert_eq!(member.next().await, "assigned 0@0");
    assert_eq!(member.next().await, "records 0@2: a b");
    member
        .commit(vec![group_offset("log", 0, 1)])
        .await
        .unwrap();
    let count = crash_with_a_bad_header(&mut cluster, 1, WHOLE_HEADER).await;
    salvage(&mut cluster).await;
    cluster.healthy().await;
    assert_is_kept(&cluster, 1).await;
    cluster.kill(1);
    cluster.bring_back(1).await;

    assert_lacks_one(records(&cluster, "solo").await, count);
    let offsets = cluster
        .client()
        .admin()
        .committed_offsets(GROUP)
        .await
        .unwrap();
    assert_eq!(offsets.len(), 1);
    assert!(cluster.api(1).append("log", 0, &["c"]).await >= 2);
    let values = records(&cluster, "log").await.into_iter().map(|it| it.1);
    assert_eq!(Vec::from_iter(values), ["a", "b", "c"]);
}

#[tokio::test]
async fn a_cluster_of_one_outlasts_cuts_in_its_journal_and_gives_out_no_offset_twice() {
    let mut cluster = Cluster::start(1).await;
    create(&cluster, "log", 1, 1).await;
    let mut kept = Vec::new();
    for round in 1..=2 {
        // After a clean stop, a checkpoint has all that came before.
        let value = format!("kept {round}");
        kept.push((cluster.api(1).append("log", 0, &[&value]).await, value));
        cluster.stop(1).await;
        cluster.bring_back(1).await;
        let mut open = Transactor::start(&cluster.api(1), "open").await;
        open.write(0, &["uncommitted"]).await.unwrap();
        let lost = cluster.api(1).append("log", 0, &[&marker(round)]).await;
        crash_with_a_cut(&mut cluster, &marker(round)).await;
        cluster.healthy().await;
        assert_eq!(set_aside(&cluster, 1).len() as u64, round);
        open.api = cluster.api(1);
        assert_refused(open.end(Verdict::Commit).await, ErrorCode::ProducerFenced);
        let next = cluster.api(1).append("log", 0, &["next"]).await;
        assert!(next > lost);
        kept.push((next, "next".into()));
        until_read(&cluster, &kept).await;
    }
}

async fn until_read(cluster: &Cluster, expected: &[(u64, String)]) {
    eventually("the records are read", async || {
        require(records(cluster, "log").await, |it| it == expected)
    })
    .await;
}

#[tokio::test]
async fn the_damaged_folder_of_a_node_that_was_given_up_can_be_read_alone_but_only_if_asked() {
    let (mut cluster, holder) = with_solo().await;
    let count = crash_with_a_bad_header(&mut cluster, holder, WHOLE_HEADER).await;
    let [survivor, _] = cluster.others(holder);
    cluster.recover(survivor, &[holder]).await;
    // As if it had been started once more, with its peers.
    fs::create_dir(cluster.data_dir(holder).join("damaged.new")).unwrap();

    let mut apart = Cluster::unstarted(1).await;
    fs::rename(cluster.data_dir(holder), apart.data_dir(holder)).unwrap();
    apart.launch(holder);
    apart
        .node(holder)
        .logs("waits for a member of its cluster")
        .await;
    apart.stop(holder).await;
    fs::write(set_aside(&apart, holder)[0].join("alone"), "").unwrap();
    apart.launch(holder);
    apart
        .api(holder)
        .status_when("it is a member", |it| !it.id.is_empty())
        .await;
    apart.api(holder).leader("solo").await;
    let consume = millrace("consume solo --json --until-end");
    let saved = consume
        .env("MILLRACE_SERVERS", apart.address(holder))
        .succeeds()
        .await;
    assert_lacks_one(
        Vec::from_iter(saved.json_lines().into_iter().map(record_of)),
        count,
    );
    assert_is_kept(&apart, holder).await;
    let peer_address = apart.ports.address(holder, Listener::Peer);
    assert!(std::net::TcpStream::connect(peer_address).is_err());

    let load = cluster.cli("produce solo --format jsonl --keep-partition");
    load.input(saved.text()).succeeds().await;
    assert_eq!(records(&cluster, "solo").await.len() as u64, count - 1);
}

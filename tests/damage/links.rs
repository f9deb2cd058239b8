//! Bytes that change on the links between nodes.

use millrace_proto::v1::produce_result::Result as Outcome;

use super::*;
use crate::storm::network::Tampering;
use crate::storm::rig::Rig;

/// The Rust client repeats a write until it is stored, once.
async fn send(rig: &Rig, value: &str) {
    rig.cluster.cli("produce log").input(value).succeeds().await;
}

async fn assert_every_node_has(rig: &mut Rig, expected: &[String]) {
    rig.heal();
    rig.cluster.healthy().await;
    level(&rig.cluster).await;
    for id in rig.cluster.ids() {
        assert_eq!(rig.cluster.api(id).read_values("log").await, [expected]);
    }
    rig.cluster.stop_all().await;
    for id in rig.cluster.ids() {
        check(&rig.cluster, id).succeeds().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_record_that_changes_in_a_forwarded_write_or_an_append_is_never_stored() {
    let mut rig = Rig::start(3, &[]).await;
    rig.cluster.api(1).create("log", 1).await;
    let leader = rig.cluster.api(1).leader("log").await;
    let [follower, _] = rig.cluster.others(leader);
    let change = Tampering::Replace("pay=1000", "pay=9000");

    rig.tamper((leader, follower), change);
    rig.cluster
        .api(leader)
        .append("log", 0, &["pay=1000"])
        .await;
    level(&rig.cluster).await;
    rig.tamper((follower, leader), change);
    let write = to_partition("log", 0, text_records(&["pay=1000"]));
    let forwarded = rig.cluster.api(follower).produce(write).await;
    assert_eq!(rig.network.tamperer.lock().changes, 2);
    let outcome = forwarded.map(|it| it.results[0].result.clone());
    assert!(
        !matches!(outcome, Ok(Some(Outcome::BaseOffset(_)))),
        "{outcome:?}"
    );
    send(&rig, "pay=2000").await;
    assert_every_node_has(&mut rig, &["pay=1000".into(), "pay=2000".into()]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_record_that_changes_on_its_way_to_a_node_without_a_replica_is_never_served() {
    let rig = Rig::start(3, &[]).await;
    let create = rig
        .cluster
        .cli("topic create log --partitions 1 --replicas 1");
    create.succeeds().await;
    send(&rig, "pay=1000").await;
    let holder = rig.cluster.api(1).leader("log").await;
    let [other, _] = rig.cluster.others(holder);
    rig.tamper((holder, other), Tampering::Replace("pay=1000", "pay=9000"));
    let api = rig.cluster.api(other);
    let fetched = eventually("a fetch is answered", async || {
        (api.fetch(fetch_request("log", 0, 0)).await).map_err(|it| it.message)
    });
    assert_eq!(values(&fetched.await.records), ["pay=1000"]);
    assert_eq!(rig.network.tamperer.lock().changes, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn bits_that_flip_anywhere_on_one_node_s_links_change_nothing_and_leave_no_link_down() {
    let mut rig = Rig::around(Cluster::unstarted(3).await).await;
    let flip = |rig: &Rig, one_in| {
        for direction in [(1, 3), (3, 1), (2, 3), (3, 2)] {
            rig.tamper(direction, Tampering::FlipBits(one_in));
        }
    };
    // From the start, so that the calls which found the cluster are struck too.
    flip(&rig, 20);
    rig.cluster.ids().for_each(|id| rig.launch(id));
    rig.cluster.healthy().await;
    rig.heal();
    rig.cluster
        .cli("topic create log --partitions 1")
        .succeeds()
        .await;
    flip(&rig, 10);
    let mut count = 0;
    while count < 10 || rig.network.tamperer.lock().changes < 30 {
        send(&rig, &marker(count)).await;
        count += 1;
    }
    assert_every_node_has(&mut rig, &markers(count)).await;
}

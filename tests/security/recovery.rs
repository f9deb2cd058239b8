//! A node finds out whether its peers are gone without a login to them, and is refilled by them.

use std::fs;

use millrace_client::{NewTopic, Record};

use super::Locked;
use crate::harness::*;
use crate::storm::machine::Machine;

#[tokio::test]
async fn a_locked_node_that_is_cut_off_does_not_give_up_nodes_that_answer_clients() {
    let mut locked = Locked::unstarted(3, true).await.launched().await;
    locked.cluster.stop(3).await;
    let port = |id| locked.cluster.ports.address(id, Listener::Peer).port();
    let dead_ends = [1, 2].map(|id| (port(id), port(5)));
    let machine = Machine::new(&locked.cluster.data_dir(3), dead_ends.into());
    let serve = locked.with_certificate(locked.cluster.serve(3, &[]), ".", 3);
    locked.cluster.launch_as(3, machine.host(serve));

    let refusal = locked.client_of(3, "admin").admin().recover(&[1, 2]).await;
    let refusal = refusal.unwrap_err().to_string();
    assert_mentions(&refusal, &["is running", "answers clients"]);
}

#[tokio::test]
async fn a_locked_node_salvages_its_lone_replica_once_its_disk_is_mounted_again() {
    let mut locked = Locked::unstarted(3, true).await.launched().await;
    let solo = NewTopic::new("solo").partitions(3).replicas(1);
    locked.admin().create_topic(solo).await.unwrap();
    let client = locked.client_of(1, "admin");
    let append_to_each = async |offset| {
        let producer = client.producer("solo", Default::default()).await.unwrap();
        for partition in 0..3 {
            let sent = producer.send_to(partition, Record::new("x")).await.unwrap();
            assert_eq!(sent.await.unwrap().offset, offset);
        }
    };
    append_to_each(0).await;
    let (dir, disk) = (locked.cluster.data_dir(3), locked.cluster.data_dir(4));
    locked.cluster.stop(3).await;
    fs::rename(&dir, &disk).unwrap();
    locked.launch(3);
    locked.cluster.node(3).logs("is a member of cluster").await;
    locked.cluster.kill(3);
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&disk, &dir).unwrap();
    locked.launch(3);
    locked.cluster.node(3).logs("salvaged whole").await;
    locked.healthy().await;
    append_to_each(1).await;
}

//! Only nodes get anything from the peer address. `interop/kafka` has a caller over TLS without a certificate.

use std::fs;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::Locked;
use crate::harness::*;

/// All that node 1's peer address says to `bytes`, until it hangs up.
async fn answer_to(locked: &Locked, bytes: &[u8]) -> Vec<u8> {
    let mut socket = TcpStream::connect(locked.cluster.ports.address(1, Listener::Peer))
        .await
        .unwrap();
    let mut answer = Vec::new();
    socket.write_all(bytes).await.unwrap();
    _ = within_deadline("the node hangs up", socket.read_to_end(&mut answer)).await;
    answer
}

/// Whether node 1 tells of its cluster, as it does to a node that is about to join.
async fn introduces_itself(cluster: &Cluster) -> bool {
    let mut grpc =
        Grpc::new(Api::new(&cluster.ports.address(1, Listener::Peer).to_string()).channel);
    grpc.ready().await.unwrap();
    let path = "/millrace.cluster.FoundingService/Introduce"
        .parse()
        .unwrap();
    grpc.unary(
        tonic::Request::new(()),
        path,
        ProstCodec::<(), ()>::default(),
    )
    .await
    .is_ok()
}

/// Node 4 tries to join with whatever `serve` has, and is turned away.
async fn is_kept_out(locked: &Locked, serve: Command) {
    let stranger = serve.spawn();
    stranger.logs("the handshake failed").await;
    assert_eq!(
        locked.admin().cluster_status().await.unwrap().nodes.len(),
        3
    );
}

async fn joins(locked: &Locked, serve: Command) {
    let _newcomer = serve.spawn();
    eventually("node 4 is a member", async || {
        require(locked.admin().cluster_status().await.unwrap(), |it| {
            it.healthy && it.nodes.len() == 4
        })
    })
    .await;
}

#[tokio::test]
async fn without_the_secret_a_stranger_gets_nothing_but_a_nonce() {
    assert!(introduces_itself(&Cluster::start(1).await).await);
    let mut locked = Locked::start(3).await;
    assert!(!introduces_itself(&locked.cluster).await);
    assert_eq!(answer_to(&locked, b"MILLRACE\0\0\0\0").await, b"");
    let guess = [&b"PROVE/1\n"[..], &[7; 64]].concat();
    let (first, second) = (
        answer_to(&locked, &guess).await,
        answer_to(&locked, &guess).await,
    );
    assert!(first.len() == 32 && first != second);
    locked.cluster.node(1).logs("offered no proof").await;

    let member = locked.cluster.joining(4, 1);
    locked.save("cluster.secret.file", "what a stranger guesses");
    is_kept_out(&locked, locked.cluster.joining(4, 1)).await;
    joins(&locked, member).await;
}

#[tokio::test]
async fn without_a_certificate_from_the_clusters_ca_a_stranger_gets_nothing() {
    let locked = Locked::unstarted(3, true).await.launched().await;
    locked.issue("other").await;
    let read = |name| fs::read(locked.path(name)).unwrap();
    assert!(!introduces_itself(&locked.cluster).await);
    // TLS's own alert.
    assert!(answer_to(&locked, b"MILLRACE\0\0\0\0").await.len() <= 7);

    // It trusts the cluster, so only the cluster's check of it can fail.
    fs::write(
        locked.path("other/ca.pem"),
        [read("other/ca.pem"), read("ca.pem")].concat(),
    )
    .unwrap();
    is_kept_out(
        &locked,
        locked.with_certificate(locked.cluster.joining(4, 1), "other", 4),
    )
    .await;
    joins(
        &locked,
        locked.with_certificate(locked.cluster.joining(4, 1), ".", 4),
    )
    .await;
}

#[tokio::test]
async fn with_tls_and_a_secret_a_good_certificate_is_not_enough() {
    let mut locked = Locked::unstarted(3, true).await;
    locked.save("cluster.secret.file", "what every node knows");
    locked = locked.launched().await;
    locked.save("cluster.secret.file", "what a stranger guesses");
    is_kept_out(
        &locked,
        locked.with_certificate(locked.cluster.joining(4, 1), ".", 4),
    )
    .await;

    locked.cluster.kill(3);
    locked.launch(3);
    eventually("the status says why node 3 is out", async || {
        let problems = locked.admin().cluster_status().await.unwrap().problems;
        require(problems, |all| {
            all.iter()
                .any(|it| it.starts_with("node 3") && it.contains("cluster.secret.file"))
        })
    })
    .await;
}

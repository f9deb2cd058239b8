//! Only nodes get anything from the peer address. `interop/kafka` has a caller over TLS without a certificate.

use std::fs;
use std::time::Duration;

use millrace_client::{Grant, NewTopic, Record, Right, StartAt};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::{Locked, PASSWORD};
use crate::harness::*;
use crate::storm::machine::Machine;
use crate::storm::network::Network;

const PASSWORD_FILE: &str = "auth.admin.password.file";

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

/// Three nodes that are not started, with no secret, and as yet with no logins.
async fn without_a_secret(has_tls: bool) -> Locked {
    let locked = Locked {
        cluster: Cluster::unstarted(3).await,
        files: TempDir::new().unwrap(),
        has_tls,
    };
    locked.issue(".").await;
    locked
}

/// Node 4 joins through node 1, with a certificate from the cluster's CA if it has TLS.
fn newcomer(locked: &Locked) -> Command {
    locked.with_certificate(locked.cluster.joining(4, 1), ".", 4)
}

#[tokio::test]
async fn with_logins_only_a_node_that_has_admins_password_joins_on_loopback() {
    let mut locked = without_a_secret(false).await;
    let without_password = newcomer(&locked);
    locked.save(PASSWORD_FILE, "what a stranger guesses");
    let with_another_password = newcomer(&locked);
    locked.save(PASSWORD_FILE, PASSWORD);
    locked = locked.launched().await;
    assert!(!introduces_itself(&locked.cluster).await);
    assert_eq!(answer_to(&locked, b"MILLRACE\0\0\0\0").await, b"");

    let stranger = without_password.spawn();
    stranger.logs("has hung up; check that").await;
    drop(stranger);
    is_kept_out(&locked, with_another_password).await;

    // Whoever takes a stopped node's port cannot pass a caller's proof on to another node.
    locked.cluster.stop(3).await;
    let [second, third] = [2, 3].map(|id| locked.cluster.ports.address(id, Listener::Peer));
    let taken = TcpListener::bind(third).await.unwrap();
    let (mut caller, _) = taken.accept().await.unwrap();
    let mut callee = TcpStream::connect(second).await.unwrap();
    let relaying = tokio::io::copy_bidirectional(&mut caller, &mut callee);
    let relayed = within_deadline("both hang up", relaying).await;
    assert_eq!(relayed.unwrap().1, 32, "node 2 says more than its nonce");
    drop(taken);
    locked.launch(3);
    joins(&locked, newcomer(&locked)).await;
}

#[tokio::test]
async fn with_logins_a_certificate_is_not_enough_to_join() {
    let mut locked = without_a_secret(true).await;
    let without_password = newcomer(&locked);
    locked.save(PASSWORD_FILE, "what a stranger guesses");
    let with_another_password = newcomer(&locked);
    locked.save(PASSWORD_FILE, PASSWORD);
    locked = locked.launched().await;
    is_kept_out(&locked, without_password).await;
    is_kept_out(&locked, with_another_password).await;
    joins(&locked, newcomer(&locked)).await;
}

#[tokio::test]
async fn with_tls_the_nodes_stay_linked_while_logins_are_turned_on_and_admins_password_changes() {
    let mut locked = without_a_secret(true).await.launched().await;
    // Node 1 has no logins throughout, and nodes 2 and 3 end up with different passwords.
    for (id, password) in [(2, PASSWORD), (3, "another password")] {
        locked.save(PASSWORD_FILE, password);
        locked.cluster.stop(id).await;
        locked.launch(id);
        let client = locked.client_of(id, "admin").with_login("admin", password);
        for admin in [client.admin(), locked.admin()] {
            eventually("the node is linked to both others", async || {
                let nodes = admin.cluster_status().await.unwrap().nodes;
                require(nodes, |all| all.iter().filter(|it| it.up).count() == 3)
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_decommissioned_node_is_kept_out_without_admins_present_password() {
    let mut locked = without_a_secret(true).await;
    locked.save(PASSWORD_FILE, PASSWORD);
    locked = locked.launched().await;
    let (folder, copy) = (locked.cluster.data_dir(3), locked.cluster.data_dir(4));
    locked.cluster.stop(3).await;
    let copying = shell(r#"cp -a "$FROM" "$TO""#).env("FROM", &folder);
    copying.env("TO", &copy).succeeds().await;
    locked.launch(3);
    locked.admin().decommission(3).await.unwrap();
    locked.cluster.node(3).exits(0).await;
    for id in [1, 2] {
        locked.cluster.node(id).logs("have a new key").await;
    }

    fs::remove_dir_all(&folder).unwrap();
    fs::rename(copy, folder).unwrap();
    locked.save(PASSWORD_FILE, "a former password");
    locked.launch(3);
    locked.cluster.node(3).logs("the handshake failed").await;
    assert!(locked.cluster.node(3).is_running());
}

#[tokio::test]
async fn a_lone_node_and_dev_start_with_logins_alone_and_their_peer_address_is_closed() {
    let (mut cluster, files) = (Cluster::unstarted(1).await, TempDir::new().unwrap());
    let password = files.path().join("password");
    // As PowerShell saves it.
    let utf16 = format!("\u{feff}{PASSWORD}\r\n");
    fs::write(
        &password,
        Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    let dev = millrace(&format!(
        "dev --nodes 2 --port-offset {}",
        cluster.ports.offset
    ));
    for (command, is_dev) in [(cluster.serve(1, &[]), false), (dev, true)] {
        cluster.launch_as(
            1,
            command.env("MILLRACE_AUTH_ADMIN_PASSWORD_FILE", &password),
        );
        if is_dev {
            cluster.node(1).printed_lines(1).await;
        }
        let admin = cluster.client().with_login("admin", PASSWORD).admin();
        eventually("the cluster is healthy", async || {
            require(admin.cluster_status().await.unwrap(), |it| it.healthy)
        })
        .await;
        assert!(!introduces_itself(&cluster).await);
        cluster.stop(1).await;
    }
}

#[tokio::test]
#[ignore = "needs the released binary"]
async fn a_rolling_upgrade_keeps_a_locked_cluster_linked_and_leaves_no_way_around_the_password() {
    for has_tls in [true, false] {
        let mut locked = without_a_secret(has_tls).await;
        locked.cluster.program = released_binary();
        let (early_stranger, late_stranger) = (newcomer(&locked), newcomer(&locked));
        locked.save(PASSWORD_FILE, PASSWORD);
        locked = locked.launched().await;
        locked.cluster.program = tested_binary();
        let client = locked.client_of(1, "admin");
        let log = NewTopic::new("log").partitions(1);
        client.admin().create_topic(log).await.unwrap();
        let producer = client.producer("log", Default::default()).await.unwrap();
        let mut reader = client.reader("log", 0, StartAt::Start).await.unwrap();
        let mut upgrade = async |locked: &mut Locked, id: u32| {
            locked.cluster.stop(id).await;
            // The two that are left must be linked, whichever releases they run.
            let value = id.to_string();
            let sent = producer.send(Record::new(value.clone())).await;
            sent.unwrap().await.unwrap();
            assert_eq!(reader.next().await.unwrap().value.unwrap(), value);
            locked.launch(id);
            locked.healthy().await;
        };

        upgrade(&mut locked, 1).await;
        // The nodes that are not upgraded would store it as a grant.
        let denial = Grant::new("ann", Right::Read, super::topic("log")).denied();
        let hasty = client.clone().with_timeout(Duration::from_secs(2));
        hasty.admin().grant([denial]).await.unwrap_err();
        assert_eq!(client.admin().list_grants(None).await.unwrap(), []);
        let stranger = early_stranger.spawn();
        stranger.logs("waiting to join").await;
        drop(stranger);
        for id in [2, 3, 1] {
            upgrade(&mut locked, id).await;
        }
        if has_tls {
            is_kept_out(&locked, late_stranger).await;
        } else {
            answer_to(&locked, b"MILLRACE\0\0\0\0").await;
        }
        locked.cluster.node(1).logs("offered no proof").await;
        joins(&locked, newcomer(&locked)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_locked_cluster_goes_round_a_cut_link() {
    for has_tls in [false, true] {
        let mut locked = Locked::unstarted(3, has_tls).await;
        let mut network = Network::default();
        let routes = network.connect(&locked.cluster.ports, 1, [2].into_iter());
        let machine = Machine::new(&locked.cluster.data_dir(1), routes.await);
        let serve = locked.with_certificate(locked.cluster.serve(1, &[]), ".", 1);
        locked.cluster.launch_as(1, machine.host(serve));
        locked.launch(2);
        locked.launch(3);
        locked.healthy().await;

        network.troubles.send_replace([((1, 2), None)].into());
        let line = "node 1 cannot reach node 2, and goes through node 3";
        eventually("that is the only problem", async || {
            let status = locked.admin().cluster_status().await;
            let problems = status.map_err(|it| it.to_string())?.problems;
            require(
                problems,
                |all| matches!(&all[..], [only] if only.starts_with(line)),
            )
        })
        .await;
        network.troubles.send_replace([].into());
        locked.healthy().await;
    }
}

#[tokio::test]
async fn a_node_that_lacks_the_password_setting_neither_founds_nor_joins_nor_returns_to_a_locked_cluster()
 {
    let mut locked = without_a_secret(false).await;
    locked.save("cluster.secret.file", "what every node knows");
    let open_third = |locked: &Locked| locked.cluster.serve(3, &[]);
    let [founder, member, unlocked] = [(); 3].map(|()| open_third(&locked));
    let joiner = newcomer(&locked);
    locked.save(PASSWORD_FILE, PASSWORD);
    locked.launch(1);
    let advice = ["has logins", PASSWORD_FILE, "allow.unlocking"];
    founder.exits(1).await.complains_of(&advice);
    locked.launch(2);
    locked.launch(3);
    locked.healthy().await;
    joiner.exits(1).await.complains_of(&advice);

    locked.cluster.stop(3).await;
    member
        .exits(1)
        .await
        .complains_of(&["has had logins", PASSWORD_FILE]);
    locked
        .cluster
        .launch_as(3, unlocked.env("MILLRACE_ALLOW_UNLOCKING", "true"));
    locked
        .cluster
        .api(3)
        .status_when("it is open", |_| true)
        .await;
}

//! What the cluster says of itself: its status, gRPC's health service, and the lag of its groups.

mod lag;

use std::time::{Duration, Instant};

use millrace_client::NewTopic;
use rustix::process::Signal;
use serde_json::Value;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::*;
use crate::kafka::Wire;
use crate::storm::rig::Rig;

fn lines(list: &Value) -> Vec<&str> {
    let lines = list.as_array().into_iter().flatten();
    lines.map(|line| line.as_str().unwrap()).collect()
}

/// Waits until a node's status has a problem with all of `words`.
async fn until_reported(cluster: &Cluster, id: u32, words: &[&str]) {
    let says_so = |problem: &String| words.iter().all(|it| problem.contains(it));
    let what = format!("node {id} reports {words:?}");
    let api = cluster.api(id);
    api.status_when(&what, |it| !it.healthy && it.problems.iter().any(says_so))
        .await;
}

#[tokio::test]
async fn the_worst_problem_comes_first_and_what_a_down_node_explains_is_one_line() {
    let mut cluster = Cluster::start(3).await;
    let (api, admin) = (cluster.api(1), cluster.client().admin());
    for number in 0..60 {
        api.create(&format!("topic-{number}"), 1).await;
    }
    let payments = NewTopic::new("zz-payments").partitions(1).replicas(1);
    admin.create_topic(payments).await.unwrap();
    cluster.healthy().await;
    let down = api.leader("zz-payments").await;
    cluster.kill(down);
    for id in cluster.others(down) {
        let api = cluster.api(id);
        api.status_when("the elections are over", |it| {
            it.nodes.iter().map(|it| it.leaders).sum::<u32>() == 60
                && !it.problems.iter().any(|it| it.contains("election"))
        })
        .await;
        let listed = api.status().await.problems;
        assert_mentions(&listed[0], &["zz-payments", "no leader"]);
        api.status_when("two lines are left", |it| it.problems.len() == 2)
            .await;
    }

    let json = cluster.cli("cluster status --json").succeeds().await.json();
    let [worst, node] = lines(&json["problems"])[..] else {
        panic!("{json}")
    };
    assert_mentions(worst, &["zz-payments", &format!("start node {down}")]);
    assert_mentions(node, &[&format!("node {down} is down"), "61 partitions"]);
    let console = cluster
        .http(cluster.others(down)[0], "GET /api/cluster", &[])
        .await;
    assert_eq!(console.json()["problems"], json["problems"]);
    let checked = cluster.cli("cluster status --check").exits(1).await;
    assert_eq!(checked.text().lines().nth(1), Some(&*format!("- {worst}")));
    checked.complains_of(&[worst]);
}

#[tokio::test]
async fn every_node_reports_a_cut_link_between_two_others() {
    let mut rig = Rig::around(Cluster::unstarted(3).await).await;
    (1..=3).for_each(|id| rig.launch_without_relay(id, rig.cluster.serve(id, &[])));
    rig.cluster.healthy().await;
    rig.cut(2, 3);
    let words = ["node 2 cannot reach node 3", "its clients cannot use"];
    until_reported(&rig.cluster, 1, &words).await;
    rig.heal();
    rig.cluster.healthy().await;
}

#[tokio::test]
async fn every_node_reports_one_that_turns_clients_away() {
    let cluster = Cluster::start_with(3, &["max.connections=20"]).await;
    let (api, mut crowd) = (cluster.api(1), Vec::new());
    let says_so = |it: &String| it.contains("node 3") && it.contains("max.connections");
    eventually("node 1 knows that node 3 is full", async || {
        // One more each time, because the harness's own connections give up their places as they close.
        crowd.push(Wire::to(&cluster, 3).await);
        let problems = api.status().await.problems;
        require(problems, |all| all.iter().any(says_so))
    })
    .await;
    drop(crowd);
    cluster.healthy().await;
}

#[tokio::test]
async fn every_node_reports_damage_that_only_one_knows_of() {
    let mut cluster = Cluster::start(3).await;
    let solo = NewTopic::new("log").partitions(1).replicas(1);
    cluster.client().admin().create_topic(solo).await.unwrap();
    let holder = cluster.api(1).leader("log").await;
    cluster
        .api(holder)
        .append("log", 0, &["the only copy"])
        .await;
    cluster.stop(holder).await;
    garble(&cluster.data_dir(holder), "the only copy");
    cluster.launch(holder);
    for id in cluster.ids() {
        let node = format!("on node {holder}");
        until_reported(&cluster, id, &["topic \"log\"", &node, "damaged"]).await;
    }
}

#[tokio::test]
async fn a_check_fails_if_the_given_nodes_belong_to_two_clusters() {
    let (one, other) = tokio::join!(Cluster::start(1), Cluster::start(1));
    let servers = format!("{},{}", one.servers(), other.servers());
    let check = millrace("cluster status --check").env("MILLRACE_SERVERS", servers);
    check
        .exits(1)
        .await
        .complains_of(&["belongs to another cluster"]);
}

#[tokio::test]
async fn the_status_does_not_wait_out_a_frozen_leader_of_the_metadata() {
    let mut cluster = Cluster::start_with(3, &["node.timeout.ms=40s"]).await;
    // The third cannot tell for 40 s that they are silent.
    for id in [1, 2] {
        cluster.node(id).signal(Signal::STOP);
    }
    let asked = Instant::now();
    until_reported(&cluster, 3, &["the metadata", "not confirmed"]).await;
    assert!(asked.elapsed() < Duration::from_secs(20));
}

#[tokio::test]
async fn settings_that_keep_clients_from_some_leaders_are_named_with_their_nodes() {
    let mut cluster = Cluster::start(3).await;
    let files = tempfile::tempdir().unwrap();
    let create = millrace("tls create 3=localhost --dir").arg(files.path());
    create.succeeds().await;
    let file = |name| files.path().join(name).display().to_string();
    let kafka = |id| cluster.ports.address(id, Listener::Kafka).to_string();
    let (own, taken) = (format!("outside={}", kafka(3)), kafka(2));
    let (cert, key) = (file("node-3.pem"), file("node-3-key.pem"));
    let serve = |flag, value: &str| cluster.serve(3, &[(flag, value)]);
    let cases = [
        (
            serve("--kafka-listen", "none"),
            ["kafka.listen", "no listener on node 3"],
        ),
        (
            serve("--kafka-listen", &own),
            ["kafka.listen", "\"outside\" on node 3"],
        ),
        (
            serve("--kafka-advertise", &taken),
            ["kafka.advertise", "node 2 and node 3"],
        ),
        (
            serve("--kafka-advertise", "kafka.example:9092"),
            ["kafka.advertise", "other machines"],
        ),
        (
            serve("--set", "max.request.bytes=1MiB"),
            ["max.request.bytes", "(1048576) on node 3"],
        ),
        (
            serve("--set", "tls.listeners=kafka")
                .env("MILLRACE_TLS_CERT_FILE", cert)
                .env("MILLRACE_TLS_KEY_FILE", key),
            [
                "tls.listeners",
                "off on node 1 and node 2, but on on node 3",
            ],
        ),
    ];
    for (command, words) in cases {
        cluster.stop(3).await;
        cluster.launch_as(3, command);
        for id in cluster.ids() {
            until_reported(&cluster, id, &words).await;
        }
    }
    cluster.cli("cluster status --check").exits(1).await;
    cluster.stop(3).await;
    cluster.bring_back(3).await;
}

#[tokio::test]
async fn logins_that_are_off_on_one_node_and_passwords_that_differ_are_named() {
    let mut cluster = Cluster::unstarted(3).await;
    for (id, password) in [
        (1, None),
        (2, Some("correct horse")),
        (3, Some("battery staple")),
    ] {
        let mut serve = cluster
            .serve(id, &[("--set", "cluster.secret.file=secret")])
            .env("MILLRACE_ALLOW_UNLOCKING", "true")
            .file("secret", "what every node knows");
        if let Some(password) = password {
            serve = serve
                .env("MILLRACE_AUTH_ADMIN_PASSWORD_FILE", "password")
                .file("password", password);
        }
        cluster.launch_as(id, serve);
    }
    let logins = [
        "auth.admin.password.file",
        "off on node 1, but on on node 2 and node 3",
    ];
    until_reported(&cluster, 1, &logins).await;
    until_reported(
        &cluster,
        1,
        &["the password in", "one on node", "another on node"],
    )
    .await;
}

#[tokio::test]
async fn a_folder_in_memory_and_a_founding_are_warned_of() {
    let mut cluster = Cluster::unstarted(1).await;
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let folder = memory.path().join("data").display().to_string();
    let serve = |cluster: &Cluster| cluster.serve(1, &[("--data-dir", &folder)]);
    cluster.launch_as(1, serve(&cluster));
    cluster.healthy().await;

    let words = ["node 1", "nothing on it is durable", &folder];
    assert_mentions(&cluster.printed("cluster status --check").await, &words);
    let json = cluster.cli("cluster status --json").succeeds().await.json();
    assert_mentions(lines(&json["warnings"])[0], &words);
    let console = cluster.http(1, "GET /api/cluster", &[]).await.json();
    assert_eq!(console["warnings"], json["warnings"]);

    let is_warning = |line: &str| line.contains("WARN") && line.contains("a new cluster");
    assert!(cluster.node(1).output().stderr.lines().any(is_warning));
    cluster.stop(1).await;
    cluster.launch_as(1, serve(&cluster));
    cluster.healthy().await;
    assert!(!cluster.node(1).output().stderr.lines().any(is_warning));
    cluster.stop(1).await;
}

#[tokio::test]
async fn grpcs_health_follows_readyz_while_a_node_is_cut_off() {
    let rig = Rig::start(3, &[]).await;
    let mut health = HealthClient::new(rig.cluster.api(3).channel);
    let watch = health.watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    let mut comes_to = async |expected, http_status| {
        within_deadline("the watch is told", async {
            while watch.message().await.unwrap().unwrap().status() != expected {}
        })
        .await;
        eventually("both checks agree", async || {
            let checked = health.check(HealthCheckRequest::default()).await.unwrap();
            let ready = rig.cluster.http(3, "GET /readyz", &[]).await;
            require((checked.get_ref().status(), ready.status), |it| {
                *it == (expected, http_status)
            })
        })
        .await;
    };
    comes_to(ServingStatus::Serving, 200).await;
    rig.isolate(3);
    comes_to(ServingStatus::NotServing, 503).await;
    rig.heal();
    comes_to(ServingStatus::Serving, 200).await;
}

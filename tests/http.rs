//! Health checks, metrics, logs and the console's calls. `interop/deployment` has a real Prometheus and a real browser.

use millrace_client::TopicPartition;
use serde_json::{Value, json};

use crate::harness::*;

async fn until_metric(cluster: &Cluster, nodes: &[u32], series: &str, expected: f64) {
    eventually(&format!("{series} adds up to {expected}"), async || {
        let mut sum = 0.0;
        for &id in nodes {
            sum += cluster
                .http(id, "GET /metrics", &[])
                .await
                .metric(series)
                .unwrap_or(0.0);
        }
        require(sum, |&sum| sum == expected)
    })
    .await;
}

async fn until_readiness(cluster: &Cluster, id: u32, status: u16, words: &str) {
    eventually(&format!("/readyz says {words:?}"), async || {
        require(cluster.http(id, "GET /readyz", &[]).await, |it| {
            it.status == status && it.body.contains(words)
        })
    })
    .await;
}

#[tokio::test]
async fn a_node_is_alive_at_once_and_ready_only_when_it_has_caught_up() {
    let mut cluster = Cluster::unstarted(3).await;
    cluster.set(&["raft.log.bytes=1KiB"]);
    cluster.launch(3);
    until_readiness(&cluster, 3, 503, "not founded").await;
    assert_eq!(cluster.http(3, "GET /healthz", &[]).await.status, 200);
    cluster.launch(1);
    cluster.launch(2);
    cluster.healthy().await;
    let api = cluster.api(1);
    api.create("log", 1).await;
    until_readiness(&cluster, 3, 200, "ready").await;

    cluster.stop(3).await;
    cluster
        .cli("produce log")
        .input(format!("{}\n", "x".repeat(100_000)).repeat(60))
        .succeeds()
        .await;
    // At this pace it would take over an hour.
    cluster.set(&["catch.up.bytes.per.second=1KiB"]);
    cluster.launch(3);
    until_readiness(&cluster, 3, 503, "1 of this node's replicas").await;
    until_metric(&cluster, &[1, 2], "millrace_replicas_out_of_sync", 1.0).await;
    until_metric(&cluster, &[1, 2, 3], "millrace_ready", 2.0).await;

    cluster.kill(3);
    cluster.set(&["catch.up.bytes.per.second=1GiB"]);
    cluster.launch(3);
    until_readiness(&cluster, 3, 200, "ready").await;
    cluster.kill(1);
    cluster.kill(2);
    until_readiness(&cluster, 3, 503, "no majority").await;
    until_metric(&cluster, &[3], "millrace_partitions_without_leader", 1.0).await;
    until_metric(&cluster, &[3], r#"millrace_nodes{state="down"}"#, 2.0).await;
}

#[tokio::test]
async fn nodes_stay_ready_while_they_are_given_new_replicas() {
    let cluster = Cluster::start_with(
        3,
        &["raft.log.bytes=1KiB", "catch.up.bytes.per.second=1KiB"],
    )
    .await;
    cluster
        .printed("topic create log --partitions 1 --replicas 1")
        .await;
    cluster
        .cli("produce log")
        .input(format!("{}\n", "x".repeat(100_000)).repeat(60))
        .succeeds()
        .await;
    for id in cluster.ids() {
        until_readiness(&cluster, id, 200, "ready").await;
    }
    let _endless = cluster.cli("topic alter log --replicas 3").spawn();
    until_metric(&cluster, &[1, 2, 3], "millrace_replicas", 3.0).await;
    until_metric(&cluster, &[1, 2, 3], "millrace_replicas_out_of_sync", 2.0).await;
    until_metric(&cluster, &[1, 2, 3], "millrace_ready", 3.0).await;
}

#[tokio::test]
async fn a_page_that_ends_before_an_offset_reaches_back_over_a_gap() {
    let cluster = Cluster::start_with(1, &["compaction.interval.ms=10"]).await;
    cluster
        .printed(
            "topic create log --partitions 1 --config cleanup.policy=compact --config segment.ms=1",
        )
        .await;
    cluster
        .cli("produce log --key-separator :")
        .input(format!("first:v\n{}", "other:v\n".repeat(900)))
        .succeeds()
        .await;
    let offsets = async |place: &str| {
        let page = cluster
            .http(
                1,
                &format!("GET /api/records?topic=log&partition=0&{place}"),
                &[],
            )
            .await
            .json();
        Value::from_iter(
            page["records"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["offset"].clone()),
        )
    };
    eventually("the topic is compacted", async || {
        require(offsets("offset=1").await, |it| *it == json!([900]))
    })
    .await;
    assert_eq!(offsets("before=900").await, json!([0, 900]));
}

#[tokio::test]
async fn metrics_count_traffic_and_lag_once_keep_names_as_text_and_forget_deleted_topics() {
    let cluster = Cluster::start(3).await;
    let (api, admin, all) = (cluster.api(1), cluster.client().admin(), [1, 2, 3]);
    api.create("log", 1).await;
    api.append("log", 0, &["a", "b", "c", "d", "e"]).await;
    let group = r#"a"} 1 \ é"#;
    admin
        .commit_offsets(group, [(TopicPartition::new("log", 0), 2)])
        .await
        .unwrap();
    let records = r#"millrace_produced_records_total{topic="log"}"#;
    for (series, expected) in [
        (records, 5.0),
        ("millrace_write_seconds_count", 1.0),
        ("millrace_partitions_led", 1.0),
        ("millrace_replicas", 3.0),
        (r#"millrace_group_lag_records{group="a\"} 1 \\ é"}"#, 3.0),
    ] {
        until_metric(&cluster, &all, series, expected).await;
    }
    for id in all {
        eventually("every node knows the lag", async || {
            let listed = cluster.http(id, "GET /api/groups", &[]).await.json();
            require(listed["groups"][0].clone(), |it| {
                it["name"] == group && it["history"][0][1] == 3
            })
        })
        .await;
    }
    api.read_values("log").await;
    let metrics = cluster.http(1, "GET /metrics", &[]).await;
    let bytes = |verb| {
        metrics
            .metric(&format!(r#"millrace_{verb}_bytes_total{{topic="log"}}"#))
            .unwrap()
    };
    assert_eq!(bytes("fetched"), bytes("produced"));
    for series in [
        "millrace_sync_seconds_count",
        "millrace_disk_free_bytes",
        "millrace_leader_changes_total",
        "millrace_connections",
    ] {
        assert!(metrics.metric(series) > Some(0.0), "{series}");
    }
    admin.delete_topic("log").await.unwrap();
    until_metric(&cluster, &all, records, 0.0).await;
}

#[tokio::test]
async fn another_site_cannot_call_the_console() {
    let cluster = Cluster::start_with(1, &["http.hosts=Console.Example.com"]).await;
    let own = format!(
        "origin: http://{}",
        cluster.ports.address(1, Listener::Http)
    );
    let create = r#"POST /api/topics {"name": "log"}"#;
    for (headers, status) in [
        (&["origin: http://evil.example"][..], 403),
        (&["origin: null"], 403),
        (&["origin: http://127.0.0.1:1"], 403),
        (&["sec-fetch-site: cross-site"], 403),
        (&["sec-fetch-site: same-site"], 403),
        (
            &[
                "host: evil.example:7600",
                "origin: http://evil.example:7600",
            ],
            403,
        ),
        (&["host: a{.evil.example"], 403),
        (&["content-type: text/plain"], 415),
        (&[&own], 200),
        (
            &[
                "host: console.example.com",
                "origin: https://console.example.com",
            ],
            409,
        ),
        (
            &["host: localhost:7600", "sec-fetch-site: same-origin"],
            409,
        ),
        (&["host: [::1]:7600"], 409),
    ] {
        let answer = cluster.http(1, create, headers).await;
        assert_eq!(answer.status, status, "{headers:?}: {}", answer.body);
        assert!(!answer.head.contains("access-control"));
    }
    for line in ["GET /metrics", "GET /api/records?topic=log&partition=0"] {
        assert_mentions(
            &cluster.http(1, line, &["host: evil.example"]).await.body,
            &["http.hosts"],
        );
    }
    assert_mentions(
        &cluster.http(1, "GET /", &[]).await.head,
        &["frame-ancestors 'none'", "script-src 'self'", "nosniff"],
    );
}

#[tokio::test]
async fn a_page_of_records_starts_where_it_is_asked_to_and_bad_requests_are_explained() {
    let cluster = Cluster::start(1).await;
    cluster.api(1).create("log", 1).await;
    let lines = (0..120).map(|n| {
        format!(
            "{}\n",
            json!({"value": "v".repeat(if n == 119 { 100_000 } else { 1 }), "timestamp": n * 1000})
        )
    });
    cluster
        .cli("produce log --format jsonl")
        .input(String::from_iter(lines))
        .succeeds()
        .await;
    cluster
        .printed("topic trim log --partition 0 --before 5 --yes")
        .await;
    let page = async |place: &str| {
        cluster
            .http(
                1,
                &format!("GET /api/records?topic=log&partition=0{place}"),
                &[],
            )
            .await
            .json()
    };
    for (place, expected) in [
        ("", 70..120),
        ("&offset=0", 5..55),
        ("&offset=100", 100..120),
        ("&offset=999", 120..120),
        ("&time=30500", 31..81),
        ("&offset=9&tail=true", 70..120),
    ] {
        let page = page(place).await;
        let offsets = page["records"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["offset"].as_u64().unwrap());
        assert_eq!(
            (Vec::from_iter(offsets), &page["next"]),
            (Vec::from_iter(expected.clone()), &json!(expected.end)),
            "{place}"
        );
    }
    let large = &page("&offset=119").await["records"][0];
    assert_eq!(
        (&large["key"], &large["value"]["size"]),
        (&Value::Null, &json!(100_000))
    );
    assert!(large["value"]["base64"].as_str().unwrap().len() < 90_000);

    for (line, status, words) in [
        (
            "GET /api/records?topic=lag&partition=0",
            404,
            "did you mean \"log\"?",
        ),
        ("GET /api/records?topic=log&partition=1", 404, "from 0 to 0"),
        ("GET /api/records?topic=log&partition=-1", 400, "partition"),
        ("GET /api/group?name=%00", 400, "control characters"),
        (
            r#"POST /api/records {"topic": "log", "valu": "v"}"#,
            422,
            "valu",
        ),
        (r#"POST /api/topics {"name": "a b"}"#, 400, "a b"),
    ] {
        let answer = cluster.http(1, line, &[]).await;
        assert!(
            answer.status == status && answer.body.contains(words),
            "{line}: {answer:?}"
        );
    }
}

#[tokio::test]
async fn every_line_of_a_json_log_is_json_even_the_last_error() {
    let cluster = Cluster::start_with(1, &["log.format=JSON"]).await;
    let ports = [
        "--listen",
        "--peer-listen",
        "--kafka-listen",
        "--http-listen",
    ]
    .map(|flag| (flag, "127.0.0.1:0"));
    let log = cluster.serve(1, &ports).exits(1).await.stderr;
    let lines = Vec::from_iter(
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(
        lines
            .iter()
            .all(|it| it["timestamp"].is_string() && it["message"].is_string()),
        "{log}"
    );
    assert_eq!(
        (&lines[0]["level"], &lines.last().unwrap()["level"]),
        (&json!("INFO"), &json!("ERROR"))
    );
}

//! Settings that are easy to get wrong, or that come from elsewhere.

use crate::harness::*;

#[tokio::test]
async fn a_retention_needs_its_unit_and_applies_beside_compaction() {
    let cluster = Cluster::start(1).await;
    let create = async |name: &str, config: &str| {
        let line = format!(r#"POST /api/topics {{"name": "{name}", "config": {{{config}}}}}"#);
        cluster.http(1, &line, &[]).await
    };
    let refused = create("bare", r#""retention.ms": "7""#).await;
    assert_eq!(refused.status, 400);
    assert_mentions(&refused.body, &["unit", "7d"]);
    for verb in ["create", "alter"] {
        let command = cluster.cli(&format!("topic {verb} bare --config retention.ms=7"));
        command.exits(2).await.complains_of(&["unit", "7d"]);
    }
    assert_eq!(cluster.api(1).list().await, []);

    let admin = cluster.client().admin();
    for (name, retention, policy) in [("kept", "-1", "compact"), ("both", "1ms", "compact,delete")]
    {
        let config = format!(r#""retention.ms": "{retention}", "cleanup.policy": "compact""#);
        create(name, &config).await.json();
        let topic = admin.describe_topic(name).await.unwrap().topic;
        assert_eq!(topic.config["cleanup.policy"], policy);
    }
    let produce = cluster.cli("produce both --partition 0 --key-separator :");
    produce.input("key:value\n").succeeds().await;
    eventually("retention removes the key's only record", async || {
        let described = cluster.cli("topic describe both --json").succeeds().await;
        require(described.json(), |it| {
            it["partitions"][0]["start_offset"] == 1
        })
    })
    .await;

    // Kafka's own names keep Kafka's meaning.
    let alter = cluster.cli("topic alter kept --config retention.ms=3600000");
    alter.succeeds().await.complains_of(&["compact,delete"]);
}

#[tokio::test]
async fn the_variables_that_kubernetes_sets_for_a_service_are_passed_over() {
    let mut cluster = Cluster::unstarted(1).await;
    for (typo, value) in [
        ("MILLRACE_LISTN", "127.0.0.1:1"),
        ("MILLRACE_PORT", "7400"),
        ("MILLRACE_KAFKA_PORT", "9092"),
    ] {
        let serve = cluster.serve(1, &[]).env(typo, value);
        serve.exits(2).await.complains_of(&[typo, "not a setting"]);
    }
    let mut serve = cluster.serve(1, &[]);
    for service in ["MILLRACE", "MILLRACE_KAFKA", "MILLRACE_PEER_LISTEN"] {
        for (form, value) in [
            ("SERVICE_HOST", "10.96.0.7"),
            ("SERVICE_PORT", "7400"),
            ("SERVICE_PORT_GRPC_TLS", "7400"),
            ("PORT", "tcp://10.96.0.7:7400"),
            ("PORT_7400_TCP", "tcp://10.96.0.7:7400"),
            ("PORT_7400_TCP_PROTO", "tcp"),
            ("PORT_7400_TCP_PORT", "7400"),
            ("PORT_53_UDP_ADDR", "10.96.0.7"),
        ] {
            serve = serve.env(&format!("{service}_{form}"), value);
        }
    }
    cluster.launch_as(1, serve);
    cluster.healthy().await;
}

#[tokio::test]
async fn a_decommissioned_node_idles_where_it_would_be_restarted() {
    let mut cluster = Cluster::start_with(4, &["idle.after.decommission=true"]).await;
    cluster.cli("cluster decommission 4 --yes").succeeds().await;
    for _run in ["the first", "after a restart"] {
        cluster.node(4).logs("idles until it is stopped").await;
        eventually("the node answers its liveness probe", async || {
            require(cluster.http(4, "GET /healthz", &[]).await, |it| {
                it.status == 200
            })
        })
        .await;
        let readiness = cluster.http(4, "GET /readyz", &[]).await;
        assert_eq!(readiness.status, 503);
        assert_mentions(&readiness.body, &["no longer a member"]);
        cluster.stop(4).await;
        cluster.launch(4);
    }
}

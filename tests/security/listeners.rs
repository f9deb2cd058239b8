//! Kafka listeners that each have security of their own. `interop/kafka` has real clients on one with TLS.

use kafka_protocol::ResponseError::{ClusterAuthorizationFailed, IllegalSaslState};
use kafka_protocol::messages::{DescribeAclsRequest, MetadataRequest, SaslAuthenticateRequest};
use millrace_client::{Grant, NewTopic, Right};

use super::sasl::handshake;
use super::{Locked, PASSWORD, topic};
use crate::harness::*;
use crate::kafka::Wire;

const MAP: &str = "listener.security.protocol.map";

/// One node, whose listener `inside` has the port that a second node would have.
async fn with_two_listeners(has_tls: bool, settings: &[&str]) -> Locked {
    let mut locked = Locked::unstarted(1, has_tls).await;
    locked.cluster.set(settings);
    let [outside, inside] = [1, 2].map(|it| locked.cluster.ports.address(it, Listener::Kafka));
    let listen = format!("outside={outside},inside={inside}");
    let serve = locked.cluster.serve(1, &[("--kafka-listen", &listen)]);
    let serve = locked.with_certificate(serve, ".", 1);
    locked.cluster.launch_as(1, serve);
    locked.healthy().await;
    locked
}

async fn outside(locked: &Locked) -> Wire {
    Wire::to(&locked.cluster, 1).await
}

async fn inside(locked: &Locked) -> Wire {
    Wire::to(&locked.cluster, 2).await
}

/// `None` if the connection is closed.
async fn topics_seen(wire: &mut Wire) -> Option<Vec<String>> {
    let answer = wire
        .try_ask(&MetadataRequest::default().with_topics(None), 12)
        .await?;
    let names = answer.topics.into_iter().filter_map(|it| it.name);
    Some(names.map(|it| it.to_string()).collect())
}

#[tokio::test]
async fn a_listener_without_logins_gives_only_what_anonymous_is_granted() {
    let locked = with_two_listeners(true, &[&format!("{MAP}=INSIDE:plaintext")]).await;
    let admin = locked.admin();
    for name in ["log", "pay"] {
        admin.create_topic(NewTopic::new(name)).await.unwrap();
    }
    let mut wire = inside(&locked).await;
    assert_eq!(topics_seen(&mut wire).await.unwrap(), [""; 0]);
    let acls = wire.ask(&DescribeAclsRequest::default(), 3).await;
    assert_eq!(acls.error_code, ClusterAuthorizationFailed.code());
    let login = wire.ask(&handshake("SCRAM-SHA-256"), 1).await;
    assert_eq!(login.error_code, IllegalSaslState.code());

    let for_anonymous = Grant::new("ANONYMOUS", Right::Describe, topic("log"));
    for (grant, seen) in [
        (for_anonymous.clone(), &["log"][..]),
        (Grant::new("*", Right::Read, topic("pay")), &["log", "pay"]),
        (for_anonymous.denied().for_host("127.0.0.1"), &["pay"]),
    ] {
        admin.grant([grant]).await.unwrap();
        assert_eq!(topics_seen(&mut wire).await.unwrap(), seen);
    }
    assert_eq!(
        locked.cluster.ports.address(2, Listener::Kafka).port() as i32,
        wire.ask(&MetadataRequest::default(), 12).await.brokers[0].port
    );
}

#[tokio::test]
async fn the_other_listeners_and_fronts_still_need_a_login() {
    let locked = with_two_listeners(false, &[&format!("{MAP}=inside:PLAINTEXT")]).await;
    let grant = locked.cli("admin", "acl grant ANONYMOUS administer --cluster");
    grant.succeeds().await;
    assert!(topics_seen(&mut inside(&locked).await).await.is_some());
    assert!(topics_seen(&mut outside(&locked).await).await.is_none());
    assert_eq!(
        locked.cluster.http(1, "GET /api/topics", &[]).await.status,
        401
    );
    assert!(locked.cluster.client().admin().list_topics().await.is_err());
}

#[tokio::test]
async fn plain_is_offered_without_tls_only_on_a_listener_that_is_named_and_with_consent() {
    let offers_plain =
        async |wire: &mut Wire| wire.ask(&handshake("PLAIN"), 1).await.error_code == 0;
    let map = format!("{MAP}=inside:SASL_PLAINTEXT");
    let locked = with_two_listeners(true, &[&map]).await;
    assert!(!offers_plain(&mut inside(&locked).await).await);

    let locked = with_two_listeners(false, &[&map, "allow.plaintext.passwords=true"]).await;
    assert!(!offers_plain(&mut outside(&locked).await).await);
    let mut wire = inside(&locked).await;
    assert!(offers_plain(&mut wire).await);
    let login =
        SaslAuthenticateRequest::default().with_auth_bytes(format!("\0admin\0{PASSWORD}").into());
    assert_eq!(wire.ask(&login, 2).await.error_code, 0);
    assert!(topics_seen(&mut wire).await.is_some());
}

#[tokio::test]
async fn a_node_refuses_a_protocol_that_it_cannot_keep_to() {
    let mut cluster = Cluster::unstarted(1).await;
    for (map, words) in [
        ("default:SASL_PLAINTEXT", "auth.admin.password.file"),
        ("default:SSL", "tls.cert.file"),
        ("default:TLS", "SASL_SSL"),
        ("inside:PLAINTEXT", "there are default"),
        ("default:PLAINTEXT,DEFAULT:PLAINTEXT", "once each"),
    ] {
        cluster.set(&[&format!("{MAP}={map}")]);
        cluster
            .serve(1, &[])
            .exits(2)
            .await
            .complains_of(&[MAP, words]);
    }
}

#[tokio::test]
async fn the_status_tells_of_a_listener_that_has_logins_on_some_nodes_only() {
    let mut locked = Locked::unstarted(3, false).await;
    locked.launch(1);
    locked.launch(2);
    locked.cluster.set(&[&format!("{MAP}=default:PLAINTEXT")]);
    locked.launch(3);
    eventually("the status tells", async || {
        let status = locked.admin().cluster_status().await;
        let problems = status.map_err(|it| it.to_string())?.problems;
        require(problems, |all| {
            all.iter()
                .any(|it| it.contains(MAP) && it.contains("off on node 3"))
        })
    })
    .await;
}

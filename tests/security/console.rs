//! What the console shows to whom, and for how long.

use millrace_client::{NewTopic, Resource, Right, TopicPartition};
use millrace_proto::v1::ListTopicsRequest;
use millrace_proto::v1::topic_service_client::TopicServiceClient;
use tonic::Code;

use super::{Locked, PASSWORD, basic, group};
use crate::harness::*;

fn with_password(user: &str) -> String {
    format!("authorization: {}", basic(user, PASSWORD))
}

/// What the console's login is answered with, as the value of an `authorization` header.
async fn bearer(cluster: &Cluster, header: &str) -> String {
    let login = cluster.http(1, "GET /api/login", &[header]).await.json();
    format!("Bearer {}", login["ticket"].as_str().unwrap())
}

#[tokio::test]
async fn logging_out_makes_that_login_void_and_no_other() {
    let locked = Locked::start(1).await;
    let cluster = &locked.cluster;
    let header = |token: &str| format!("authorization: {token}");
    let status = async |line, token: &str| cluster.http(1, line, &[&header(token)]).await.status;
    let first = bearer(cluster, &with_password("admin")).await;
    let other = bearer(cluster, &with_password("admin")).await;
    let traded = bearer(cluster, &header(&first)).await;
    assert_eq!(status("GET /api/topics", &first).await, 200);

    // A gRPC stream would outlast the login.
    let mut request = tonic::Request::new(ListTopicsRequest::default());
    let metadata = request.metadata_mut();
    metadata.insert("authorization", first.parse().unwrap());
    let mut topics = TopicServiceClient::new(cluster.api(1).channel);
    let over_grpc = topics.list_topics(request).await.map(drop);

    // A live tail that is waiting gets no record from after the logout.
    locked.cli("admin", "topic create log").succeeds().await;
    let tail = "GET /api/records?topic=log&partition=0&offset=0&tail=true";
    let log_out_and_write = async {
        assert_eq!(status("GET /api/topics", &first).await, 200);
        assert_eq!(status("POST /api/logout", &first).await, 200);
        let produce = locked.cli("admin", "produce log --partition 0");
        produce.input("later\n").succeeds().await;
    };
    assert_eq!(tokio::join!(status(tail, &first), log_out_and_write).0, 401);
    assert_eq!(status("GET /api/topics", &first).await, 401);
    assert_eq!(status("GET /api/topics", &traded).await, 401);
    assert_eq!(status("GET /api/topics", &other).await, 200);
    assert_eq!(over_grpc.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn a_group_is_shown_without_the_lag_or_the_names_of_hidden_topics() {
    let locked = Locked::start(1).await;
    let admin = locked.admin();
    let rights = [
        (Right::Read, Resource::TopicPrefix("email.".into())),
        (Right::Describe, group("both")),
    ];
    locked.add_user("ann", &rights).await;
    for (name, records) in [("email.send", 3), ("secret.pay", 500)] {
        let new = NewTopic::new(name).partitions(1);
        admin.create_topic(new).await.unwrap();
        let produce = locked.cli("admin", "produce").arg(name);
        produce.input("x\n".repeat(records)).succeeds().await;
    }
    let starts = ["email.send", "secret.pay"].map(|name| (TopicPartition::new(name, 0), 0));
    admin.commit_offsets("both", starts).await.unwrap();
    let ask = async |user, line| locked.cluster.http(1, line, &[&with_password(user)]).await;
    eventually("admin sees the whole lag", async || {
        let listed = ask("admin", "GET /api/groups").await.json();
        require(listed, |it| it["groups"][0]["history"][0][1] == 503)
    })
    .await;
    let listed = ask("ann", "GET /api/groups").await.json();
    assert_eq!(listed["groups"][0]["history"][0][1], 3);
    let described = ask("ann", "GET /api/group?name=both").await.json();
    assert_eq!(described["summary"]["history"][0][1], 3);

    let client = locked.client_of(1, "admin");
    let member = client.consumer("both", ["email.send", "secret.pay"], Default::default());
    let _member = member.await.unwrap();
    eventually("the member owns both partitions", async || {
        let described = ask("admin", "GET /api/group?name=both").await.json();
        require(described, |it| it["members"][0]["partitions"][1].is_array())
    })
    .await;
    let printed = locked.cli("ann", "group describe both --json").succeeds();
    for shown in [
        printed.await.text(),
        &ask("ann", "GET /api/group?name=both").await.body,
    ] {
        assert!(
            shown.contains("email.send") && !shown.contains("secret"),
            "{shown}"
        );
    }
}

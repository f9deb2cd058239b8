//! Grants that deny or name a host. `walk` tries them on every call, and `revoking` on running streams.

use millrace_client::{ErrorCode, Grant, NewTopic, Record, Right};
use millrace_proto::v1::access_service_client::AccessServiceClient;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::{self, ListGrantsRequest};
use serde_json::json;
use tonic::transport::Endpoint;
use tonic::{Code, Request};

use super::{Locked, PASSWORD, basic, topic};
use crate::harness::*;

fn as_user<T>(user: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    let login = basic(user, PASSWORD).parse().unwrap();
    request.metadata_mut().insert("authorization", login);
    request
}

#[tokio::test]
async fn a_call_that_is_passed_to_a_leader_goes_by_the_clients_address_and_not_the_nodes() {
    let mut locked = Locked::start(3).await;
    locked.add_user("ann", &[]).await;
    for line in [
        "topic create log --partitions 1",
        "acl grant ann write --topic log --host 127.0.0.0/30",
        "acl grant ann write --topic log --host 127.0.0.1 --host 127.0.0.3 --deny",
    ] {
        locked.cli("admin", line).succeeds().await;
    }
    locked.cluster.kill_all();
    locked = locked.launched().await;
    for node in locked.cluster.ids() {
        for last in 1..=4 {
            let endpoint =
                Endpoint::from_shared(format!("http://{}", locked.cluster.address(node)));
            let endpoint = endpoint
                .unwrap()
                .local_address(Some([127, 0, 0, last].into()));
            let mut records = RecordServiceClient::new(endpoint.connect_lazy());
            let write = as_user("ann", to_partition("log", 0, text_records(&["a"])));
            let outcome = within_deadline("the write is answered", records.produce(write)).await;
            let expected = (last != 2).then_some(Code::PermissionDenied);
            assert_eq!(outcome.err().map(|it| it.code()), expected, "{node} {last}");
        }
    }
}

#[tokio::test]
async fn whoever_knows_only_plain_grants_finds_no_right_in_a_denial() {
    let locked = Locked::start(1).await;
    let plain = Grant::new("ann", Right::Read, topic("log"));
    let all = [plain.clone(), plain.clone().for_host("::1"), plain.denied()];
    locked.admin().grant(all.clone()).await.unwrap();
    assert_eq!(locked.admin().list_grants(None).await.unwrap(), all);

    let mut service = AccessServiceClient::new(locked.cluster.api(1).channel);
    let listed = service.list_grants(as_user("admin", ListGrantsRequest::default()));
    let mut listed = listed.await.unwrap().into_inner().grants;
    assert_eq!(
        Vec::from_iter(listed.iter().map(v1::Grant::right)),
        [
            v1::Right::Read,
            v1::Right::Unspecified,
            v1::Right::Unspecified
        ]
    );
    listed[2].set_right(v1::Right::Read);
    let ambiguous = service.add_grants(as_user("admin", v1::AddGrantsRequest { grants: listed }));
    assert_eq!(ambiguous.await.unwrap_err().code(), Code::InvalidArgument);

    let table = locked.cli("admin", "acl list").succeeds().await;
    assert_mentions(table.text(), &["deny read", "HOST", "::1"]);
    let revoke = locked.cli("admin", "acl revoke ann read --topic log --json");
    assert_eq!(
        revoke.succeeds().await.json(),
        json!([
            {"user": "ann", "right": "read", "resource": "topic", "name": "log", "prefix": false, "host": "::1"},
            {"user": "ann", "denied": "read", "resource": "topic", "name": "log", "prefix": false},
        ])
    );
    for (host, words) in [("example.com", "IP address"), ("", "empty")] {
        let grant = locked
            .cli("admin", "acl grant ann read --cluster --host")
            .arg(host);
        grant.exits(1).await.complains_of(&[words]);
    }
}

#[tokio::test]
async fn a_denial_for_everybody_spares_admin_alone() {
    let locked = Locked::start(1).await;
    let ann = locked
        .add_user("ann", &[(Right::Administer, super::Resource::Cluster)])
        .await;
    let deny = "acl grant * administer --cluster --deny";
    locked.cli("admin", deny).succeeds().await;
    let refusal = ann.admin().list_users().await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::Denied);
    locked
        .cli("admin", &deny.replace("grant", "revoke"))
        .succeeds()
        .await;
    assert_eq!(ann.admin().list_users().await.unwrap(), ["ann"]);
}

#[tokio::test]
async fn a_user_who_is_denied_a_topics_settings_uses_it_without_seeing_them() {
    let locked = Locked::start(1).await;
    let ann = locked
        .add_user("ann", &[(Right::Write, topic("log"))])
        .await;
    locked
        .admin()
        .create_topic(NewTopic::new("log"))
        .await
        .unwrap();
    let login = format!("authorization: {}", basic("ann", PASSWORD));
    let are_shown = async || {
        let listed = ann.admin().list_topics().await.unwrap();
        let page = locked
            .cluster
            .http(1, "GET /api/topic?name=log", &[&login])
            .await;
        [
            listed[0].config.contains_key("retention.ms"),
            page.json()["config"].get("retention.ms").is_some(),
        ]
    };
    assert_eq!(are_shown().await, [true; 2]);
    let denial = Grant::new("ann", Right::DescribeConfigs, topic("log")).denied();
    locked.admin().grant([denial]).await.unwrap();
    assert_eq!(are_shown().await, [false; 2]);
    let producer = ann.producer("log", Default::default()).await.unwrap();
    producer
        .send(Record::new("a"))
        .await
        .unwrap()
        .await
        .unwrap();
}

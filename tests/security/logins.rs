//! Users and grants from the command line, what is kept of passwords, and the safe defaults.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use millrace_client::{ErrorCode, NewTopic, Resource, Right};
use millrace_proto::v1::{self, consume_request::Request};
use serde_json::json;
use tokio_stream::StreamExt;

use super::{Locked, PASSWORD, basic, grants, group, topic};
use crate::harness::*;

#[tokio::test]
async fn users_and_grants_are_managed_from_the_command_line_and_outlive_a_crash() {
    let mut locked = Locked::start(3).await;
    locked
        .cli("admin", "user create ann")
        .input(format!("{PASSWORD}\r\n"))
        .succeeds()
        .await;
    for line in [
        "topic create email.send",
        "topic create pay",
        "acl grant ann read,Write --topic email. --prefix",
        "acl grant * read --group g",
    ] {
        locked.cli("admin", line).succeeds().await;
    }
    locked
        .cli("admin", "acl grant anne read --cluster")
        .succeeds()
        .await
        .complains_of(&["no user \"anne\""]);
    locked.cluster.kill_all();
    locked = locked.launched().await;

    locked
        .cli("ann", "produce email.send")
        .input("hello\n")
        .succeeds()
        .await;
    assert_eq!(
        locked
            .cli("ann", "consume email.send --group g --count 1")
            .succeeds()
            .await
            .text(),
        "hello\n"
    );
    assert_eq!(
        locked
            .cli("ann", "topic list --json")
            .succeeds()
            .await
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        locked
            .cli("admin", "user list --json")
            .succeeds()
            .await
            .json(),
        json!([{"name": "ann"}])
    );
    let left = locked
        .cli(
            "admin",
            "acl revoke ann write --topic email. --prefix --json",
        )
        .succeeds()
        .await
        .json();
    assert_eq!(
        left,
        json!([{"user": "ann", "right": "read", "resource": "topic", "name": "email.", "prefix": true}])
    );
    for (user, line, input, code, words) in [
        (
            "ann",
            "produce email.send",
            "again\n",
            1,
            "lacks the right to write",
        ),
        ("ann", "consume pay --until-end", "", 1, "topic \"pay\""),
        ("ann", "consume email.send --group h", "", 1, "group \"h\""),
        (
            "ann",
            "acl grant ann administer --cluster",
            "",
            1,
            "alter the cluster",
        ),
        (
            "bob",
            "topic list",
            "",
            1,
            "the user or the password is wrong",
        ),
        ("admin", "user create ann", PASSWORD, 1, "--replace"),
        (
            "admin",
            "user create admin",
            PASSWORD,
            1,
            "auth.admin.password.file",
        ),
        ("admin", "user create bob", "short\n", 1, "at least 8"),
        ("admin", "user delete bob --yes", "", 1, "does not exist"),
        ("admin", "user delete ann", "", 2, "--yes"),
        (
            "admin",
            "acl revoke ann read --topic email.send",
            "",
            1,
            "no such grant",
        ),
        (
            "admin",
            "acl grant ann read --topic email.*",
            "",
            1,
            "prefix",
        ),
        ("admin", "acl grant ann read", "", 2, "--topic"),
    ] {
        locked
            .cli(user, line)
            .input(input)
            .exits(code)
            .await
            .complains_of(&[words]);
    }
    locked
        .cluster
        .cli("topic list")
        .exits(1)
        .await
        .complains_of(&["needs a login"]);
    locked
        .cluster
        .cli("topic list --user ann")
        .exits(2)
        .await
        .complains_of(&["MILLRACE_PASSWORD"]);
}

#[tokio::test]
async fn an_error_does_not_tell_of_topics_that_a_user_has_no_right_on() {
    let locked = Locked::start(1).await;
    locked
        .admin()
        .create_topic(NewTopic::new("merger"))
        .await
        .unwrap();
    let ann = locked
        .add_user("ann", &[(Right::Read, topic("mercer"))])
        .await
        .admin();
    let missing = ann.describe_topic("mercer").await.unwrap_err();
    assert!(
        missing.code() == ErrorCode::TopicNotFound && !missing.to_string().contains("merger"),
        "{missing}"
    );
    for name in ["merger", "nothing"] {
        assert_eq!(
            ann.describe_topic(name).await.unwrap_err().code(),
            ErrorCode::Denied
        );
    }

    let rights = [
        (Right::Read, group("g")),
        (Right::Create, Resource::Cluster),
    ];
    locked.admin().grant(grants("ann", &rights)).await.unwrap();
    let again = ann
        .create_topic(NewTopic::new("merger").if_not_exists(true))
        .await;
    assert_eq!(again.unwrap_err().code(), ErrorCode::TopicExists);
    for name in ["merger", "nothing"] {
        let join = Request::Join(v1::Join {
            group: "g".into(),
            topics: vec!["mercer".into()],
            ..Default::default()
        });
        let partition = Some(v1::TopicPartition {
            topic: name.into(),
            ..Default::default()
        });
        let commit = Request::Commit(v1::Commit {
            offsets: vec![v1::GroupOffset {
                partition,
                ..Default::default()
            }],
        });
        let messages = [join, commit].map(|it| v1::ConsumeRequest { request: Some(it) });
        let mut call =
            tonic::Request::new(tokio_stream::iter(messages).chain(tokio_stream::pending()));
        call.metadata_mut()
            .insert("authorization", basic("ann", PASSWORD).parse().unwrap());
        let events = locked
            .cluster
            .api(1)
            .groups()
            .consume(call)
            .await
            .unwrap()
            .into_inner();
        let mut errors = events.filter_map(|it| match it.unwrap().event {
            Some(v1::consume_response::Event::Committed(it)) => it.error,
            _ => None,
        });
        let error = within_deadline("the commit is refused", errors.next()).await;
        assert_eq!(error.unwrap().code(), v1::ErrorCode::Denied);
    }
}

#[tokio::test]
async fn a_node_that_was_down_learns_of_a_deleted_user_and_admin_needs_no_majority() {
    let mut locked = Locked::start(3).await;
    locked
        .add_user("ann", &[(Right::Read, Resource::Cluster)])
        .await;
    locked.cluster.stop(3).await;
    locked.admin().delete_user("ann").await.unwrap();
    locked.launch(3);
    let refused = locked.client_of(3, "ann").admin().cluster_status().await;
    assert_eq!(refused.unwrap_err().code(), ErrorCode::Unauthenticated);

    locked.cluster.kill_all();
    locked.launch(1);
    assert!(!locked.admin().cluster_status().await.unwrap().healthy);
}

fn contents(path: &Path) -> Vec<u8> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|it| contents(&it.unwrap().path()))
            .collect(),
        Err(_) => fs::read(path).unwrap(),
    }
}

#[tokio::test]
async fn no_password_is_stored_or_logged_and_a_wrong_one_is_answered_late() {
    let mut locked = Locked::unstarted(1, false).await;
    locked.cluster.set(&["log.level=trace"]);
    locked = locked.launched().await;
    let ann = locked.add_user("annabel", &[]).await;
    ann.admin().list_topics().await.unwrap();
    super::sasl::connect(&locked.cluster, Some("annabel")).await;

    let started = Instant::now();
    // The second has the password in place of the user.
    for header in [
        basic("annabel", "horse power"),
        basic("correct horse", "annabel"),
        basic("annabel", "horse sense"),
    ] {
        assert_eq!(
            locked
                .cluster
                .http(1, "GET /api/login", &[&format!("authorization: {header}")])
                .await
                .status,
            401
        );
    }
    assert!(started.elapsed() >= Duration::from_secs(1));
    let metrics = locked
        .cluster
        .http(
            1,
            "GET /metrics",
            &[&format!("authorization: {}", basic("admin", PASSWORD))],
        )
        .await;
    assert_eq!(metrics.metric("millrace_failed_logins_total"), Some(3.0));

    locked.cluster.stop(1).await;
    let (log, stored) = (
        locked.cluster.node(1).output().stderr,
        contents(&locked.cluster.data_dir(1)),
    );
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("annabel") && log.contains("a login from 127.0.0.1 has failed"));
    for text in [&*stored, &log, &format!("{ann:?}")] {
        for secret in [
            "horse",
            &basic("annabel", PASSWORD),
            &basic("admin", PASSWORD),
            "what every node knows",
        ] {
            assert!(!text.contains(secret), "{secret}");
        }
    }
}

#[tokio::test]
async fn no_listener_goes_beyond_loopback_unlocked_unless_a_setting_says_so() {
    let cluster = Cluster::unstarted(1).await;
    for (flag, _) in Listener::FLAGS {
        let refused = cluster.serve(1, &[(flag, "0.0.0.0:0")]).exits(2).await;
        refused.complains_of(&[flag, "not on loopback", "allow.unauthenticated=true"]);
    }
    assert!(!cluster.data_dir(1).exists());
}

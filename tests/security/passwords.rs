//! A client sends no password to another host in the clear, unless it is told to.

use std::io::ErrorKind;
use std::net::TcpListener;

use millrace_client::{Client, ErrorCode};

use super::{Locked, PASSWORD};
use crate::harness::*;

/// Linux connects 0.0.0.0 to this machine's loopback, yet it is not a loopback address.
fn as_another_host(address: &str) -> String {
    address.replace("127.0.0.1", "0.0.0.0")
}

#[tokio::test]
async fn the_command_line_sends_a_password_in_the_clear_only_with_consent() {
    let locked = Locked::start(1).await;
    let other = as_another_host(&locked.cluster.address(1));
    let list = || locked.cli("admin", "topic list --servers").arg(&other);
    let refusal = ["in the clear", "--tls-ca", "--allow-plaintext-passwords"];
    list().exits(2).await.complains_of(&refusal);
    list().arg("--allow-plaintext-passwords").succeeds().await;
    let consenting = list().env("MILLRACE_ALLOW_PLAINTEXT_PASSWORDS", "true");
    consenting.succeeds().await;
    let by_name = locked.cluster.address(1).replace("127.0.0.1", "localhost");
    let local = locked.cli("admin", "topic list --servers").arg(by_name);
    local.succeeds().await;

    // A new user's password is one too, also where no login is needed.
    let create = millrace("user create ann --servers").arg(&other);
    create.input(PASSWORD).exits(2).await.complains_of(&refusal);
}

#[tokio::test]
async fn the_library_sends_a_password_in_the_clear_only_with_consent() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let other = as_another_host(&listener.local_addr().unwrap().to_string());
    let client = Client::new([other]).with_login("admin", PASSWORD);
    let refusal = client.admin().list_topics().await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::InvalidRequest);
    assert_mentions(&refusal.to_string(), &["with_plaintext_passwords"]);
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let cluster = Cluster::start(1).await;
    let client = Client::new([as_another_host(&cluster.address(1))]);
    let refusal = client.admin().create_user("ann", PASSWORD, false).await;
    assert_mentions(&refusal.unwrap_err().to_string(), &["in the clear"]);
    let client = client.with_plaintext_passwords();
    let admin = client.with_login("admin", PASSWORD).admin();
    admin.create_user("ann", PASSWORD, false).await.unwrap();
}

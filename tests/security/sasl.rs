//! A SCRAM client on a bare socket, and what real clients cannot be made to send.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{MetadataRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use ring::{digest, hmac, pbkdf2};

use super::{Locked, PASSWORD};
use crate::harness::Cluster;
use crate::kafka::Wire;

pub fn handshake(mechanism: &'static str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(mechanism.into())
}

/// Runs SCRAM-SHA-256 over `exchange`. Returns the salt and the count that the node gave, and its last word.
async fn scram(
    user: &str,
    password: &str,
    mut exchange: impl AsyncFnMut(String) -> String,
) -> (String, String) {
    let first = format!("n={user},r=nonce");
    let challenge = exchange(format!("n,,{first}")).await;
    let [nonce, salt, rounds] =
        <[_; 3]>::try_from(Vec::from_iter(challenge.split(',').map(|it| &it[2..]))).unwrap();
    let (mut salted, salt_bytes) = ([0; 32], BASE64_STANDARD.decode(salt).unwrap());
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA256,
        rounds.parse().unwrap(),
        &salt_bytes,
        password.as_bytes(),
        &mut salted,
    );
    let sign = |key: &[u8], text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
    };
    let (key, last) = (sign(&salted, "Client Key"), format!("c=biws,r={nonce}"));
    let mask = sign(
        digest::digest(&digest::SHA256, key.as_ref()).as_ref(),
        &format!("{first},{challenge},{last}"),
    );
    let proof = Vec::from_iter(key.as_ref().iter().zip(mask.as_ref()).map(|(a, b)| a ^ b));
    (
        format!("{salt},{rounds}"),
        exchange(format!("{last},p={}", BASE64_STANDARD.encode(proof))).await,
    )
}

/// Returns the connection, with the salt and the count that the node gave and its last word.
pub async fn try_login(
    cluster: &Cluster,
    node: u32,
    user: &str,
    password: &str,
) -> (Wire, (String, String)) {
    let mut wire = Wire::to(cluster, node).await;
    assert_eq!(wire.ask(&handshake("SCRAM-SHA-256"), 1).await.error_code, 0);
    let exchange = async |message: String| {
        let answer = wire
            .ask(
                &SaslAuthenticateRequest::default().with_auth_bytes(message.into()),
                2,
            )
            .await;
        answer.error_message.map_or_else(
            || String::from_utf8_lossy(&answer.auth_bytes).into(),
            |it| it.to_string(),
        )
    };
    let said = scram(user, password, exchange).await;
    (wire, said)
}

/// A connection to node 1.
pub async fn connect(cluster: &Cluster, user: Option<&str>) -> Wire {
    let Some(user) = user else {
        return Wire::to(cluster, 1).await;
    };
    let (wire, (_, last)) = try_login(cluster, 1, user, PASSWORD).await;
    assert!(last.starts_with("v="), "{last}");
    wire
}

async fn is_served(wire: &mut Wire) -> bool {
    wire.try_ask(&MetadataRequest::default(), 12)
        .await
        .is_some()
}

#[tokio::test]
async fn a_wrong_password_and_an_unknown_user_look_alike_and_end_the_connection() {
    let locked = Locked::start(3).await;
    locked.add_user("ann", &[]).await;
    let mut said = Vec::new();
    for (node, user) in (1..).zip(["ann", "bob", "bob"]) {
        let (mut wire, words) = try_login(&locked.cluster, node, user, "a wrong guess").await;
        assert!(!is_served(&mut wire).await);
        said.push(words);
    }
    assert_eq!((said[0].0.len(), &said[0].1), (said[1].0.len(), &said[1].1));
    assert!(
        said[1] == said[2] && said[0].1.contains("the user or the password is wrong"),
        "{said:?}"
    );
}

#[tokio::test]
async fn plain_needs_tls_and_steps_out_of_turn_give_no_login() {
    let locked = Locked::start(1).await;
    let plain =
        SaslAuthenticateRequest::default().with_auth_bytes(format!("\0admin\0{PASSWORD}").into());
    let mut wire = connect(&locked.cluster, None).await;
    let refusal = wire.ask(&handshake("PLAIN"), 1).await;
    assert_eq!(
        refusal.error_code,
        ResponseError::UnsupportedSaslMechanism.code()
    );
    assert_eq!(
        Vec::from_iter(refusal.mechanisms.iter().map(|it| it.as_str())),
        ["SCRAM-SHA-256", "SCRAM-SHA-512"]
    );
    assert!(wire.try_ask(&plain, 2).await.is_none());

    let mut wire = connect(&locked.cluster, None).await;
    assert!(wire.try_ask(&plain, 2).await.is_none());

    let mut wire = connect(&locked.cluster, None).await;
    wire.ask(&handshake("SCRAM-SHA-256"), 1).await;
    let opening = SaslAuthenticateRequest::default().with_auth_bytes("n,,n=admin,r=nonce".into());
    assert_eq!(wire.ask(&opening, 2).await.error_code, 0);
    let interruption = wire.ask(&MetadataRequest::default(), 13).await;
    assert_eq!(
        interruption.error_code,
        ResponseError::IllegalSaslState.code()
    );
    assert!(interruption.brokers.is_empty() && interruption.cluster_id.is_none());
    assert!(!is_served(&mut wire).await);
}

#[tokio::test]
async fn the_first_version_of_the_handshake_is_followed_by_bare_messages() {
    let locked = Locked::start(1).await;
    let mut wire = connect(&locked.cluster, None).await;
    wire.ask(&handshake("SCRAM-SHA-256"), 0).await;
    let exchange = async |message: String| {
        wire.write(message.as_bytes()).await;
        String::from_utf8(wire.read().await.unwrap().into()).unwrap()
    };
    scram("admin", PASSWORD, exchange).await;
    assert!(is_served(&mut wire).await);
}

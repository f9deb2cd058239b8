//! Users that Kafka's tools make, one mechanism at a time.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::UnacceptableCredential;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, SaslAuthenticateRequest};
use millrace_client::{Client, Right};
use ring::pbkdf2;

use super::sasl::{connect, handshake, try_login};
use super::{Locked, PASSWORD, basic, grants, topic};

const SHA_256: i8 = 1;
const SHA_512: i8 = 2;
/// As Kafka's Java client makes them, but the same for every password.
const SALT: &[u8] = b"1fq0s9mdk3xk2zq7o4hlw8b5ta";
const ITERATIONS: u32 = 4096;

/// Sets a credential, or without a password removes it. Returns the error code.
async fn alter(locked: &Locked, user: &'static str, mechanism: i8, password: Option<&str>) -> i16 {
    let mut request = AlterUserScramCredentialsRequest::default();
    if let Some(password) = password {
        let (algorithm, mut salted) = match mechanism {
            SHA_256 => (pbkdf2::PBKDF2_HMAC_SHA256, vec![0; 32]),
            _ => (pbkdf2::PBKDF2_HMAC_SHA512, vec![0; 64]),
        };
        let rounds = ITERATIONS.try_into().unwrap();
        pbkdf2::derive(algorithm, rounds, SALT, password.as_bytes(), &mut salted);
        let upsertion = ScramCredentialUpsertion::default()
            .with_name(user.into())
            .with_mechanism(mechanism)
            .with_iterations(ITERATIONS as i32)
            .with_salt(SALT.into());
        request
            .upsertions
            .push(upsertion.with_salted_password(salted.into()));
    } else {
        let deletion = ScramCredentialDeletion::default().with_name(user.into());
        request.deletions.push(deletion.with_mechanism(mechanism));
    }
    let mut wire = connect(&locked.cluster, Some("admin")).await;
    wire.ask(&request, 0).await.results[0].error_code
}

/// Whether gRPC, HTTP and SCRAM-SHA-256 take this as ann's password, on a node other than the one that changes it.
async fn takers(locked: &Locked, password: &str) -> [bool; 3] {
    let cluster = &locked.cluster;
    let client = Client::new([cluster.address(2)]).with_login("ann", password);
    let header = format!("authorization: {}", basic("ann", password));
    let (_, (_, last_word)) = try_login(cluster, 2, "ann", password).await;
    [
        client.admin().list_topics().await.is_ok(),
        cluster.http(2, "GET /api/topics", &[&header]).await.status == 200,
        last_word.starts_with("v="),
    ]
}

#[tokio::test]
async fn a_password_that_is_sent_must_fit_the_newest_credential_whichever_its_mechanism() {
    let mut locked = Locked::start(3).await;
    assert_eq!(alter(&locked, "ann", SHA_512, Some("first")).await, 0);
    assert_eq!(takers(&locked, "first").await, [true, true, false]);
    assert_eq!(alter(&locked, "ann", SHA_512, Some("second")).await, 0);
    assert_eq!(takers(&locked, "first").await, [false; 3]);

    assert_eq!(alter(&locked, "ann", SHA_256, Some("third")).await, 0);
    assert_eq!(takers(&locked, "third").await, [true; 3]);
    assert_eq!(alter(&locked, "ann", SHA_512, Some("fourth")).await, 0);
    locked.cluster.stop_all().await;
    locked = locked.launched().await;
    assert_eq!(takers(&locked, "fourth").await, [true, true, false]);
    assert_eq!(takers(&locked, "third").await, [false, false, true]);
}

#[tokio::test]
async fn a_user_ends_with_its_last_credential_and_leaves_its_grants() {
    let locked = Locked::start(1).await;
    let rights = [(Right::Read, topic("log"))];
    locked.add_user("ann", &rights).await;
    for (mechanism, users) in [(SHA_512, &["ann"][..]), (SHA_256, &[])] {
        let mut wire = connect(&locked.cluster, Some("ann")).await;
        assert_eq!(alter(&locked, "ann", mechanism, None).await, 0);
        assert_eq!(wire.read().await, None);
        assert_eq!(locked.admin().list_users().await.unwrap(), users);
    }
    assert_eq!(
        locked.admin().list_grants(None).await.unwrap(),
        grants("ann", &rights)
    );

    let refused = alter(&locked, "admin", SHA_256, Some("another")).await;
    assert_eq!(refused, UnacceptableCredential.code());
    assert_ne!(alter(&locked, "admin", SHA_256, None).await, 0);
    connect(&locked.cluster, Some("admin")).await;
}

#[tokio::test]
async fn a_stranger_cannot_tell_such_a_user_by_its_salt_or_its_iterations() {
    let locked = Locked::start(1).await;
    assert_eq!(alter(&locked, "ann", SHA_256, Some(PASSWORD)).await, 0);
    let look = async |name: &str| {
        let mut wire = connect(&locked.cluster, None).await;
        wire.ask(&handshake("SCRAM-SHA-256"), 1).await;
        let opening =
            SaslAuthenticateRequest::default().with_auth_bytes(format!("n,,n={name},r=x").into());
        let challenge = wire.ask(&opening, 2).await.auth_bytes;
        let fields = Vec::from_iter(str::from_utf8(&challenge).unwrap().split(','));
        (fields[1].len(), fields[2].to_owned())
    };
    let mut of_nobody = BTreeSet::new();
    for number in 0..64 {
        of_nobody.insert(look(&format!("nobody-{number}")).await);
    }
    for user in ["ann", "admin"] {
        assert!(of_nobody.contains(&look(user).await), "{of_nobody:?}");
    }
}

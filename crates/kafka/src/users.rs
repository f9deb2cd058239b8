//! Users, as Kafka's SCRAM credentials.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError::{
    DuplicateResource, InvalidRequest, ResourceNotFound, UnacceptableCredential,
    UnsupportedSaslMechanism,
};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::{ErrorKind, Hash, Resource, Right, User, Verifier};

use crate::Listener;
use crate::call::Call;
use crate::codes::{Refused, fields, text};
use crate::fault::Fault;

const MECHANISMS: [(i8, Hash); 2] = [(1, Hash::Sha256), (2, Hash::Sha512)];
/// How many of one request's changes are under way together.
const CHANGES_AT_ONCE: usize = 16;

/// A mechanism's new credential, or its removal.
type Change = (Hash, Option<Verifier>);

fn hash_of(name: &str, mechanism: i8) -> Result<Hash, Refused> {
    if name.is_empty() {
        return Err(Refused::new(UnacceptableCredential, "a user needs a name"));
    }
    let known = MECHANISMS.iter().find(|it| it.0 == mechanism);
    let message = "the mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512";
    known
        .map(|it| it.1)
        .ok_or_else(|| Refused::new(UnsupportedSaslMechanism, message))
}

/// A salted password is enough to log in with, so it must not cross a network in the clear. `local` is the address called.
fn takes_credentials(listener: &Listener, local: IpAddr) -> bool {
    listener.is_encrypted
        || listener.allows_plaintext_passwords
        || local.to_canonical().is_loopback()
}

fn named_twice() -> Refused {
    Refused::new(DuplicateResource, "a request may name a user only once")
}

fn not_found() -> Refused {
    Refused::new(ResourceNotFound, "the user has no such credential")
}

fn described(name: StrBytes, user: Result<&User, Refused>) -> DescribeUserScramCredentialsResult {
    let credentials = MECHANISMS.iter().filter_map(|&(mechanism, hash)| {
        let iterations = user.as_ref().ok()?.credential(hash)?.iterations;
        let info = CredentialInfo::default().with_mechanism(mechanism);
        Some(info.with_iterations(iterations as i32))
    });
    let (code, message) = fields(&user);
    DescribeUserScramCredentialsResult::default()
        .with_user(name)
        .with_error_code(code)
        .with_error_message(message)
        .with_credential_infos(credentials.collect())
}

pub async fn describe_user_scram_credentials(
    call: &Call,
    request: DescribeUserScramCredentialsRequest,
) -> Result<DescribeUserScramCredentialsResponse, Fault> {
    let asked = request.users.unwrap_or_default();
    let users = call.access.users().list().await;
    let users = users.map_err(|error| Refused::of_admin(error, InvalidRequest));
    let results = match &users {
        Err(refused) => {
            let refusal = described(StrBytes::default(), Err(refused.0.into()));
            vec![refusal; asked.len()]
        }
        Ok(users) if asked.is_empty() => {
            Vec::from_iter(users.iter().map(|it| described(text(&it.name), Ok(it))))
        }
        Ok(users) => {
            let mut found = BTreeMap::new();
            for asked in asked {
                let at = users.binary_search_by_key(&asked.name.as_str(), |it| &it.name);
                found
                    .entry(asked.name)
                    .and_modify(|earlier| *earlier = Err(named_twice()))
                    .or_insert(at.map(|at| &*users[at]).map_err(|_| not_found()));
            }
            Vec::from_iter(found.into_iter().map(|(name, user)| described(name, user)))
        }
    };
    let (code, message) = fields(&users);
    Ok(DescribeUserScramCredentialsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results))
}

pub async fn alter_user_scram_credentials(
    call: &Call,
    request: AlterUserScramCredentialsRequest,
) -> Result<AlterUserScramCredentialsResponse, Fault> {
    let removals = request.deletions.into_iter().map(|asked| {
        let change = hash_of(&asked.name, asked.mechanism).map(|hash| (hash, None));
        (asked.name, change)
    });
    let upsertions = request.upsertions.into_iter().map(|asked| {
        let change = upsertion(call, &asked);
        (asked.name, change)
    });
    let mut changes = BTreeMap::<_, Result<Change, _>>::new();
    for (name, change) in removals.chain(upsertions) {
        // A user's first fault is the one that counts.
        changes
            .entry(name)
            .and_modify(|earlier| *earlier = earlier.clone().and(Err(named_twice())))
            .or_insert(change);
    }
    let allowed = &call.require(Right::Alter, Resource::Cluster, "");
    let results = stream::iter(changes).map(|(name, change)| async move {
        let outcome = match allowed.clone().and(change) {
            Ok(change) => change_credential(call, &name, change).await,
            Err(refused) => Err(refused),
        };
        let (code, message) = fields(&outcome);
        AlterUserScramCredentialsResult::default()
            .with_user(name)
            .with_error_code(code)
            .with_error_message(message)
    });
    let results = results.buffered(CHANGES_AT_ONCE).collect().await;
    Ok(AlterUserScramCredentialsResponse::default().with_results(results))
}

fn upsertion(call: &Call, asked: &ScramCredentialUpsertion) -> Result<Change, Refused> {
    let hash = hash_of(&asked.name, asked.mechanism)?;
    if !takes_credentials(&call.client.front.listener, call.client.ends.local.ip()) {
        let message = "this credential came in the clear; send it over TLS, or on a network that you trust, set allow.plaintext.passwords=true";
        return Err(Refused::new(UnacceptableCredential, message));
    }
    let iterations = asked.iterations.try_into().unwrap_or(0);
    let credential = Verifier::from_salted(hash, &asked.salted_password, &asked.salt, iterations);
    let credential = credential.map_err(|fault| Refused::new(UnacceptableCredential, fault))?;
    Ok((hash, Some(credential)))
}

async fn change_credential(call: &Call, name: &str, (hash, new): Change) -> Result<(), Refused> {
    let users = call.access.users();
    let changed = users.set_credential(name, hash, new.as_ref()).await;
    changed.map_err(|error| match error.kind {
        ErrorKind::UserNotFound => not_found(),
        _ if new.is_none() => Refused::of_admin(error, ResourceNotFound),
        _ => Refused::of_admin(error, UnacceptableCredential),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_needs_tls_loopback_or_consent() {
        for (is_encrypted, allows_plaintext_passwords, local, is_taken) in [
            (false, false, "10.0.0.1", false),
            (true, false, "10.0.0.1", true),
            (false, true, "10.0.0.1", true),
            (false, false, "::ffff:127.0.0.1", true),
        ] {
            let listener = Listener {
                name: String::new(),
                follows_client: false,
                is_encrypted,
                has_sasl: true,
                offers_plain: is_encrypted,
                allows_plaintext_passwords,
            };
            let local = local.parse().unwrap();
            assert_eq!(takes_credentials(&listener, local), is_taken);
        }
    }
}

//! Logging in: by SCRAM, or by PLAIN where a password may be sent.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use millrace_broker::{Access, Error, Hash, Principal};

use crate::call::{Call, Client};
use crate::codes::{Refused, fields};
use crate::fault::Fault;
use crate::login::{Login, Step};

/// Each mechanism, with its hash if it is SCRAM.
const MECHANISMS: [(&str, Option<Hash>); 3] = [
    ("SCRAM-SHA-256", Some(Hash::Sha256)),
    ("SCRAM-SHA-512", Some(Hash::Sha512)),
    ("PLAIN", None),
];

pub async fn sasl_handshake(
    call: &Call,
    request: SaslHandshakeRequest,
) -> Result<SaslHandshakeResponse, Fault> {
    let front = &call.client.front;
    let mut login = call.client.login.lock();
    let response = SaslHandshakeResponse::default();
    // A refusal ends the connection of a client that has yet to log in.
    let step = std::mem::replace(&mut login.step, Step::Failed);
    if !front.listener.has_sasl || !matches!(step, Step::Unchosen | Step::Introduced) {
        return Ok(response.with_error_code(ResponseError::IllegalSaslState.code()));
    }
    let mut offered = MECHANISMS
        .into_iter()
        .filter(|(_, hash)| hash.is_some() || front.listener.offers_plain);
    let response = response.with_mechanisms(offered.clone().map(|(name, _)| name.into()).collect());
    let Some((_, hash)) = offered.find(|(name, _)| *name == request.mechanism.as_str()) else {
        return Ok(response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()));
    };
    *login = Login {
        step: Step::Chosen(hash),
        is_bare: call.version() == 0,
    };
    Ok(response)
}

pub async fn sasl_authenticate(
    call: &Call,
    request: SaslAuthenticateRequest,
) -> Result<SaslAuthenticateResponse, Fault> {
    let answer = match authenticate(&call.client, &request.auth_bytes).await {
        // Clients give up for good on a refusal, and try again after a broken connection.
        Err(LoginError::Failed(error)) if error.is_retriable() => return Err(error.into()),
        Err(LoginError::Failed(error)) => {
            Err(Refused::new(ResponseError::SaslAuthenticationFailed, error))
        }
        Err(LoginError::OutOfTurn) => Err(ResponseError::IllegalSaslState.into()),
        Ok(answer) => Ok(answer),
    };
    let (code, message) = fields(&answer);
    Ok(SaslAuthenticateResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_auth_bytes(answer.unwrap_or_default().into()))
}

pub enum LoginError {
    OutOfTurn,
    Failed(Error),
}

/// Takes the client's next message, and returns the answer.
pub async fn authenticate(client: &Client, message: &[u8]) -> Result<String, LoginError> {
    let broker = &client.front.broker;
    let step = std::mem::replace(&mut client.login.lock().step, Step::Failed);
    let authenticator = &broker.authenticator;
    let done = |user| Step::Done(Access::new(broker, user));
    let next = match step {
        Step::Chosen(Some(hash)) => {
            let begun = authenticator.begin_scram(hash, message).await;
            begun.map(|(scram, answer)| (Step::Challenged(scram.into()), answer))
        }
        Step::Challenged(scram) => {
            let finished = authenticator.finish_scram(*scram, &client.caller, message);
            finished.await.map(|(user, answer)| (done(user), answer))
        }
        Step::Chosen(None) => plain(client, message)
            .await
            .map(|user| (done(user), String::new())),
        Step::Unchosen | Step::Introduced | Step::Done(_) | Step::Failed => {
            return Err(LoginError::OutOfTurn);
        }
    };
    let (step, answer) = next.map_err(LoginError::Failed)?;
    client.login.lock().step = step;
    Ok(answer)
}

async fn plain(client: &Client, message: &[u8]) -> Result<Principal, Error> {
    match Vec::from_iter(str::from_utf8(message).unwrap_or_default().split('\0'))[..] {
        [acts_for, user, password] if acts_for.is_empty() || acts_for == user => {
            let authenticator = &client.front.broker.authenticator;
            authenticator
                .log_in(&client.caller, user, password.as_bytes())
                .await
        }
        _ => Err(Error::invalid(
            "that is not a PLAIN login as oneself; give a user and its password alone",
        )),
    }
}

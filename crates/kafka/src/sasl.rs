//! Logging in: SCRAM anywhere, and PLAIN over TLS.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use millrace_broker::{Access, Error, Hash, Scram};

use crate::call::{Call, Client};
use crate::codes::{Refused, fields};
use crate::frame::Fault;

/// Each mechanism, with its hash if it is SCRAM.
const MECHANISMS: [(&str, Option<Hash>); 3] = [
    ("SCRAM-SHA-256", Some(Hash::Sha256)),
    ("SCRAM-SHA-512", Some(Hash::Sha512)),
    ("PLAIN", None),
];

/// How far a connection has got with logging in.
#[derive(Default)]
pub struct Login {
    step: Step,
    /// After version 0 of the handshake, SASL's messages are frames of their own.
    pub is_bare: bool,
}

#[derive(Default)]
enum Step {
    #[default]
    Unchosen,
    Chosen(Option<Hash>),
    Challenged(Box<Scram>),
    Done(Access),
    Failed,
}

impl Login {
    /// Whether a client that has yet to log in may send this request now.
    pub fn admits(&self, api: ApiKey) -> bool {
        let has_chosen = !matches!(self.step, Step::Unchosen);
        match api {
            ApiKey::ApiVersions => !has_chosen,
            ApiKey::SaslHandshake => true,
            ApiKey::SaslAuthenticate => has_chosen,
            _ => false,
        }
    }

    pub fn outcome(&self) -> Option<Result<Access, Fault>> {
        match &self.step {
            Step::Done(access) => Some(Ok(access.clone())),
            Step::Failed => Some(Err(Fault::Unwelcome)),
            _ => None,
        }
    }
}

impl Call {
    pub async fn sasl_handshake(
        &self,
        request: SaslHandshakeRequest,
    ) -> Result<SaslHandshakeResponse, Fault> {
        let (front, mut login) = (&self.client.front, self.client.login.lock());
        let response = SaslHandshakeResponse::default();
        // A refusal ends the connection of a client that has yet to log in.
        let step = std::mem::replace(&mut login.step, Step::Failed);
        if !front.broker.needs_login() || !matches!(step, Step::Unchosen) {
            return Ok(response.with_error_code(ResponseError::IllegalSaslState.code()));
        }
        let mut offered = MECHANISMS
            .into_iter()
            .filter(|(_, hash)| hash.is_some() || front.listener.is_encrypted);
        let response =
            response.with_mechanisms(offered.clone().map(|(name, _)| name.into()).collect());
        let Some((_, hash)) = offered.find(|(name, _)| *name == request.mechanism.as_str()) else {
            return Ok(response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()));
        };
        *login = Login {
            step: Step::Chosen(hash),
            is_bare: self.version() == 0,
        };
        Ok(response)
    }

    pub async fn sasl_authenticate(
        &self,
        request: SaslAuthenticateRequest,
    ) -> Result<SaslAuthenticateResponse, Fault> {
        let answer = match self.client.authenticate(&request.auth_bytes).await {
            // Clients give up for good on a refusal, and try again after a broken connection.
            Err(Mishap::Failed(error)) if error.is_retriable() => return Err(error.into()),
            Err(Mishap::Failed(error)) => {
                Err(Refused::new(ResponseError::SaslAuthenticationFailed, error))
            }
            Err(Mishap::OutOfTurn) => Err(ResponseError::IllegalSaslState.into()),
            Ok(answer) => Ok(answer),
        };
        let (code, message) = fields(&answer);
        Ok(SaslAuthenticateResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_auth_bytes(answer.unwrap_or_default().into()))
    }
}

pub enum Mishap {
    OutOfTurn,
    Failed(Error),
}

impl Client {
    /// Takes the client's next message, and returns the answer.
    pub async fn authenticate(&self, message: &[u8]) -> Result<String, Mishap> {
        let (broker, step) = (
            &self.front.broker,
            std::mem::replace(&mut self.login.lock().step, Step::Failed),
        );
        let next = match step {
            Step::Chosen(Some(hash)) => {
                let begun = broker.begin_scram(hash, message).await;
                begun.map(|(scram, answer)| (Step::Challenged(scram.into()), answer))
            }
            Step::Challenged(scram) => {
                let finished = scram.finish(&self.caller, message).await;
                finished.map(|(access, answer)| (Step::Done(access), answer))
            }
            Step::Chosen(None) => self
                .plain(message)
                .await
                .map(|access| (Step::Done(access), String::new())),
            Step::Unchosen | Step::Done(_) | Step::Failed => return Err(Mishap::OutOfTurn),
        };
        let (step, answer) = next.map_err(Mishap::Failed)?;
        self.login.lock().step = step;
        Ok(answer)
    }

    async fn plain(&self, message: &[u8]) -> Result<Access, Error> {
        match Vec::from_iter(str::from_utf8(message).unwrap_or_default().split('\0'))[..] {
            [acts_for, user, password] if acts_for.is_empty() || acts_for == user => {
                self.front
                    .broker
                    .log_in(&self.caller, user, password.as_bytes())
                    .await
            }
            _ => Err(Error::invalid(
                "that is not a PLAIN login as oneself; give a user and its password alone",
            )),
        }
    }
}

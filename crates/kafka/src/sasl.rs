//! Logging in: by SCRAM, or by PLAIN where a password may be sent.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest, SaslHandshakeResponse,
};
use millrace_broker::{Access, Error, Hash, Scram};

use crate::call::{Call, Client};
use crate::codes::{Refused, fields};
use crate::decode::decode;
use crate::frame::Fault;
use crate::mid_login;
use crate::versions::too_new;

/// Each mechanism, with its hash if it is SCRAM.
const MECHANISMS: [(&str, Option<Hash>); 3] = [
    ("SCRAM-SHA-256", Some(Hash::Sha256)),
    ("SCRAM-SHA-512", Some(Hash::Sha512)),
    ("PLAIN", None),
];

/// The longest array in a request from a client that has yet to log in.
pub const MAX_STRANGERS_ELEMENTS: usize = 1000;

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
    /// ApiVersions has been answered, which it is only once before a login.
    Introduced,
    Chosen(Option<Hash>),
    Challenged(Box<Scram>),
    Done(Access),
    Failed,
}

impl Login {
    pub fn outcome(&self) -> Option<Result<Access, Fault>> {
        match &self.step {
            Step::Done(access) => Some(Ok(access.clone())),
            Step::Failed => Some(Err(Fault::Unwelcome)),
            _ => None,
        }
    }
}

impl Call {
    /// Answers a client that has yet to log in. A request that has no answer closes the connection.
    pub async fn answer_stranger(self, body: Option<Bytes>) -> Result<Vec<Bytes>, Fault> {
        let (api, login) = (self.envelope.api, &self.client.login);
        let (is_new, has_chosen) = match login.lock().step {
            Step::Unchosen => (true, false),
            Step::Introduced => (false, false),
            _ => (false, true),
        };
        match (api.key, has_chosen, body) {
            (ApiKey::ApiVersions, false, body) if is_new => self.introduce(body).await,
            (ApiKey::SaslHandshake, false, Some(body))
            | (ApiKey::SaslAuthenticate, true, Some(body)) => (api.start)(self, body).await?.await,
            (_, true, body) => {
                login.lock().step = Step::Failed;
                mid_login::refuse(&self, body)
            }
            (_, false, _) => Err(Fault::Stranger),
        }
    }

    /// A client that is refused may ask for the versions again.
    async fn introduce(&self, body: Option<Bytes>) -> Result<Vec<Bytes>, Fault> {
        let Some(body) = body else {
            return self.seal(&too_new());
        };
        let mut request: ApiVersionsRequest = decode(body, self.version(), MAX_STRANGERS_ELEMENTS)?;
        // Kafka does not tell a stranger whether it has reached the node that it meant to.
        if request.cluster_id.is_some() && request.node_id != -1 {
            (request.cluster_id, request.node_id) = (None, -1);
        }
        let response = self.api_versions(request).await?;
        if response.error_code == 0 {
            self.client.login.lock().step = Step::Introduced;
        }
        self.seal(&response)
    }

    pub async fn sasl_handshake(
        &self,
        request: SaslHandshakeRequest,
    ) -> Result<SaslHandshakeResponse, Fault> {
        let (front, mut login) = (&self.client.front, self.client.login.lock());
        let response = SaslHandshakeResponse::default();
        // A refusal ends the connection of a client that has yet to log in.
        let step = std::mem::replace(&mut login.step, Step::Failed);
        if !front.listener.has_sasl || !matches!(step, Step::Unchosen | Step::Introduced) {
            return Ok(response.with_error_code(ResponseError::IllegalSaslState.code()));
        }
        let mut offered = MECHANISMS
            .into_iter()
            .filter(|(_, hash)| hash.is_some() || front.listener.offers_plain);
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
            Step::Unchosen | Step::Introduced | Step::Done(_) | Step::Failed => {
                return Err(Mishap::OutOfTurn);
            }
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

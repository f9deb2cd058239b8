//! How far a connection has got with logging in.

use millrace_broker::{Access, Hash, Scram};

use crate::fault::Fault;

/// How far a connection has got with logging in.
#[derive(Default)]
pub struct Login {
    pub step: Step,
    /// After version 0 of the handshake, SASL's messages are frames of their own.
    pub is_bare: bool,
}

#[derive(Default)]
pub enum Step {
    #[default]
    Unchosen,
    /// ApiVersions has been answered. A client gets only one such answer before its login.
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

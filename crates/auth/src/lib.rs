//! Authentication and authorization: who a caller is, and which rights the caller has.
//!
//! This crate knows none of the operations that need those rights. Start with [`Authenticator`], the only source of a
//! [`Principal`].

mod authenticator;
mod principal;
mod sessions;
mod throttle;

pub use authenticator::{Authenticator, LOGIN_TIMEOUT, MIN_PASSWORD_CHARACTERS, Scram};
pub use principal::{Principal, Revocation};

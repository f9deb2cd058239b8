//! Authentication and authorization: who a caller is, and which rights the caller has.
//!
//! This crate knows none of the operations that need those rights. [`Authenticator`] makes a [`Principal`], and nothing else can.

mod authenticator;
mod principal;
mod sessions;
mod throttle;

pub use authenticator::{Authenticator, LOGIN_TIMEOUT, MIN_PASSWORD_CHARACTERS, Scram};
pub use principal::{Principal, Revocation};

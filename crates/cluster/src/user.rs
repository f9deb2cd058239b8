//! A user: its name, and what is kept in place of its password.

use millrace_error::Error;
use millrace_security::{Hash, Verifier};

use crate::wire::{ScramRecord, UserRecord};

/// The user that a node's own settings define. It is not in the metadata, so it can log in whatever state that is in.
pub const ADMIN: &str = "admin";
/// The user whose grants hold on a listener without logins, in a cluster that has them.
pub const ANONYMOUS: &str = "ANONYMOUS";
const MAX_USER_BYTES: usize = 128;

/// A user, as of one change to its credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// Its name.
    pub name: String,
    /// One for each SCRAM mechanism that it may use, the newest first. A password that is sent must fit the first.
    pub credentials: Vec<Verifier>,
}

impl User {
    /// With both mechanisms. It takes milliseconds.
    pub fn new(name: String, password: &str) -> Self {
        let credentials =
            [Hash::Sha256, Hash::Sha512].map(|hash| Verifier::new(hash, password.as_bytes()));
        Self {
            name,
            credentials: credentials.into(),
        }
    }

    /// Its credential for one mechanism.
    pub fn credential(&self, hash: Hash) -> Option<&Verifier> {
        self.credentials.iter().find(|it| it.hash == hash)
    }

    pub(crate) fn from_record(name: String, record: UserRecord) -> Self {
        let mut stored = [(Hash::Sha256, record.sha256), (Hash::Sha512, record.sha512)];
        if record.is_sha512_newest {
            stored.reverse();
        }
        let credentials = stored
            .into_iter()
            .filter_map(|(hash, record)| Some(record?.into_verifier(hash)));
        Self {
            name,
            credentials: credentials.collect(),
        }
    }

    pub(crate) fn record(&self) -> UserRecord {
        let newest = self.credentials.first();
        UserRecord {
            sha256: self.credential(Hash::Sha256).map(ScramRecord::of),
            sha512: self.credential(Hash::Sha512).map(ScramRecord::of),
            is_sha512_newest: newest.is_some_and(|it| it.hash == Hash::Sha512),
        }
    }
}

impl ScramRecord {
    pub(crate) fn of(verifier: &Verifier) -> Self {
        Self {
            salt: verifier.salt.clone(),
            iterations: verifier.iterations,
            stored_key: verifier.stored_key.clone(),
            server_key: verifier.server_key.clone(),
        }
    }

    pub(crate) fn into_verifier(self, hash: Hash) -> Verifier {
        Verifier {
            hash,
            salt: self.salt,
            iterations: self.iterations,
            stored_key: self.stored_key,
            server_key: self.server_key,
        }
    }
}

pub fn check_user(name: &str) -> Result<(), Error> {
    let is_fit = |it: char| it.is_ascii_alphanumeric() || "._@-".contains(it);
    Err(Error::invalid(match name {
        ADMIN => format!(
            "{ADMIN:?} is the user of auth.admin.password.file, and has every right; choose another name"
        ),
        _ if (1..=MAX_USER_BYTES).contains(&name.len()) && name.chars().all(is_fit) => {
            return Ok(());
        }
        _ => format!(
            "that is not a user's name; use 1 to {MAX_USER_BYTES} of the characters a-z A-Z 0-9 . _ @ -"
        ),
    }))
}

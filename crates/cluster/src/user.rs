//! A user: its name, and what is kept in place of its password.

use millrace_error::Error;
use millrace_security::{Hash, Verifier};

use crate::wire::{ScramRecord, UserRecord};

/// The user that a node's own settings define. This user is not in the metadata, and so can log in whatever its state.
pub const ADMIN: &str = "admin";
/// The user whose grants hold on a listener without logins, in a cluster that has them.
pub const ANONYMOUS: &str = "ANONYMOUS";
const MAX_USER_BYTES: usize = 128;

/// A user, as of one change to its credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// The user's name.
    pub name: String,
    /// A credential for each SCRAM mechanism that the user may use, the newest first. A password must fit the first.
    pub credentials: Vec<Verifier>,
}

impl User {
    /// A user with credentials for both mechanisms, which take milliseconds to derive.
    pub fn new(name: String, password: &str) -> Self {
        let verifier = |hash| Verifier::new(hash, password.as_bytes());
        let credentials = [Hash::Sha256, Hash::Sha512].map(verifier).into();
        Self { name, credentials }
    }

    /// The user's credential for one mechanism.
    pub fn credential(&self, hash: Hash) -> Option<&Verifier> {
        self.credentials.iter().find(|it| it.hash == hash)
    }

    pub(crate) fn from_record(name: String, record: UserRecord) -> Self {
        let mut stored = [(Hash::Sha256, record.sha256), (Hash::Sha512, record.sha512)];
        if record.is_sha512_newest {
            stored.reverse();
        }
        let verifier = |(hash, it): (_, Option<ScramRecord>)| Some(it?.into_verifier(hash));
        let credentials = stored.into_iter().filter_map(verifier).collect();
        Self { name, credentials }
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

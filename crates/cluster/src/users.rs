//! Creates and deletes users and grants, and looks them up in this node's copy of the metadata.

use std::sync::Arc;

use millrace_error::{Error, ErrorKind};
use millrace_security::{Hash, Verifier};
use tokio::sync::watch;

use crate::Freshness::{Current, Latest};
use crate::user::check_user;
use crate::wire::command::Kind;
use crate::wire::{Grants, MetadataRefusal, PutUser, ScramRecord, SetCredential};
use crate::{Feature, Grant, MetadataClient, Rules, User};

const MAX_USERS: u32 = 10_000;
const MAX_GRANTS: u32 = 100_000;

/// The users and their grants.
pub struct Users {
    pub(crate) metadata: Arc<MetadataClient>,
}

impl Users {
    /// Creates a user, or with `replaces` also gives one that exists this password.
    pub async fn put_user(&self, user: User, replaces: bool) -> Result<(), Error> {
        check_user(&user.name)?;
        let put = PutUser {
            name: user.name.clone(),
            record: Some(user.record()),
            replaces,
            max_users: MAX_USERS,
        };
        match self.metadata.change(Kind::PutUser(put)).await? {
            MetadataRefusal::None => Ok(()),
            MetadataRefusal::Exists => Err(Error::new(
                ErrorKind::UserExists,
                format!(
                    "user {:?} exists already; to change its password, pass --replace",
                    user.name
                ),
            )),
            _ => Err(too_many(MAX_USERS, "users")),
        }
    }

    /// Sets a user's credential for one mechanism, or without one removes it.
    ///
    /// The user begins with its first credential and ends with its last. The user's grants stay.
    pub async fn set_credential(
        &self,
        name: &str,
        hash: Hash,
        credential: Option<&Verifier>,
    ) -> Result<(), Error> {
        check_user(name)?;
        self.metadata.require(Feature::Level4).await?;
        let set = SetCredential {
            name: name.into(),
            is_sha512: hash == Hash::Sha512,
            record: credential.map(ScramRecord::of),
            max_users: MAX_USERS,
        };
        match self.metadata.change(Kind::SetCredential(set)).await? {
            MetadataRefusal::None => Ok(()),
            MetadataRefusal::NotFound => Err(no_user(name)),
            _ => Err(too_many(MAX_USERS, "users")),
        }
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        check_user(name)?;
        match self.metadata.change(Kind::DeleteUser(name.into())).await? {
            MetadataRefusal::None => Ok(()),
            _ => Err(no_user(name)),
        }
    }

    /// Adds all of these grants or none. The users that they name need not exist yet.
    pub async fn add_grants(&self, grants: Vec<Grant>) -> Result<(), Error> {
        grants.iter().try_for_each(Grant::check)?;
        self.require_level_of(&grants).await?;
        let max_grants = MAX_GRANTS;
        let command = Kind::AddGrants(Grants { grants, max_grants });
        match self.metadata.change(command).await? {
            MetadataRefusal::None => Ok(()),
            _ => Err(too_many(MAX_GRANTS, "grants")),
        }
    }

    /// Removes all of these grants, or none if one does not exist.
    pub async fn remove_grants(&self, grants: Vec<Grant>) -> Result<(), Error> {
        self.require_level_of(&grants).await?;
        let max_grants = 0;
        let command = Kind::RemoveGrants(Grants { grants, max_grants });
        match self.metadata.change(command).await? {
            MetadataRefusal::None => Ok(()),
            _ => Err(Error::new(
                ErrorKind::GrantNotFound,
                "there is no such grant, so none was revoked; name it as `millrace acl list` does",
            )),
        }
    }

    /// A node of an earlier release would take a denial, or a grant for one host, for a plain grant.
    async fn require_level_of(&self, grants: &[Grant]) -> Result<(), Error> {
        match grants.iter().any(Grant::is_conditional) {
            true => self.metadata.require(Feature::Level4).await,
            false => Ok(()),
        }
    }

    /// Every user, in order of name.
    pub async fn users(&self) -> Result<Vec<Arc<User>>, Error> {
        let state = self.metadata.catalog(Latest).await?.state.read();
        Ok(state.rules.users.values().cloned().collect())
    }

    /// Every grant, in order of user and name.
    pub async fn grants(&self) -> Result<Vec<Grant>, Error> {
        let state = self.metadata.catalog(Current).await?.state.read();
        Ok(state.rules.grants().cloned().collect())
    }

    /// The user of this name.
    pub fn user(&self, name: &str) -> Option<Arc<User>> {
        self.with_rules(|rules| rules.users.get(name).cloned())
    }

    /// Changes when a user or a grant does. Missing until the node has joined its cluster.
    pub fn watch_rules(&self) -> Option<watch::Receiver<()>> {
        Some(self.metadata.replica.get()?.rules_changed.subscribe())
    }

    /// Looks at this node's copy of the users and grants. Until the node has joined its cluster, the result is the
    /// default.
    pub fn with_rules<T: Default>(&self, look: impl FnOnce(&Rules) -> T) -> T {
        let catalog = self.metadata.replica.get();
        catalog.map_or_else(T::default, |it| look(&it.state.read().rules))
    }

    /// Random bytes that every node has and that no client is told.
    pub fn common_key(&self) -> Vec<u8> {
        self.metadata.node.common_key()
    }
}

fn too_many(limit: u32, things: &str) -> Error {
    Error::invalid(format!(
        "the cluster would have more than {limit} {things}; remove some"
    ))
}

fn no_user(name: &str) -> Error {
    let message = format!("user {name:?} does not exist; see `millrace user list`");
    Error::new(ErrorKind::UserNotFound, message)
}

//! The rights that looking at users and grants, and changing them, need.

use std::sync::Arc;

use millrace_auth::{MIN_PASSWORD_CHARACTERS, Principal};
use millrace_cluster::Right::{Alter, Describe};
use millrace_cluster::{Grant, Resource, User, Users};
use millrace_error::Error;
use millrace_security::{Hash, Secret, Verifier};
use millrace_topics::CpuPool;

/// What one caller can do with users and grants.
#[derive(Clone, Copy)]
pub struct UsersApi<'a> {
    pub(super) who: &'a Principal,
    pub(super) users: &'a Users,
    pub(super) cpu: &'a CpuPool,
}

impl UsersApi<'_> {
    /// Creates a user, or with `replaces` also gives one that exists this password.
    pub async fn put_user(self, name: String, password: &str, replaces: bool) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        let password = password
            .parse()
            .and_then(|it: Secret| it.at_least(MIN_PASSWORD_CHARACTERS));
        let password = password
            .map_err(|fault| Error::invalid(format!("that password will not do: {fault}")))?;
        let user = self
            .cpu
            .run(move || User::new(name, password.expose()))
            .await?;
        self.users.put_user(user, replaces).await
    }

    /// Sets a user's credential for one mechanism, or without one removes it. The user exists for as long as it has any.
    pub async fn set_credential(
        self,
        name: &str,
        hash: Hash,
        credential: Option<&Verifier>,
    ) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.users.set_credential(name, hash, credential).await
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(self, name: &str) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.users.delete_user(name).await
    }

    /// Every user, in order of name.
    pub async fn list(self) -> Result<Vec<Arc<User>>, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        self.users.users().await
    }

    /// Adds all of these grants or none.
    pub async fn add_grants(self, grants: Vec<Grant>) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.users.add_grants(grants).await
    }

    /// Removes all of these grants, or none if one does not exist.
    pub async fn remove_grants(self, grants: Vec<Grant>) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        self.users.remove_grants(grants).await
    }

    /// Every grant, in order of user and name.
    pub async fn grants(self) -> Result<Vec<Grant>, Error> {
        self.who.require(Describe, Resource::Cluster, "")?;
        self.users.grants().await
    }
}

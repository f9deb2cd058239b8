//! The rights needed to look at users and grants, and to change them.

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
    /// Creates a user. With `replaces`, an existing user gets this password.
    pub async fn put_user(self, name: String, password: &str, replaces: bool) -> Result<(), Error> {
        self.who.require(Alter, Resource::Cluster, "")?;
        let unfit = |fault| Error::invalid(format!("that password will not do: {fault}"));
        let password: Secret = password.parse().map_err(unfit)?;
        let password = password.at_least(MIN_PASSWORD_CHARACTERS).map_err(unfit)?;
        let hash = move || User::new(name, password.expose());
        let user = self.cpu.run(hash).await?;
        self.users.put_user(user, replaces).await
    }

    /// Sets or removes a user's credential for one mechanism. A user exists for as long as any credential remains.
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

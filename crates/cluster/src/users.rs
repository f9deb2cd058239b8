//! Creates and deletes users and grants, and looks them up in this node's copy of the metadata.

use std::sync::Arc;

use millrace_security::{Hash, Membership, Verifier};
use tokio::sync::watch;

use crate::user::check_user;
use crate::wire::command::Kind;
use crate::wire::{Grants, PutUser, Refusal, ScramRecord, SetCredential};
use crate::{Cluster, ClusterError, Feature, Grant, Rules, User};

const MAX_USERS: u32 = 10_000;
const MAX_GRANTS: u32 = 100_000;

impl Cluster {
    /// Creates a user, or with `replaces` also gives one that exists this password.
    pub async fn put_user(&self, user: User, replaces: bool) -> Result<(), ClusterError> {
        check_user(&user.name)?;
        let put = PutUser {
            name: user.name.clone(),
            record: Some(user.record()),
            replaces,
            max_users: MAX_USERS,
        };
        match self.change(Kind::PutUser(put)).await? {
            Refusal::None => Ok(()),
            Refusal::Exists => Err(ClusterError::UserExists(user.name)),
            _ => Err(too_many(MAX_USERS, "users")),
        }
    }

    /// Sets a user's credential for one mechanism, or without one removes it.
    ///
    /// The user begins with its first credential and ends with its last. Its grants stay.
    pub async fn set_credential(
        &self,
        name: &str,
        hash: Hash,
        credential: Option<&Verifier>,
    ) -> Result<(), ClusterError> {
        check_user(name)?;
        self.require(Feature::Level4).await?;
        let set = SetCredential {
            name: name.into(),
            is_sha512: hash == Hash::Sha512,
            record: credential.map(ScramRecord::of),
            max_users: MAX_USERS,
        };
        match self.change(Kind::SetCredential(set)).await? {
            Refusal::None => Ok(()),
            Refusal::NotFound => Err(ClusterError::UserNotFound(name.into())),
            _ => Err(too_many(MAX_USERS, "users")),
        }
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(&self, name: &str) -> Result<(), ClusterError> {
        check_user(name)?;
        match self.change(Kind::DeleteUser(name.into())).await? {
            Refusal::None => Ok(()),
            _ => Err(ClusterError::UserNotFound(name.into())),
        }
    }

    /// Adds all of these grants or none. Their users need not exist yet.
    pub async fn add_grants(&self, grants: Vec<Grant>) -> Result<(), ClusterError> {
        grants.iter().try_for_each(Grant::check)?;
        self.require_level_of(&grants).await?;
        match self
            .change(Kind::AddGrants(Grants {
                grants,
                max_grants: MAX_GRANTS,
            }))
            .await?
        {
            Refusal::None => Ok(()),
            _ => Err(too_many(MAX_GRANTS, "grants")),
        }
    }

    /// Removes all of these grants, or none if one does not exist.
    pub async fn remove_grants(&self, grants: Vec<Grant>) -> Result<(), ClusterError> {
        self.require_level_of(&grants).await?;
        match self
            .change(Kind::RemoveGrants(Grants {
                grants,
                ..Grants::default()
            }))
            .await?
        {
            Refusal::None => Ok(()),
            _ => Err(ClusterError::GrantNotFound),
        }
    }

    /// A node of an earlier release would take a denial, or a grant for one host, for a plain grant.
    async fn require_level_of(&self, grants: &[Grant]) -> Result<(), ClusterError> {
        match grants.iter().any(Grant::is_conditional) {
            true => self.require(Feature::Level4).await,
            false => Ok(()),
        }
    }

    /// Every user, in order of name.
    pub async fn users(&self) -> Result<Vec<Arc<User>>, ClusterError> {
        Ok(self
            .latest()
            .await?
            .state
            .read()
            .rules
            .users
            .values()
            .cloned()
            .collect())
    }

    /// Every grant, in order of user and name.
    pub async fn grants(&self) -> Result<Vec<Grant>, ClusterError> {
        Ok(self
            .current()
            .await?
            .state
            .read()
            .rules
            .grants()
            .cloned()
            .collect())
    }

    /// Random bytes that every node has and that no client is told: the founders' incarnations.
    pub fn common_key(&self) -> Vec<u8> {
        let incarnations = self
            .founding()
            .into_iter()
            .flat_map(|it| it.incarnations.values());
        incarnations.flat_map(|it| it.bytes()).collect()
    }

    /// What the gate at the peer address goes by.
    pub fn membership(&self) -> Membership {
        // A cluster that this release founded is also below level 4, for its first moments.
        let began_earlier = self.admission.get().is_some_and(|it| !it.is_guarded);
        let is_level_known = self.metadata.get().is_some();
        Membership {
            member_key: self.member_key(),
            peer_address: self.settings.peer_address.clone(),
            has_earlier_release: began_earlier && is_level_known && !self.supports(Feature::Level4),
        }
    }

    /// The user of this name.
    pub fn user(&self, name: &str) -> Option<Arc<User>> {
        self.with_rules(|rules| rules.users.get(name).cloned())
    }

    /// Changes when a user or a grant does. Missing until the node has joined its cluster.
    pub fn watch_rules(&self) -> Option<watch::Receiver<()>> {
        Some(self.metadata.get()?.rules_changed.subscribe())
    }

    /// Looks at this node's copy of the users and grants. Until the node has joined its cluster, the result is the default.
    pub fn with_rules<T: Default>(&self, look: impl FnOnce(&Rules) -> T) -> T {
        self.metadata
            .get()
            .map(|it| look(&it.state.read().rules))
            .unwrap_or_default()
    }
}

fn too_many(limit: u32, things: &str) -> ClusterError {
    ClusterError::Invalid(format!(
        "the cluster would have more than {limit} {things}; remove some"
    ))
}

//! The one place where rights are checked. A front has no other way to the broker's operations.
//!
//! A call is checked on the node that took it, before anything is passed to a leader elsewhere. `topics`, `records`,
//! `groups`, `transactions` and `cluster` say which right each operation needs.

mod cluster;
mod groups;
mod records;
mod topics;
mod transactions;

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_cluster::{ADMIN, User};
use millrace_metrics::METRICS;
use tokio::sync::watch;

pub use self::cluster::Contact;
pub use self::topics::Placement;
use crate::{Broker, Error, ErrorKind, Resource, Right};

/// No name that exists is longer, and an error does not repeat more of one.
const SHOWN_CHARACTERS: usize = 255;

#[derive(Clone)]
pub(crate) enum Identity {
    /// Has not logged in, and has to.
    Nobody,
    /// Need not log in.
    Anyone,
    Admin,
    /// Lasts for as long as the user has this password.
    User(Arc<User>),
}

/// What one caller may do on this node. Every call goes by the grants as they are at that moment.
#[derive(Clone)]
pub struct Access {
    pub(crate) broker: Arc<Broker>,
    pub(crate) identity: Identity,
}

impl Access {
    /// Missing for a caller who has not logged in.
    pub fn user(&self) -> Option<&str> {
        match &self.identity {
            Identity::Nobody | Identity::Anyone => None,
            Identity::Admin => Some(ADMIN),
            Identity::User(user) => Some(&user.name),
        }
    }

    /// Refuses a caller who has yet to log in, or whose login has ended.
    pub fn require_login(&self) -> Result<(), Error> {
        let message = match &self.identity {
            Identity::Nobody => "this node needs a login; give a user and its password".into(),
            Identity::User(user)
                if self
                    .broker
                    .cluster
                    .user(&user.name)
                    .is_none_or(|it| it != *user) =>
            {
                format!(
                    "user {:?} has been deleted, or has a new password; log in again",
                    user.name
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unauthenticated, message))
    }

    /// Refuses a caller who lacks a right. The cluster's name is empty.
    pub fn require(&self, right: Right, resource: Resource, name: &str) -> Result<(), Error> {
        if self.may(right, resource, name) {
            return Ok(());
        }
        let name = String::from_iter(name.chars().take(SHOWN_CHARACTERS));
        let thing = match resource {
            Resource::Topic => format!("topic {name:?}"),
            Resource::Group => format!("group {name:?}"),
            Resource::Transaction => format!("transactional id {name:?}"),
            Resource::Cluster | Resource::Unspecified => "the cluster".into(),
        };
        Err(self.denial(resource, &format!("the right to {right} {thing}")))
    }

    /// Tells when the caller's login ends, or when it loses a right that is added to the result.
    pub fn revocation(&self) -> Revocation {
        let is_revocable = matches!(self.identity, Identity::User(_));
        let mut changes = is_revocable
            .then(|| self.broker.cluster.watch_rules())
            .flatten();
        changes.iter_mut().for_each(watch::Receiver::mark_changed);
        Revocation {
            access: self.clone(),
            changes,
            needs: BTreeSet::new(),
        }
    }

    /// Whether the caller has a right. Unlike a refusal, a no is not counted as a denial.
    pub fn may(&self, right: Right, resource: Resource, name: &str) -> bool {
        self.passes(|user| self.broker.cluster.allows(user, resource, name, right))
    }

    /// `test` is given the name of a user whose grants decide.
    fn passes(&self, test: impl FnOnce(&str) -> bool) -> bool {
        match &self.identity {
            Identity::User(user) => self.require_login().is_ok() && test(&user.name),
            Identity::Nobody => false,
            Identity::Anyone | Identity::Admin => true,
        }
    }

    fn denial(&self, resource: Resource, lack: &str) -> Error {
        self.require_login().err().unwrap_or_else(|| {
            METRICS.denials.inc();
            let user = self.user().unwrap_or_default();
            let message = format!(
                "user {user:?} lacks {lack}; an administrator can give it with `millrace acl grant`"
            );
            tracing::debug!("{message}");
            Error::new(ErrorKind::Denied(resource), message)
        })
    }
}

/// Ends a stream whose caller may no longer have it.
pub struct Revocation {
    access: Access,
    changes: Option<watch::Receiver<()>>,
    needs: BTreeSet<(Right, Resource, String)>,
}

impl Revocation {
    /// Notes that the stream relies on a right.
    pub fn add(&mut self, right: Right, resource: Resource, name: &str) {
        if self.changes.is_some() {
            self.needs.insert((right, resource, name.into()));
        }
    }

    /// Resolves to the reason. It is safe to cancel.
    pub async fn happens(&mut self) -> Error {
        while let Some(changes) = &mut self.changes
            && changes.changed().await.is_ok()
        {
            let mut needs = self.needs.iter();
            let holds = needs.try_for_each(|(right, resource, name)| {
                self.access.require(*right, *resource, name)
            });
            if let Err(lack) = holds.and_then(|()| self.access.require_login()) {
                return lack;
            }
        }
        std::future::pending().await
    }
}

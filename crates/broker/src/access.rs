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
use std::net::IpAddr;
use std::sync::Arc;

use millrace_cluster::{ADMIN, ANONYMOUS, Principal, Rules, User};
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
    /// Came through a listener without logins, in a cluster that has them.
    Anonymous,
    Admin,
    /// Lasts for as long as the user has this password.
    User(Arc<User>),
}

/// What one caller may do on this node. Every call goes by the grants as they are at that moment.
#[derive(Clone)]
pub struct Access {
    pub(crate) broker: Arc<Broker>,
    pub(crate) identity: Identity,
    /// Where the connection comes from, for the grants that name a host.
    pub(crate) address: Option<IpAddr>,
}

impl Access {
    /// Missing for a caller who has yet to log in, and on a node without logins.
    pub fn user(&self) -> Option<&str> {
        match &self.identity {
            Identity::Nobody | Identity::Anyone => None,
            Identity::Anonymous => Some(ANONYMOUS),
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
        Err(self.lack(right, resource, name))
    }

    /// Refuses a caller who may not see a thing's settings. Whoever sees the thing does, unless a denial says otherwise.
    pub fn require_settings(&self, resource: Resource, name: &str) -> Result<(), Error> {
        self.require(Right::Describe, resource, name)?;
        match self.is_denied(Right::DescribeConfigs, resource, name) {
            true => Err(self.lack(Right::DescribeConfigs, resource, name)),
            false => Ok(()),
        }
    }

    /// Tells when the caller's login ends, or when it loses a right that is added to the result.
    pub fn revocation(&self) -> Revocation {
        let is_revocable = matches!(self.identity, Identity::User(_) | Identity::Anonymous);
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
        self.passes(|rules, who| rules.allows(who, resource, name, right))
    }

    fn is_denied(&self, right: Right, resource: Resource, name: &str) -> bool {
        !self.passes(|rules, who| !rules.denies(who, resource, name, right))
    }

    /// `test` is asked only about a caller whose grants decide.
    fn passes(&self, test: impl FnOnce(&Rules, Principal) -> bool) -> bool {
        let user = match &self.identity {
            Identity::Anyone | Identity::Admin => return true,
            Identity::Anonymous => ANONYMOUS,
            Identity::User(user) if self.require_login().is_ok() => &user.name,
            Identity::User(_) | Identity::Nobody => return false,
        };
        let who = Principal {
            user,
            address: self.address,
        };
        self.broker.cluster.with_rules(|rules| test(rules, who))
    }

    fn lack(&self, right: Right, resource: Resource, name: &str) -> Error {
        let shown = String::from_iter(name.chars().take(SHOWN_CHARACTERS));
        let thing = match resource {
            Resource::Topic => format!("topic {shown:?}"),
            Resource::Group => format!("group {shown:?}"),
            Resource::Transaction => format!("transactional id {shown:?}"),
            Resource::Cluster | Resource::Unspecified => "the cluster".into(),
        };
        let lack = format!("the right to {right} {thing}");
        if !self.is_denied(right, resource, name) {
            return self.denial(resource, &lack);
        }
        let remedy = "find the denial with `millrace acl list`, and lift it with `millrace acl revoke --deny`";
        self.refusal(resource, &format!("is denied {lack}"), remedy)
    }

    fn denial(&self, resource: Resource, lack: &str) -> Error {
        let remedy = "give it with `millrace acl grant`";
        self.refusal(resource, &format!("lacks {lack}"), remedy)
    }

    fn refusal(&self, resource: Resource, fault: &str, remedy: &str) -> Error {
        self.require_login().err().unwrap_or_else(|| {
            METRICS.denials.inc();
            let user = self.user().unwrap_or_default();
            let message = format!("user {user:?} {fault}; an administrator can {remedy}");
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

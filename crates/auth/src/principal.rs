//! Checks a caller's rights against the grants as they are at that moment.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use millrace_cluster::{ADMIN, ANONYMOUS, Requester, Resource, Right, Rules, User, Users};
use millrace_error::{Error, ErrorKind};
use millrace_metrics::METRICS;
use tokio::sync::watch;

/// No existing name is longer than this, so an error message cuts a name off here.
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
pub struct Principal {
    pub(crate) users: Arc<Users>,
    pub(crate) identity: Identity,
    /// Where the connection comes from, for the grants that name a host.
    pub(crate) address: Option<IpAddr>,
}

impl Principal {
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
            Identity::User(user) if self.users.user(&user.name).is_none_or(|it| it != *user) => {
                let name = &user.name;
                format!("user {name:?} has been deleted, or has a new password; log in again")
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

    /// Refuses a caller who may not see a resource's settings. Any right on the resource will do, short of a denial.
    pub fn require_settings(&self, resource: Resource, name: &str) -> Result<(), Error> {
        self.require(Right::Describe, resource, name)?;
        match self.is_denied(Right::DescribeConfigs, resource, name) {
            true => Err(self.lack(Right::DescribeConfigs, resource, name)),
            false => Ok(()),
        }
    }

    /// Watches for the end of the caller's login, and for the loss of any right given to [`Revocation::add`].
    pub fn revocation(&self) -> Revocation {
        let is_revocable = matches!(self.identity, Identity::User(_) | Identity::Anonymous);
        let mut changes = is_revocable.then(|| self.users.watch_rules()).flatten();
        changes.iter_mut().for_each(watch::Receiver::mark_changed);
        Revocation {
            principal: self.clone(),
            changes,
            needs: BTreeSet::new(),
        }
    }

    /// Whether the caller has a right. Unlike [`require`](Self::require), this counts no denial in the metrics.
    pub fn may(&self, right: Right, resource: Resource, name: &str) -> bool {
        self.passes(|rules, who| rules.allows(who, resource, name, right))
    }

    /// Whether the caller has any right on a resource, and so may know that the resource exists.
    pub fn sees(&self, resource: Resource, name: &str) -> bool {
        self.may(Right::Describe, resource, name)
    }

    /// The check that a reader repeats before each read. The check takes the topic's name.
    pub fn read_check(&self) -> Arc<impl Fn(&str) -> Result<(), Error> + use<>> {
        let principal = self.clone();
        Arc::new(move |topic: &str| principal.require(Right::Read, Resource::Topic, topic))
    }

    /// Whether a denial, and not merely the lack of a grant, withholds a right.
    pub fn is_denied(&self, right: Right, resource: Resource, name: &str) -> bool {
        !self.passes(|rules, who| !rules.denies(who, resource, name, right))
    }

    /// `test` is asked only about a caller whose grants decide.
    pub fn passes(&self, test: impl FnOnce(&Rules, Requester) -> bool) -> bool {
        let user = match &self.identity {
            Identity::Anyone | Identity::Admin => return true,
            Identity::Anonymous => ANONYMOUS,
            Identity::User(user) if self.require_login().is_ok() => &user.name,
            Identity::User(_) | Identity::Nobody => return false,
        };
        let address = self.address;
        self.users
            .with_rules(|rules| test(rules, Requester { user, address }))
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

    /// The error for a caller who lacks something, which `lack` names.
    pub fn denial(&self, resource: Resource, lack: &str) -> Error {
        let remedy = "give it with `millrace acl grant`";
        self.refusal(resource, &format!("lacks {lack}"), remedy)
    }

    fn refusal(&self, resource: Resource, fault: &str, remedy: &str) -> Error {
        self.require_login().err().unwrap_or_else(|| {
            METRICS.denials.inc();
            let user = self.user().unwrap_or_default();
            let message = format!("user {user:?} {fault}; an administrator can {remedy}");
            tracing::debug!("{message}");
            let kind = match resource {
                Resource::Topic => ErrorKind::TopicDenied,
                Resource::Group => ErrorKind::GroupDenied,
                Resource::Transaction => ErrorKind::TransactionDenied,
                Resource::Cluster | Resource::Unspecified => ErrorKind::ClusterDenied,
            };
            Error::new(kind, message)
        })
    }
}

/// Ends a stream whose caller has lost its login or a right that the stream needs.
pub struct Revocation {
    principal: Principal,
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

    /// Resolves to the reason for the revocation. Cancel-safe.
    pub async fn happens(&mut self) -> Error {
        while let Some(changes) = &mut self.changes
            && changes.changed().await.is_ok()
        {
            let mut needs = self.needs.iter();
            let holds = needs.try_for_each(|(right, resource, name)| {
                self.principal.require(*right, *resource, name)
            });
            if let Err(lack) = holds.and_then(|()| self.principal.require_login()) {
                return lack;
            }
        }
        std::future::pending().await
    }
}

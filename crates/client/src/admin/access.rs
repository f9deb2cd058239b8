//! Users and their rights.

use millrace_proto::v1;

use super::{Admin, Subject};
use crate::{Error, ErrorCode};

/// What a grant allows: three rights, and then the parts of them that Kafka's tools grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Right {
    /// To read a topic's records, to join a group and commit, or to look at the cluster.
    Read = 1,
    /// To write to a topic, or to run a transactional id's transactions.
    Write,
    /// Every right. On the cluster, that is on every topic, group and transactional id too.
    Administer,
    /// To see a thing, its settings and its offsets. The other rights on a topic or a group include this.
    Describe,
    /// To create a topic. On the cluster, of any name.
    Create,
    /// To delete or trim a topic, or to delete a group or its offsets.
    Delete,
    /// To change a topic's partitions and replicas, or the cluster's nodes, users and grants.
    Alter,
    /// The same as `Describe`. Denying it hides only the settings.
    DescribeConfigs,
    /// To change a topic's settings.
    AlterConfigs,
}

impl Right {
    /// Every right, with its name on the command line.
    pub const NAMED: &[(&str, Self)] = &[
        ("read", Self::Read),
        ("write", Self::Write),
        ("administer", Self::Administer),
        ("describe", Self::Describe),
        ("create", Self::Create),
        ("delete", Self::Delete),
        ("alter", Self::Alter),
        ("describe-configs", Self::DescribeConfigs),
        ("alter-configs", Self::AlterConfigs),
    ];
}

/// What a grant is on. The name `*` stands for all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Resource {
    /// The topic of this name.
    Topic(String),
    /// Every topic whose name begins with this.
    TopicPrefix(String),
    /// The group of this name.
    Group(String),
    /// Every group whose name begins with this.
    GroupPrefix(String),
    /// This transactional id.
    Transaction(String),
    /// Every transactional id that begins with this.
    TransactionPrefix(String),
    /// The cluster: its status, metrics, nodes, users and grants.
    Cluster,
}

/// One right of one user. Whatever no grant allows is denied, and so is whatever a grant denies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Grant {
    /// The user's name, or `*` for every user.
    pub user: String,
    /// What it allows, or with `deny` what it denies.
    pub right: Right,
    /// What it is on.
    pub resource: Resource,
    /// The grant takes the right away, whatever other grants allow.
    pub deny: bool,
    /// The grant holds only for clients at this IP address, or in this range.
    pub host: Option<String>,
}

impl Grant {
    /// A grant that allows the right. The cluster checks the grant when it is added.
    pub fn new(user: impl Into<String>, right: Right, resource: Resource) -> Self {
        Self {
            user: user.into(),
            right,
            resource,
            deny: false,
            host: None,
        }
    }

    /// Denies the right in place of allowing it. The rights that it includes stay, except with [`Right::Administer`].
    pub fn denied(self) -> Self {
        Self { deny: true, ..self }
    }

    /// Holds only for clients at an IP address, or in a range such as `10.0.0.0/24`. `*` stands for all, as by default.
    pub fn for_host(self, host: impl Into<String>) -> Self {
        Self {
            host: Some(host.into()).filter(|it| it != "*"),
            ..self
        }
    }

    fn for_node(self) -> Result<v1::Grant, Error> {
        // A node would take an empty host to mean every host.
        if self.host.as_deref() == Some("") {
            let message = "a grant's host is empty; give an IP address or a range";
            return Err(Error::refused(ErrorCode::InvalidRequest, message));
        }
        let (resource, name, prefix) = match self.resource {
            Resource::Topic(name) => (v1::Resource::Topic, name, false),
            Resource::TopicPrefix(name) => (v1::Resource::Topic, name, true),
            Resource::Group(name) => (v1::Resource::Group, name, false),
            Resource::GroupPrefix(name) => (v1::Resource::Group, name, true),
            Resource::Transaction(name) => (v1::Resource::Transaction, name, false),
            Resource::TransactionPrefix(name) => (v1::Resource::Transaction, name, true),
            Resource::Cluster => (v1::Resource::Cluster, String::new(), false),
        };
        let right = self.right as i32;
        let conditional = (self.deny || self.host.is_some()).then(|| v1::ConditionalRight {
            right,
            deny: self.deny,
            host: self.host.unwrap_or_default(),
        });
        Ok(v1::Grant {
            user: self.user,
            resource: resource.into(),
            name,
            prefix,
            right: conditional
                .as_ref()
                .map_or(right, |_| v1::Right::Unspecified.into()),
            conditional,
        })
    }

    fn from_node(grant: v1::Grant) -> Result<Self, Error> {
        let message = "a grant is of a kind that this release does not know; upgrade the client";
        let unknown = || Error::refused(ErrorCode::Other, message);
        let (right, deny, host) = match grant.conditional.clone() {
            Some(conditional) => (conditional.right, conditional.deny, conditional.host),
            None => (grant.right, false, String::new()),
        };
        let named = Right::NAMED.iter().find(|named| named.1 as i32 == right);
        let right = named.ok_or_else(unknown)?.1;
        let resource = match (grant.resource(), grant.prefix) {
            (v1::Resource::Topic, false) => Resource::Topic(grant.name),
            (v1::Resource::Topic, true) => Resource::TopicPrefix(grant.name),
            (v1::Resource::Group, false) => Resource::Group(grant.name),
            (v1::Resource::Group, true) => Resource::GroupPrefix(grant.name),
            (v1::Resource::Transaction, false) => Resource::Transaction(grant.name),
            (v1::Resource::Transaction, true) => Resource::TransactionPrefix(grant.name),
            (v1::Resource::Cluster, _) => Resource::Cluster,
            (v1::Resource::Unspecified, _) => return Err(unknown()),
        };
        Ok(Self {
            deny,
            host: Some(host).filter(|host| !host.is_empty()),
            ..Self::new(grant.user, right, resource)
        })
    }
}

impl Admin {
    /// Creates a user, who has no rights. A password is one line of at least 8 characters.
    ///
    /// With `replace`, a user of that name gets this password, keeps its grants, and is logged out.
    pub async fn create_user(
        &self,
        name: &str,
        password: &str,
        replace: bool,
    ) -> Result<(), Error> {
        let change = self.change(Subject::Cluster, |node, in_doubt| async move {
            self.pool.security.check_password_route(&node.address)?;
            let request = v1::CreateUserRequest {
                name: name.into(),
                password: password.into(),
                replace,
            };
            // The user may be this call's or another caller's, whose password a replacement would take away.
            node.answer(node.access().create_user(request).await)
                .map_err(|error| match error.code() {
                    ErrorCode::UserExists if in_doubt => {
                        error.context("an earlier attempt may have created it")
                    }
                    _ => error,
                })
        });
        change.await.map(drop)
    }

    /// Every user's name, in order, without `admin`.
    pub async fn list_users(&self) -> Result<Vec<String>, Error> {
        let listed = self.pool.ask(|node| async move {
            node.answer(node.access().list_users(v1::ListUsersRequest {}).await)
        });
        Ok(listed.await?.users.into_iter().map(|it| it.name).collect())
    }

    /// Deletes a user and its grants, and ends its connections.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        let change = self.change(Subject::Cluster, |node, in_doubt| async move {
            let request = v1::DeleteUserRequest { name: name.into() };
            match node.answer(node.access().delete_user(request).await) {
                Err(error) if in_doubt && error.code() == ErrorCode::UserNotFound => Ok(()),
                answer => answer.map(drop),
            }
        });
        change.await
    }

    /// Adds grants, all or none. A grant that exists already is no error, and its user need not exist yet.
    pub async fn grant(&self, grants: impl IntoIterator<Item = Grant>) -> Result<(), Error> {
        let grants: Result<_, _> = grants.into_iter().map(Grant::for_node).collect();
        let request = &v1::AddGrantsRequest { grants: grants? };
        let change = self.change(Subject::Cluster, |node, _| async move {
            node.answer(node.access().add_grants(request.clone()).await)
        });
        change.await.map(drop)
    }

    /// The grants that name `user`, or all, in order of user and name. Those that deny are among them.
    pub async fn list_grants(&self, user: Option<&str>) -> Result<Vec<Grant>, Error> {
        let listed = self.pool.ask(|node| async move {
            let request = v1::ListGrantsRequest {
                user: user.unwrap_or_default().into(),
                page_token: None,
            };
            node.answer(node.access().list_grants(request).await)
        });
        let grants = listed.await?.grants;
        grants.into_iter().map(Grant::from_node).collect()
    }

    /// Removes grants, and ends the streams that relied on them. If one does not exist, none is removed.
    pub async fn revoke(&self, grants: impl IntoIterator<Item = Grant>) -> Result<(), Error> {
        let grants: Result<_, _> = grants.into_iter().map(Grant::for_node).collect();
        let request = &v1::RemoveGrantsRequest { grants: grants? };
        let change = self.change(Subject::Cluster, |node, in_doubt| async move {
            match node.answer(node.access().remove_grants(request.clone()).await) {
                Err(error) if in_doubt && error.code() == ErrorCode::GrantNotFound => {
                    let message = "a grant does not exist, but an earlier attempt may have revoked them all; see `millrace acl list`";
                    Err(Error::refused(error.code(), message))
                }
                answer => answer.map(drop),
            }
        });
        change.await
    }
}

//! Users, their grants, and what those allow. No I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use millrace_security::{Hash, Verifier};

use crate::wire::{ScramRecord, UserRecord};
use crate::{ClusterError, Grant, Resource, Right, check_name};

/// The user that a node's own settings define. It is not in the metadata, so it can log in whatever state that is in.
pub const ADMIN: &str = "admin";
/// Stands for every user, or every name.
const ALL: &str = "*";
const MAX_USER_BYTES: usize = 128;
const MAX_NAME_BYTES: usize = 255;

/// A user, as of one password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// Its name.
    pub name: String,
    /// For SCRAM-SHA-256, and for a password that is sent. Its salt is new with each password.
    pub sha256: Verifier,
    /// For SCRAM-SHA-512.
    pub sha512: Verifier,
}

impl User {
    /// It takes milliseconds.
    pub fn new(name: String, password: &str) -> Self {
        let [sha256, sha512] =
            [Hash::Sha256, Hash::Sha512].map(|hash| Verifier::new(hash, password.as_bytes()));
        Self {
            name,
            sha256,
            sha512,
        }
    }

    pub(crate) fn from_record(name: String, record: UserRecord) -> Self {
        let verifier = |hash, record: Option<ScramRecord>| {
            let ScramRecord {
                salt,
                iterations,
                stored_key,
                server_key,
            } = record.unwrap_or_default();
            Verifier {
                hash,
                salt,
                iterations,
                stored_key,
                server_key,
            }
        };
        Self {
            name,
            sha256: verifier(Hash::Sha256, record.sha256),
            sha512: verifier(Hash::Sha512, record.sha512),
        }
    }

    pub(crate) fn record(&self) -> UserRecord {
        let [sha256, sha512] = [&self.sha256, &self.sha512].map(|verifier| {
            let Verifier {
                salt,
                iterations,
                stored_key,
                server_key,
                ..
            } = verifier.clone();
            Some(ScramRecord {
                salt,
                iterations,
                stored_key,
                server_key,
            })
        });
        UserRecord { sha256, sha512 }
    }
}

pub fn check_user(name: &str) -> Result<(), ClusterError> {
    let is_fit = |it: char| it.is_ascii_alphanumeric() || "._@-".contains(it);
    Err(ClusterError::Invalid(match name {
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

impl Grant {
    /// Refuses one that could never allow anything.
    pub fn check(&self) -> Result<(), ClusterError> {
        if self.user != ALL {
            check_user(&self.user)?;
        }
        let is_label = (1..=MAX_NAME_BYTES).contains(&self.name.len())
            && !self.name.contains(char::is_control);
        let fault = match (self.resource(), self.right()) {
            (Resource::Unspecified, _) | (_, Right::Unspecified) => {
                "a grant needs a right, on a topic, a group, a transactional id or the cluster"
            }
            (Resource::Cluster, _) if self.prefix || !self.name.is_empty() => {
                "the cluster has no name; leave that out"
            }
            (Resource::Cluster, _) => return Ok(()),
            (Resource::Group, Right::Write | Right::Create | Right::Alter) => {
                "a group has no such right; `read` lets a user join it and commit"
            }
            (Resource::Transaction, right)
                if ![Right::Write, Right::Describe, Right::Administer].contains(&right) =>
            {
                "a transactional id has no such right; `write` lets a user run its transactions"
            }
            _ if self.prefix && self.name.ends_with(ALL) => {
                "a prefix is plain text; leave the * out"
            }
            _ if self.name == ALL => return Ok(()),
            (Resource::Topic, _) if self.name.ends_with(ALL) => {
                "only a whole name can be *; leave it out, and grant a prefix"
            }
            (Resource::Topic, _) => return check_name(&self.name),
            _ if is_label => return Ok(()),
            (Resource::Transaction, _) => {
                "that is not a transactional id; use 1 to 255 bytes without control characters"
            }
            _ => "that is not a group's name; use 1 to 255 bytes without control characters",
        };
        Err(ClusterError::Invalid(fault.into()))
    }

    fn gives(&self, resource: Resource, needed: Right) -> bool {
        self.resource() == resource
            && match (self.right(), needed) {
                (Right::Administer, _) => true,
                (Right::Unspecified, _) => false,
                // Producers are granted these, and the cluster's description names every topic.
                (Right::Write | Right::Create, Right::Describe) => resource != Resource::Cluster,
                (held, needed) => held == needed || needed == Right::Describe,
            }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self
                .as_str_name()
                .trim_start_matches("RIGHT_")
                .to_lowercase()
                .replace('_', "-"),
        )
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    pub users: BTreeMap<String, Arc<User>>,
    /// By user and name, so that a check costs the same however many there are.
    grants: BTreeMap<String, BTreeMap<String, BTreeSet<Grant>>>,
    count: usize,
}

impl Rules {
    pub fn grant_count(&self) -> usize {
        self.count
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values().flat_map(BTreeMap::values).flatten()
    }

    pub fn grants_of(&self, user: &str) -> impl Iterator<Item = &Grant> {
        self.grants
            .get(user)
            .into_iter()
            .flat_map(BTreeMap::values)
            .flatten()
    }

    pub fn has(&self, grant: &Grant) -> bool {
        self.named(&grant.user, &grant.name).any(|it| it == grant)
    }

    pub fn add(&mut self, grant: Grant) {
        let by_name = self.grants.entry(grant.user.clone()).or_default();
        self.count += usize::from(by_name.entry(grant.name.clone()).or_default().insert(grant));
    }

    pub fn remove(&mut self, grant: &Grant) {
        let Some(by_name) = self.grants.get_mut(&grant.user) else {
            return;
        };
        let named = by_name.entry(grant.name.clone()).or_default();
        self.count -= usize::from(named.remove(grant));
        if named.is_empty() {
            by_name.remove(&grant.name);
        }
        if by_name.is_empty() {
            self.grants.remove(&grant.user);
        }
    }

    /// Whether a user may do something. The cluster's name is empty.
    pub fn allows(&self, user: &str, resource: Resource, name: &str, right: Right) -> bool {
        [user, ALL]
            .into_iter()
            .filter(|&it| self.grants.contains_key(it))
            .any(|user| {
                let gives = |grant: &Grant| grant.gives(resource, right);
                let mut prefixes =
                    (1..name.len().min(MAX_NAME_BYTES + 1)).filter_map(|end| name.get(..end));
                let on_cluster = match (resource, right) {
                    (Resource::Topic, Right::Create) => Right::Create,
                    _ => Right::Administer,
                };
                self.named(user, name)
                    .chain(self.named(user, ALL))
                    .any(gives)
                    || self
                        .named(user, "")
                        .any(|it| it.gives(Resource::Cluster, on_cluster))
                    || prefixes
                        .any(|prefix| self.named(user, prefix).any(|it| it.prefix && gives(it)))
            })
    }

    /// Whether a user may write to any topic at all.
    pub fn allows_some_write(&self, user: &str) -> bool {
        let gives = |it: &Grant| {
            it.gives(Resource::Topic, Right::Write) || it.gives(Resource::Cluster, Right::Write)
        };
        self.grants_of(user).chain(self.grants_of(ALL)).any(gives)
    }

    fn named(&self, user: &str, name: &str) -> impl Iterator<Item = &Grant> {
        self.grants
            .get(user)
            .and_then(|it| it.get(name))
            .into_iter()
            .flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::Resource::{Cluster, Group, Topic, Transaction};
    use super::Right::{Administer, Alter, Create, Delete, Describe, Read, Write};
    use super::*;

    /// A name that ends in `+` is a prefix.
    fn grant(user: &str, right: Right, resource: Resource, name: &str) -> Grant {
        Grant {
            user: user.into(),
            resource: resource.into(),
            name: name.trim_end_matches('+').into(),
            prefix: name.ends_with('+'),
            right: right.into(),
        }
    }

    #[test]
    fn a_grant_allows_what_it_says_and_no_more() {
        for (held, needed, is_allowed) in [
            (("ann", Read, Topic, "log"), (Read, Topic, "log"), true),
            (("ann", Read, Topic, "log"), (Describe, Topic, "log"), true),
            (("ann", Read, Topic, "log"), (Write, Topic, "log"), false),
            (("ann", Read, Topic, "log"), (Read, Topic, "logs"), false),
            (("ann", Read, Topic, "log"), (Read, Topic, "*"), false),
            (("ann", Read, Topic, "log"), (Read, Group, "log"), false),
            (("bob", Read, Topic, "log"), (Read, Topic, "log"), false),
            (("*", Read, Topic, "log"), (Read, Topic, "log"), true),
            (("ann", Read, Topic, "*"), (Read, Topic, "log"), true),
            (("ann", Read, Topic, "*"), (Describe, Cluster, ""), false),
            (("ann", Read, Topic, "log+"), (Read, Topic, "log"), true),
            (("ann", Read, Topic, "log+"), (Read, Topic, "logs"), true),
            (("ann", Read, Topic, "log+"), (Read, Topic, "lo"), false),
            (("ann", Read, Group, "é+"), (Read, Group, "été"), true),
            (("ann", Create, Topic, "log"), (Delete, Topic, "log"), false),
            (
                ("ann", Administer, Topic, "log"),
                (Read, Topic, "log"),
                true,
            ),
            (("ann", Administer, Topic, "*"), (Alter, Cluster, ""), false),
            (("ann", Read, Cluster, ""), (Describe, Cluster, ""), true),
            (("ann", Read, Cluster, ""), (Describe, Topic, "log"), false),
            (("ann", Write, Cluster, ""), (Describe, Cluster, ""), false),
            (("ann", Write, Cluster, ""), (Write, Topic, "log"), false),
            (("ann", Create, Cluster, ""), (Create, Topic, "log"), true),
            (("ann", Administer, Cluster, ""), (Delete, Group, "g"), true),
        ] {
            let (mut rules, given) = (Rules::default(), grant(held.0, held.1, held.2, held.3));
            given.check().unwrap();
            rules.add(given.clone());
            assert_eq!(
                rules.allows("ann", needed.1, needed.2, needed.0),
                is_allowed,
                "{held:?} {needed:?}"
            );
            rules.remove(&given);
            assert_eq!(rules, Rules::default());
        }
    }

    #[test]
    fn a_grant_that_could_allow_nothing_is_refused() {
        for (given, words) in [
            (grant("admin", Read, Topic, "log"), "every right"),
            (grant("a b", Read, Topic, "log"), "not a user's name"),
            (grant("ann", Read, Topic, "log*"), "grant a prefix"),
            (grant("ann", Read, Group, "log*+"), "plain text"),
            (grant("ann", Read, Group, "+"), "not a group's name"),
            (grant("ann", Write, Group, "g"), "no such right"),
            (grant("ann", Read, Transaction, "t"), "no such right"),
            (grant("ann", Read, Cluster, "c"), "no name"),
            (
                Grant {
                    right: 99,
                    ..grant("ann", Read, Topic, "log")
                },
                "needs a right",
            ),
        ] {
            let fault = given.check().unwrap_err().to_string();
            assert!(fault.contains(words), "{fault}");
        }
    }
}

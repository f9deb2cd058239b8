//! Grants, and what they allow and deny. No I/O and no clock.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use millrace_error::Error;
use millrace_security::Verifier;

use crate::user::check_user;
use crate::{Grant, Resource, Right, User, check_name};

/// Stands for every user, or every name.
const ALL: &str = "*";
const MAX_NAME_BYTES: usize = 255;

/// Whose grants decide a call.
#[derive(Clone, Copy, Debug)]
pub struct Requester<'a> {
    /// The user's name.
    pub user: &'a str,
    /// The client's address, with IPv4 not mapped to IPv6.
    pub address: Option<IpAddr>,
}

/// The addresses that a grant's host stands for. No client has an IPv4 address in IPv6's form.
fn network(host: &str) -> Option<IpNet> {
    let one = || host.parse::<IpAddr>().ok().map(IpNet::from);
    let network = host.parse().ok().or_else(one)?;
    (network.addr().to_canonical() == network.addr()).then_some(network)
}

impl Grant {
    /// Refuses a grant that could never apply.
    pub fn check(&self) -> Result<(), Error> {
        if self.user != ALL {
            check_user(&self.user)?;
        }
        let is_label = (1..=MAX_NAME_BYTES).contains(&self.name.len())
            && !self.name.contains(char::is_control);
        let fault = match (self.resource(), self.right()) {
            (Resource::Unspecified, _) | (_, Right::Unspecified) => {
                "a grant needs a right, on a topic, a group, a transactional id or the cluster"
            }
            _ if !self.host.is_empty() && network(&self.host).is_none() => {
                "a host is a client's IP address or a range, and not a name; write it as 10.0.0.7 or 10.0.0.0/24"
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
        Err(Error::invalid(fault))
    }

    /// Whether the grant denies or names a host, which level 4 brought.
    pub fn is_conditional(&self) -> bool {
        self.deny || !self.host.is_empty()
    }

    /// A client whose address is unknown gets no right that depends on it.
    fn holds_at(&self, address: Option<IpAddr>) -> bool {
        let is_inside = |address| network(&self.host).is_some_and(|it| it.contains(&address));
        self.host.is_empty() || address.map_or(self.deny, is_inside)
    }

    /// A denial takes only the right that it names, and none that the right includes.
    fn takes(&self, needed: Right) -> bool {
        self.deny
            && match (self.resource(), self.right()) {
                (_, Right::Administer) => true,
                // On the cluster these are two names for one right.
                (Resource::Cluster, Right::Read) => matches!(needed, Right::Read | Right::Describe),
                (_, denied) => denied == needed,
            }
    }

    fn gives(&self, needed: Right) -> bool {
        !self.deny
            && match (self.right(), needed) {
                (Right::Administer, _) => true,
                (Right::Unspecified, _) => false,
                // Producers are granted these, and the cluster's description names every topic.
                (Right::Write | Right::Create, Right::Describe) => {
                    self.resource() != Resource::Cluster
                }
                (Right::AlterConfigs, Right::DescribeConfigs) => true,
                (held, needed) => held == needed || needed == Right::Describe,
            }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.as_str_name().trim_start_matches("RIGHT_");
        f.write_str(&name.to_lowercase().replace('_', "-"))
    }
}

/// The users and the grants.
#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    pub(crate) users: BTreeMap<String, Arc<User>>,
    /// By user and name, so that a check costs the same however many there are.
    grants: BTreeMap<String, BTreeMap<String, BTreeSet<Grant>>>,
    count: usize,
    /// How many of each user's grants deny, where any does. Without those, a check ends at the first grant that allows.
    denial_counts: BTreeMap<String, usize>,
}

impl Rules {
    /// Every user's credentials.
    pub fn credentials(&self) -> impl Iterator<Item = &Verifier> {
        self.users.values().flat_map(|user| &user.credentials)
    }

    pub(crate) fn grant_count(&self) -> usize {
        self.count
    }

    pub(crate) fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.values().flat_map(BTreeMap::values).flatten()
    }

    pub(crate) fn grants_of(&self, user: &str) -> impl Iterator<Item = &Grant> {
        let by_name = self.grants.get(user).into_iter();
        by_name.flat_map(BTreeMap::values).flatten()
    }

    pub(crate) fn has(&self, grant: &Grant) -> bool {
        self.named(&grant.user, &grant.name).any(|it| it == grant)
    }

    pub(crate) fn add(&mut self, grant: Grant) {
        let by_name = self.grants.entry(grant.user.clone()).or_default();
        let denied_user = grant.deny.then(|| grant.user.clone());
        if by_name.entry(grant.name.clone()).or_default().insert(grant) {
            self.count += 1;
            if let Some(user) = denied_user {
                *self.denial_counts.entry(user).or_default() += 1;
            }
        }
    }

    pub(crate) fn remove(&mut self, grant: &Grant) {
        let Some(by_name) = self.grants.get_mut(&grant.user) else {
            return;
        };
        let named = by_name.entry(grant.name.clone()).or_default();
        if named.remove(grant) {
            self.count -= 1;
            let denials = self.denial_counts.get_mut(&grant.user);
            match denials.filter(|_| grant.deny) {
                Some(1) => _ = self.denial_counts.remove(&grant.user),
                Some(count) => *count -= 1,
                None => {}
            }
        }
        if named.is_empty() {
            by_name.remove(&grant.name);
        }
        if by_name.is_empty() {
            self.grants.remove(&grant.user);
        }
    }

    /// Whether a user may do something. The cluster's name is empty.
    pub fn allows(&self, who: Requester, resource: Resource, name: &str, right: Right) -> bool {
        let on_cluster =
            |right| resource != Resource::Cluster && self.allows(who, Resource::Cluster, "", right);
        // Kafka asks about the topic only if the cluster does not give this right.
        let creates_topic = (resource, right) == (Resource::Topic, Right::Create);
        if creates_topic && on_cluster(Right::Create) {
            return true;
        }
        let giving = || self.covering(who, resource, name, |it| it.gives(right));
        let is_given = !creates_topic && on_cluster(Right::Administer) || giving().next().is_some();
        is_given && !self.denies(who, resource, name, right)
    }

    fn has_denials(&self, who: Requester) -> bool {
        self.denial_counts.contains_key(who.user) || self.denial_counts.contains_key(ALL)
    }

    /// Whether a denial takes a right from a user.
    pub fn denies(&self, who: Requester, resource: Resource, name: &str, right: Right) -> bool {
        let denials = || self.covering(who, resource, name, |it| it.takes(right));
        self.has_denials(who) && denials().next().is_some()
    }

    /// Whether a denial takes a right on a topic whose name begins with `prefix`, other than one that covers them all.
    pub fn denies_under(&self, who: Requester, prefix: &str, right: Right) -> bool {
        let takes = |it: &Grant| it.name.starts_with(prefix) && it.takes(right);
        self.has_denials(who) && self.held(who, Resource::Topic).any(takes)
    }

    /// Whether a user may write to any topic at all: whether some grant gives more than the denials take.
    pub fn allows_some_write(&self, who: Requester) -> bool {
        let is_void = |grant: &Grant| {
            let mut denials = self.covering(who, Resource::Topic, &grant.name, |it| {
                it.takes(Right::Write)
            });
            // A denial of one name leaves the other names of a prefix.
            denials.any(|denial| !grant.prefix || denial.prefix || denial.name == ALL)
        };
        self.allows(who, Resource::Cluster, "", Right::Write)
            || self.allows(who, Resource::Topic, ALL, Right::Write)
            || self
                .held(who, Resource::Topic)
                .any(|it| it.gives(Right::Write) && !is_void(it))
    }

    /// The grants that hold for a user on one kind of thing.
    fn held(&self, who: Requester, resource: Resource) -> impl Iterator<Item = &Grant> {
        let all = self.grants_of(who.user).chain(self.grants_of(ALL));
        all.filter(move |it| it.resource() == resource && it.holds_at(who.address))
    }

    /// The grants that hold for a user on one thing, and that pass `is_wanted`. Only their hosts are parsed.
    fn covering(
        &self,
        who: Requester,
        resource: Resource,
        name: &str,
        is_wanted: impl Fn(&Grant) -> bool,
    ) -> impl Iterator<Item = &Grant> {
        let holders = [who.user, ALL]
            .into_iter()
            .filter(|&it| self.grants.contains_key(it));
        let all = holders.flat_map(move |user| {
            let prefixes =
                (1..name.len().min(MAX_NAME_BYTES + 1)).filter_map(|end| name.get(..end));
            let on_prefixes = prefixes.flat_map(move |prefix| self.named(user, prefix));
            let on_whole_name = self.named(user, name).chain(self.named(user, ALL));
            on_whole_name.chain(on_prefixes.filter(|it| it.prefix))
        });
        all.filter(move |it| it.resource() == resource && is_wanted(it) && it.holds_at(who.address))
    }

    fn named(&self, user: &str, name: &str) -> impl Iterator<Item = &Grant> {
        let named = self.grants.get(user).and_then(|it| it.get(name));
        named.into_iter().flatten()
    }
}

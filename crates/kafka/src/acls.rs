//! Grants, as Kafka's ACLs.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError::{InvalidRequest, SecurityDisabled};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use millrace_broker::{Error, Grant, Resource, Right};

use crate::call::Call;
use crate::codes::{Refused, fields, text};
use crate::fault::Fault;

/// In a filter, for any of the codes below.
const ANY: i8 = 1;
const RESOURCES: [(i8, Resource); 4] = [
    (2, Resource::Topic),
    (3, Resource::Group),
    (4, Resource::Cluster),
    (5, Resource::Transaction),
];
const OPERATIONS: [(i8, Right); 9] = [
    (2, Right::Administer),
    (3, Right::Read),
    (4, Right::Write),
    (5, Right::Create),
    (6, Right::Delete),
    (7, Right::Alter),
    (8, Right::Describe),
    (10, Right::DescribeConfigs),
    (11, Right::AlterConfigs),
];
/// Kafka's name for writing on the cluster.
const IDEMPOTENT_WRITE: i8 = 12;
/// What Kafka's brokers do to each other, which is as much as administering the cluster.
const CLUSTER_ACTION: i8 = 9;
/// The highest codes that Kafka has for a kind of resource and for an operation.
const LAST_RESOURCE: i8 = 7;
const LAST_OPERATION: i8 = 15;
/// Beyond this many entries, an ACL that several filters match is listed for the first filter alone.
const MAX_REPEATED_MATCHES: usize = 10_000;
/// Kinds of pattern. A filter with `MATCH` finds every ACL that applies to its name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const DENY: i8 = 2;
const ALLOW: i8 = 3;
const CLUSTER_NAME: &str = "kafka-cluster";
const PRINCIPAL: &str = "User:";
const ALL: &str = "*";

/// A grant in Kafka's terms.
struct Acl<'a> {
    user: &'a str,
    resource: i8,
    name: &'a str,
    pattern: i8,
    operation: i8,
    permission: i8,
    host: &'a str,
}

impl<'a> Acl<'a> {
    fn of(grant: &'a Grant) -> Self {
        let name = grant.name.as_str();
        let host = grant.host.as_str();
        let is_cluster = grant.resource() == Resource::Cluster;
        let resource = RESOURCES.iter().find(|it| it.1 == grant.resource());
        let operation = OPERATIONS.iter().find(|it| it.1 == grant.right());
        Self {
            user: &grant.user,
            resource: resource.map_or(0, |it| it.0),
            name: if is_cluster { CLUSTER_NAME } else { name },
            pattern: if grant.prefix { PREFIXED } else { LITERAL },
            permission: if grant.deny { DENY } else { ALLOW },
            host: if host.is_empty() { ALL } else { host },
            operation: match grant.right() {
                Right::Write if is_cluster => IDEMPOTENT_WRITE,
                _ => operation.map_or(0, |it| it.0),
            },
        }
    }

    fn principal(&self) -> String {
        format!("{PRINCIPAL}{}", self.user)
    }

    fn matches(&self, filter: &DeleteAclsFilter) -> bool {
        let fits = |wanted, own| wanted == ANY || wanted == own;
        let is_named = |name: &str| match (filter.pattern_type_filter, self.pattern) {
            (MATCH, PREFIXED) => name.starts_with(self.name),
            (MATCH, _) => name == self.name || self.name == ALL,
            _ => name == self.name,
        };
        let principal = filter.principal_filter.as_deref();
        let host = filter.host_filter.as_deref();
        fits(filter.resource_type_filter, self.resource)
            && fits(filter.operation, self.operation)
            && fits(filter.permission_type, self.permission)
            && (fits(filter.pattern_type_filter, self.pattern)
                || filter.pattern_type_filter == MATCH)
            && filter.resource_name_filter.as_deref().is_none_or(is_named)
            && principal.is_none_or(|it| it.strip_prefix(PRINCIPAL) == Some(self.user))
            && host.is_none_or(|it| it == self.host)
    }
}

fn right_of(operation: i8, resource: Resource) -> Option<Right> {
    let known = OPERATIONS.iter().find(|it| it.0 == operation);
    match (operation, resource) {
        (IDEMPOTENT_WRITE, Resource::Cluster) => Some(Right::Write),
        _ => known.map(|it| it.1),
    }
}

fn grant(asked: &AclCreation) -> Result<Grant, Error> {
    let resource = RESOURCES.iter().find(|it| it.0 == asked.resource_type);
    let resource = resource.map_or(Resource::Unspecified, |it| it.1);
    let is_cluster = resource == Resource::Cluster;
    let user = asked.principal.strip_prefix(PRINCIPAL);
    let fault = match (right_of(asked.operation, resource), user) {
        _ if !matches!(asked.resource_pattern_type, LITERAL | PREFIXED) => {
            "an ACL's pattern must be literal or prefixed"
        }
        _ if !matches!(asked.permission_type, DENY | ALLOW) => "an ACL must allow or deny",
        _ if asked.host.is_empty() => "an ACL needs a host; write * for all",
        _ if resource == Resource::Unspecified => {
            "ACLs are on topics, groups, transactional ids and the cluster alone"
        }
        _ if is_cluster && asked.resource_name.as_str() != CLUSTER_NAME => {
            "the cluster's name is kafka-cluster"
        }
        (None, _) => "there is no such operation on that; see docs/security.md",
        (_, None) => "write the principal as User:NAME",
        (Some(right), Some(user)) => {
            let host = asked.host.as_str();
            let grant = Grant {
                user: user.into(),
                resource: resource.into(),
                name: if is_cluster { "" } else { &asked.resource_name }.into(),
                prefix: asked.resource_pattern_type == PREFIXED,
                right: right.into(),
                deny: asked.permission_type == DENY,
                host: if host == ALL { "" } else { host }.into(),
            };
            return grant.check().map(|()| grant);
        }
    };
    Err(Error::invalid(fault))
}

fn check_filter(filter: &DeleteAclsFilter) -> Result<(), Refused> {
    let is_known = (ANY..=LAST_RESOURCE).contains(&filter.resource_type_filter)
        && (ANY..=PREFIXED).contains(&filter.pattern_type_filter)
        && (ANY..=LAST_OPERATION).contains(&filter.operation)
        && (ANY..=ALLOW).contains(&filter.permission_type);
    let message = "the filter has an unknown type, pattern, operation or permission";
    is_known
        .then_some(())
        .ok_or_else(|| Refused::new(InvalidRequest, message))
}

fn refuse(error: Error) -> Refused {
    Refused::of_admin(error, InvalidRequest)
}

/// What the caller may do with a resource, as a bit for each of Kafka's operations. The cluster's name is empty.
pub fn authorized_operations(call: &Call, is_wanted: bool, resource: Resource, name: &str) -> i32 {
    if !is_wanted {
        return i32::MIN;
    }
    if !call.access.may(Right::Describe, resource, name) {
        return 0;
    }
    let is_authorized = |&operation: &i8| {
        let right = match operation {
            CLUSTER_ACTION if resource == Resource::Cluster => Some(Right::Administer),
            _ => right_of(operation, resource).filter(|&it| applies(it, operation, resource)),
        };
        right.is_some_and(|right| call.access.may(right, resource, name))
    };
    let operations = (ANY..=LAST_OPERATION).filter(is_authorized);
    operations.map(|operation| 1 << operation).sum()
}

/// Without logins an ACL would restrict nobody, so no ACL is stored or listed.
fn require_acls(call: &Call, right: Right) -> Result<(), Refused> {
    if !call.client.front.broker.authenticator.needs_login() {
        let message = "this node lets everybody do everything; see docs/security.md";
        return Err(Refused::new(SecurityDisabled, message));
    }
    call.require(right, Resource::Cluster, "")
}

pub async fn create_acls(
    call: &Call,
    request: CreateAclsRequest,
) -> Result<CreateAclsResponse, Fault> {
    let grants = request.creations.iter().map(grant);
    let grants = Vec::from_iter(grants.map(|grant| grant.map_err(refuse)));
    let added = async {
        require_acls(call, Right::Alter)?;
        // The allowing half of a request without its denying half would allow too much.
        let outcomes = request.creations.iter().zip(&grants);
        let mut denials = outcomes.filter(|(asked, _)| asked.permission_type == DENY);
        denials.try_for_each(|(_, denial)| denial.clone().map(drop))?;
        let sound = Vec::from_iter(grants.iter().flatten().cloned());
        match sound.is_empty() {
            true => Ok(()),
            false => call.access.users().add_grants(sound).await.map_err(refuse),
        }
    };
    let added = added.await;
    let results = grants.into_iter().map(|grant| {
        let (code, message) = fields(&added.clone().and(grant));
        AclCreationResult::default()
            .with_error_code(code)
            .with_error_message(message)
    });
    Ok(CreateAclsResponse::default().with_results(results.collect()))
}

pub async fn describe_acls(
    call: &Call,
    request: DescribeAclsRequest,
) -> Result<DescribeAclsResponse, Fault> {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let grants = match require_acls(call, Right::Describe) {
        Ok(()) => call.access.users().grants().await.map_err(refuse),
        Err(refused) => Err(refused),
    };
    let mut by_pattern = BTreeMap::<_, Vec<_>>::new();
    let acls = grants.iter().flatten().map(Acl::of);
    for acl in acls.filter(|it| it.matches(&filter)) {
        let entry = AclDescription::default()
            .with_principal(text(acl.principal()))
            .with_host(text(acl.host))
            .with_operation(acl.operation)
            .with_permission_type(acl.permission);
        let pattern = (acl.resource, acl.name, acl.pattern);
        by_pattern.entry(pattern).or_default().push(entry);
    }
    let patterns = by_pattern.into_iter();
    let resources = patterns.map(|((resource, name, pattern), acls)| {
        DescribeAclsResource::default()
            .with_resource_type(resource)
            .with_resource_name(text(name))
            .with_pattern_type(pattern)
            .with_acls(acls)
    });
    let (code, message) = fields(&grants);
    Ok(DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect()))
}

pub async fn delete_acls(
    call: &Call,
    request: DeleteAclsRequest,
) -> Result<DeleteAclsResponse, Fault> {
    let checks = Vec::from_iter(request.filters.iter().map(check_filter));
    let mut matched = vec![Vec::new(); request.filters.len()];
    let removed = async {
        require_acls(call, Right::Alter)?;
        let mut doomed = BTreeSet::new();
        let mut repeats = 0..MAX_REPEATED_MATCHES;
        for grant in call.access.users().grants().await.map_err(refuse)? {
            let acl = Acl::of(&grant);
            let mut is_matched = false;
            for (filter, matches) in request.filters.iter().zip(&mut matched) {
                if acl.matches(filter) && (!is_matched || repeats.next().is_some()) {
                    matches.push(deleted(&acl));
                    is_matched = true;
                }
            }
            doomed.extend(is_matched.then_some(grant));
            tokio::task::consume_budget().await;
        }
        let removed = call.access.users().remove_grants(Vec::from_iter(doomed));
        removed.await.map_err(refuse)
    };
    let removed = removed.await;
    let results = matched.into_iter().zip(checks).map(|(acls, check)| {
        let (code, message) = fields(&removed.clone().and(check));
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(if code == 0 { acls } else { Vec::new() })
    });
    Ok(DeleteAclsResponse::default().with_filter_results(results.collect()))
}

/// Whether Kafka defines `operation`, which stands for `right`, on this kind of resource.
fn applies(right: Right, operation: i8, resource: Resource) -> bool {
    match (resource, right) {
        (_, Right::Administer) => false,
        (Resource::Group, Right::Write | Right::Create | Right::Alter) => false,
        (Resource::Cluster, Right::Read | Right::Delete) => false,
        (Resource::Cluster, Right::Write) => operation == IDEMPOTENT_WRITE,
        _ => true,
    }
}

fn deleted(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource)
        .with_resource_name(text(acl.name))
        .with_pattern_type(acl.pattern)
        .with_principal(text(acl.principal()))
        .with_host(text(acl.host))
        .with_operation(acl.operation)
        .with_permission_type(acl.permission)
}

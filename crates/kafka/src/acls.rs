//! Grants, as Kafka's ACLs. Each allows something to a user from any host, and none denies.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError::InvalidRequest;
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

use crate::call::{Call, text};
use crate::codes::{Refused, fields};
use crate::frame::Fault;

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
/// Kinds of pattern. A filter with `MATCH` finds every ACL that applies to its name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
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
}

impl<'a> Acl<'a> {
    fn of(grant: &'a Grant) -> Self {
        let is_cluster = grant.resource() == Resource::Cluster;
        Self {
            user: &grant.user,
            resource: RESOURCES
                .iter()
                .find(|it| it.1 == grant.resource())
                .map_or(0, |it| it.0),
            name: if is_cluster {
                CLUSTER_NAME
            } else {
                &grant.name
            },
            pattern: if grant.prefix { PREFIXED } else { LITERAL },
            operation: match grant.right() {
                Right::Write if is_cluster => IDEMPOTENT_WRITE,
                right => OPERATIONS
                    .iter()
                    .find(|it| it.1 == right)
                    .map_or(0, |it| it.0),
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
        fits(filter.resource_type_filter, self.resource)
            && fits(filter.operation, self.operation)
            && fits(filter.permission_type, ALLOW)
            && (fits(filter.pattern_type_filter, self.pattern)
                || filter.pattern_type_filter == MATCH)
            && filter.resource_name_filter.as_deref().is_none_or(is_named)
            && filter
                .principal_filter
                .as_deref()
                .is_none_or(|it| it.strip_prefix(PRINCIPAL) == Some(self.user))
            && filter.host_filter.as_deref().is_none_or(|it| it == ALL)
    }
}

/// What cannot be kept to is refused, and never stored to be ignored.
fn grant(asked: &AclCreation) -> Result<Grant, Error> {
    let resource = RESOURCES
        .iter()
        .find(|it| it.0 == asked.resource_type)
        .map(|it| it.1);
    let right = match (asked.operation, resource) {
        (IDEMPOTENT_WRITE, Some(Resource::Cluster)) => Some(Right::Write),
        (operation, _) => OPERATIONS
            .iter()
            .find(|it| it.0 == operation)
            .map(|it| it.1),
    };
    let fault = match (resource, right, asked.principal.strip_prefix(PRINCIPAL)) {
        _ if asked.permission_type != ALLOW => {
            "an ACL can only allow; whatever none allows is denied"
        }
        _ if asked.host.as_str() != ALL => "an ACL holds for every host; leave the host out",
        _ if !matches!(asked.resource_pattern_type, LITERAL | PREFIXED) => {
            "an ACL's pattern must be literal or prefixed"
        }
        (None, ..) => "ACLs are on topics, groups, transactional ids and the cluster alone",
        (_, None, _) => "there is no such operation on that; see docs/security.md",
        (_, _, None) => "write the principal as User:NAME",
        (Some(resource), Some(right), Some(user)) => {
            let is_cluster =
                resource == Resource::Cluster && asked.resource_name.as_str() == CLUSTER_NAME;
            let grant = Grant {
                user: user.into(),
                resource: resource.into(),
                name: if is_cluster { "" } else { &asked.resource_name }.into(),
                prefix: asked.resource_pattern_type == PREFIXED,
                right: right.into(),
            };
            return Ok(grant.check().map(|()| grant)?);
        }
    };
    Err(Error::invalid(fault))
}

fn refuse(error: Error) -> Refused {
    Refused::of_admin(error, InvalidRequest)
}

impl Call {
    /// All or none, because the allowing half of a request without its denying half would allow too much.
    pub async fn create_acls(
        &self,
        request: CreateAclsRequest,
    ) -> Result<CreateAclsResponse, Fault> {
        let added = async {
            self.access
                .add_grants(
                    request
                        .creations
                        .iter()
                        .map(grant)
                        .collect::<Result<_, _>>()?,
                )
                .await
        };
        let (code, message) = fields(&added.await.map_err(refuse));
        let result = AclCreationResult::default()
            .with_error_code(code)
            .with_error_message(message);
        Ok(CreateAclsResponse::default().with_results(vec![result; request.creations.len()]))
    }

    pub async fn describe_acls(
        &self,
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
        let (grants, mut by_pattern) = (
            self.access.grants().await.map_err(refuse),
            BTreeMap::<_, Vec<_>>::new(),
        );
        for acl in grants
            .iter()
            .flatten()
            .map(Acl::of)
            .filter(|it| it.matches(&filter))
        {
            let entry = AclDescription::default()
                .with_principal(text(acl.principal()))
                .with_host(ALL.into());
            let entry = entry
                .with_operation(acl.operation)
                .with_permission_type(ALLOW);
            by_pattern
                .entry((acl.resource, acl.name, acl.pattern))
                .or_default()
                .push(entry);
        }
        let resources = by_pattern
            .into_iter()
            .map(|((resource, name, pattern), acls)| {
                let described = DescribeAclsResource::default()
                    .with_resource_type(resource)
                    .with_resource_name(text(name));
                described.with_pattern_type(pattern).with_acls(acls)
            });
        let (code, message) = fields(&grants);
        Ok(DescribeAclsResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resources(resources.collect()))
    }

    pub async fn delete_acls(
        &self,
        request: DeleteAclsRequest,
    ) -> Result<DeleteAclsResponse, Fault> {
        let mut matched = vec![Vec::new(); request.filters.len()];
        let removed = async {
            let mut doomed = BTreeSet::new();
            for grant in self.access.grants().await? {
                let acl = Acl::of(&grant);
                if let Some(first) = request.filters.iter().position(|it| acl.matches(it)) {
                    matched[first].push(deleted(&acl));
                    doomed.insert(grant);
                }
                tokio::task::consume_budget().await;
            }
            self.access
                .remove_grants(doomed.into_iter().collect())
                .await
        };
        let (code, message) = fields(&removed.await.map_err(refuse));
        let results = matched.into_iter().map(|acls| {
            let result = DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message.clone());
            result.with_matching_acls(if code == 0 { acls } else { Vec::new() })
        });
        Ok(DeleteAclsResponse::default().with_filter_results(results.collect()))
    }
}

fn deleted(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource)
        .with_resource_name(text(acl.name))
        .with_pattern_type(acl.pattern)
        .with_principal(text(acl.principal()))
        .with_host(ALL.into())
        .with_operation(acl.operation)
        .with_permission_type(ALLOW)
}

//! DescribeClientQuotas, which `kafka-configs` asks whenever it describes users. There are no quotas to list.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::{InvalidRequest, UnsupportedVersion};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};
use millrace_broker::Resource;

use crate::call::Call;
use crate::codes::{Refused, fields};
use crate::fault::Fault;

const IP: &str = "ip";
const ENTITY_TYPES: [&str; 3] = ["user", "client-id", IP];
/// What a component matches: one name, the default, or any name.
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const SPECIFIED: i8 = 2;

fn check_filter(components: &[ComponentData]) -> Result<(), Refused> {
    let invalid = |message| Err(Refused::new(InvalidRequest, message));
    let mut types = BTreeSet::new();
    for component in components {
        let entity_type = component.entity_type.as_str();
        if entity_type.is_empty() || !types.insert(entity_type) {
            return invalid("each component needs an entity type of its own");
        }
        if !ENTITY_TYPES.contains(&entity_type) {
            let message = "an entity type is user, client-id or ip";
            return Err(Refused::new(UnsupportedVersion, message));
        }
        if !matches!(
            (component.match_type, &component._match),
            (EXACT, Some(_)) | (DEFAULT | SPECIFIED, None)
        ) {
            return invalid("a component has a name to match if, and only if, its match is exact");
        }
    }
    match types.contains(IP) && types.len() > 1 {
        true => invalid("ip cannot be combined with user or client-id"),
        false => Ok(()),
    }
}

pub async fn describe_client_quotas(
    call: &Call,
    request: DescribeClientQuotasRequest,
) -> Result<DescribeClientQuotasResponse, Fault> {
    let allowed = call.access.require_settings(Resource::Cluster, "");
    let checked = allowed
        .map_err(|denial| Refused::of_admin(denial, InvalidRequest))
        .and_then(|()| check_filter(&request.components));
    let (code, message) = fields(&checked);
    Ok(DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(checked.ok().map(|()| Vec::new())))
}

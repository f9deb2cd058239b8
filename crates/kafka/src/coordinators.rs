//! Which node a client is to ask about a group or a transactional id.

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use millrace_record::NodeId;

use crate::call::{Call, broker_id};
use crate::codes::{Refused, fields, group_code, of_transaction, text};
use crate::fault::Fault;
use crate::metadata::nodes;

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;

pub async fn find_coordinator(
    call: &Call,
    request: FindCoordinatorRequest,
) -> Result<FindCoordinatorResponse, Fault> {
    let is_batched = call.version() >= 4;
    let keys = match is_batched {
        true => request.coordinator_keys,
        false => vec![request.key],
    };
    let key_type = request.key_type;
    let found = join_all(keys.iter().map(|key| coordinator(call, key, key_type))).await;
    let nodes = nodes(call).await?;
    let mut coordinators = keys.into_iter().zip(found).map(|(key, found)| {
        let unlisted = || ResponseError::CoordinatorNotAvailable.into();
        let found = found.and_then(|node| nodes.get_key_value(&node).ok_or_else(unlisted));
        let (code, message) = fields(&found);
        let (node, (host, port, _)) = found
            .map_or((BrokerId(-1), (text(""), -1, None)), |(&node, at)| {
                (broker_id(node), at.clone())
            });
        let coordinator = Coordinator::default().with_key(key).with_node_id(node);
        coordinator
            .with_host(host)
            .with_port(port)
            .with_error_code(code)
            .with_error_message(message)
    });
    let response = FindCoordinatorResponse::default();
    if is_batched {
        return Ok(response.with_coordinators(coordinators.collect()));
    }
    let only = coordinators.next().unwrap_or_default();
    Ok(response
        .with_error_code(only.error_code)
        .with_error_message(only.error_message)
        .with_node_id(only.node_id)
        .with_host(only.host)
        .with_port(only.port))
}

async fn coordinator(call: &Call, key: &str, key_type: i8) -> Result<NodeId, Refused> {
    if key_type == TRANSACTION_KEY {
        let transactions = call.access.transactions();
        let found = transactions.transaction_coordinator(key).await;
        return found.map_err(|error| Refused::new(of_transaction(&error, false), error));
    } else if key_type != GROUP_KEY {
        let message = "there are no share groups; use a consumer group";
        return Err(Refused::new(ResponseError::InvalidRequest, message));
    }
    let found = call.access.groups().coordinator(key).await;
    found.map_err(|error| Refused::new(group_code(error.clone()), error))
}

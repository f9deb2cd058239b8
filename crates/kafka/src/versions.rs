//! ApiVersions: which requests and features this node has.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ApiVersionsResponse};

use crate::call::{Call, broker_id};
use crate::fault::Fault;

/// Each feature with its level. Level 1 of the first is the consumer protocol (KIP-848). From level 2 of the second, a
/// client that knows of it gives each transaction its own epoch (KIP-890).
const FEATURES: [(&str, i16); 2] = [("group.version", 1), ("transaction.version", 2)];

/// The answer to an ApiVersions request that is too new, which tells the client the versions to try.
pub fn too_new(call: &Call) -> ApiVersionsResponse {
    let all = call.client.front.versions.iter();
    let own = all.filter(|api| api.api_key == ApiKey::ApiVersions as i16);
    refusal(ResponseError::UnsupportedVersion).with_api_keys(own.cloned().collect())
}

pub async fn api_versions(
    call: &Call,
    request: ApiVersionsRequest,
) -> Result<ApiVersionsResponse, Fault> {
    let response = ApiVersionsResponse::default().with_api_keys(call.client.front.versions.clone());
    if call.version() < 3 {
        return Ok(response);
    }
    if let Err(code) = check_introduction(call, &request) {
        return Ok(refusal(code));
    }
    // Java clients before 3.8 fail on a feature whose lowest level is 0, which version 4 first allows.
    let supported = FEATURES.iter().filter(|_| call.version() >= 4);
    let supported = supported.map(|&(name, level)| {
        SupportedFeatureKey::default()
            .with_name(name.into())
            .with_max_version(level)
    });
    let finalized = FEATURES.iter().map(|&(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    Ok(response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(1))
}

/// A client may say which node it means to reach, in case the address has passed to another (KIP-1242).
fn check_introduction(call: &Call, request: &ApiVersionsRequest) -> Result<(), ResponseError> {
    if !is_software_name(&request.client_software_name)
        || !is_software_name(&request.client_software_version)
    {
        return Err(ResponseError::InvalidRequest);
    }
    let is_this_node = request.node_id == broker_id(call.access.cluster().node()).0;
    match (&request.cluster_id, request.node_id) {
        (None, -1) => Ok(()),
        (None, _) | (Some(_), -1) => Err(ResponseError::InvalidRequest),
        (Some(cluster), _)
            if is_this_node && cluster.as_str() == call.access.cluster().cluster_id() =>
        {
            Ok(())
        }
        (Some(_), _) => Err(ResponseError::RebootstrapRequired),
    }
}

fn refusal(code: ResponseError) -> ApiVersionsResponse {
    ApiVersionsResponse::default().with_error_code(code.code())
}

/// Letters and digits, with dots and dashes only between them.
fn is_software_name(name: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric();
    let is_allowed = |it: char| is_plain(it) || it == '.' || it == '-';
    name.starts_with(is_plain) && name.ends_with(is_plain) && name.chars().all(is_allowed)
}

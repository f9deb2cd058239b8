//! Answers a client that has yet to log in.

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};

use crate::apis::Api;
use crate::call::Call;
use crate::decode::decode;
use crate::fault::Fault;
use crate::login::Step;
use crate::mid_login;
use crate::mid_login::MAX_STRANGERS_ELEMENTS;
use crate::versions::{api_versions, too_new};

/// Answers a client that has yet to log in. A request that has no answer closes the connection.
pub async fn answer_stranger(
    call: Call,
    api: &Api,
    body: Option<Bytes>,
) -> Result<Vec<Bytes>, Fault> {
    let login = &call.client.login;
    let (is_new, has_chosen) = match login.lock().step {
        Step::Unchosen => (true, false),
        Step::Introduced => (false, false),
        _ => (false, true),
    };
    match (api.key, has_chosen, body) {
        (ApiKey::ApiVersions, false, body) if is_new => introduce(&call, body).await,
        (ApiKey::SaslHandshake, false, Some(body))
        | (ApiKey::SaslAuthenticate, true, Some(body)) => (api.start)(call, body).await?.await,
        (_, true, body) => {
            login.lock().step = Step::Failed;
            mid_login::refuse(&call, body)
        }
        (_, false, _) => Err(Fault::Stranger),
    }
}

/// A client that is refused may ask for the versions again.
async fn introduce(call: &Call, body: Option<Bytes>) -> Result<Vec<Bytes>, Fault> {
    let Some(body) = body else {
        return call.encode(&too_new(call));
    };
    let mut request: ApiVersionsRequest = decode(body, call.version(), MAX_STRANGERS_ELEMENTS)?;
    // Kafka does not tell a stranger whether it has reached the node that it meant to.
    if request.cluster_id.is_some() && request.node_id != -1 {
        (request.cluster_id, request.node_id) = (None, -1);
    }
    let response = api_versions(call, request).await?;
    if response.error_code == 0 {
        call.client.login.lock().step = Step::Introduced;
    }
    call.encode(&response)
}

//! The connections to one node, and whether the node is worth trying.

use std::sync::Arc;
use std::time::Duration;

use millrace_pacing::Backoff;
use millrace_proto::v1;
use millrace_proto::v1::access_service_client::AccessServiceClient;
use millrace_proto::v1::cluster_service_client::ClusterServiceClient;
use millrace_proto::v1::group_service_client::GroupServiceClient;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::topic_service_client::TopicServiceClient;
use millrace_proto::v1::transaction_service_client::TransactionServiceClient;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use crate::security::{Login, Security};
use crate::{Error, ErrorCode, Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A frozen node keeps its sockets open, so only an unanswered ping shows it.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
const STREAM_WINDOW_BYTES: u32 = 8 << 20;
/// Readers are bounded by their credit. The window is large so that a stalled reader starves no other.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const FRAME_BYTES: u32 = 1 << 20;
/// Enough for the largest batch that a topic can be set to take.
const MAX_RESPONSE_BYTES: usize = (1 << 30) + (4 << 20);
/// How long a node is avoided after a failure. It doubles while the failures go on.
const AVOIDANCE: Backoff = Backoff::millis(1000, 30_000);

type Connection = InterceptedService<Channel, Login>;

/// One address. Its connections are made on first use, and again after they break.
#[derive(Debug)]
pub(crate) struct Node {
    pub address: String,
    calls: Connection,
    /// Apart from `calls`, so that a node that has stopped taking records still hears everything else.
    writes: Connection,
    /// Set while its connection keeps failing: until when the node is avoided, and the spans after further failures.
    avoided: Mutex<Option<(Instant, Backoff)>>,
}

pub(crate) fn endpoint(address: &str, tls: Option<&Tls>) -> Result<Endpoint, Error> {
    let scheme = tls.map_or("http", |_| "https");
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
    let is_host_and_port = |endpoint: &Endpoint| {
        endpoint.uri().authority().is_some_and(|authority| {
            authority == address && authority.port().is_some() && !authority.host().is_empty()
        })
    };
    let endpoint = endpoint.filter(is_host_and_port).ok_or_else(|| {
        let message =
            format!("{address:?} is not an address; write HOST:PORT, as in 127.0.0.1:7400");
        Error::refused(ErrorCode::InvalidRequest, message)
    })?;
    match tls {
        Some(tls) => tls.apply(endpoint),
        None => Ok(endpoint),
    }
}

impl Node {
    pub fn new(address: &str, security: &Security) -> Result<Arc<Self>, Error> {
        let endpoint = endpoint(address, security.tls.as_ref())?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES);
        Ok(Arc::new(Self {
            address: address.to_owned(),
            calls: Connection::new(endpoint.connect_lazy(), security.login.clone()),
            writes: Connection::new(endpoint.connect_lazy(), security.login.clone()),
            avoided: Mutex::default(),
        }))
    }

    pub fn access(&self) -> AccessServiceClient<Connection> {
        AccessServiceClient::new(self.calls.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn cluster(&self) -> ClusterServiceClient<Connection> {
        ClusterServiceClient::new(self.calls.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn topics(&self) -> TopicServiceClient<Connection> {
        TopicServiceClient::new(self.calls.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn groups(&self) -> GroupServiceClient<Connection> {
        GroupServiceClient::new(self.calls.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn transactions(&self) -> TransactionServiceClient<Connection> {
        TransactionServiceClient::new(self.calls.clone())
            .max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn records(&self) -> RecordServiceClient<Connection> {
        RecordServiceClient::new(self.calls.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub fn writer(&self) -> RecordServiceClient<Connection> {
        RecordServiceClient::new(self.writes.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub async fn cluster_status(&self) -> Result<v1::GetStatusResponse, Error> {
        self.answer(self.cluster().get_status(v1::GetStatusRequest {}).await)
    }

    pub async fn group_offsets(&self, group: &str) -> Result<v1::GetOffsetsResponse, Error> {
        let request = v1::GetOffsetsRequest {
            group: group.into(),
            topic: String::new(),
            page_token: None,
        };
        self.answer(self.groups().get_offsets(request).await)
    }

    pub async fn describe_transaction(
        &self,
        id: &str,
    ) -> Result<v1::DescribeTransactionResponse, Error> {
        let request = v1::DescribeTransactionRequest {
            transactional_id: id.into(),
            page_token: None,
        };
        self.answer(self.transactions().describe_transaction(request).await)
    }

    /// Unwraps a call's result, and notes what it shows of the node.
    pub fn answer<T>(&self, result: Result<Response<T>, Status>) -> Result<T, Error> {
        let response = result.map_err(|status| self.failure(&status))?;
        *self.avoided.lock() = None;
        Ok(response.into_inner())
    }

    /// Explains a failed call, and avoids the node for a while if it was the connection that failed.
    pub fn failure(&self, status: &Status) -> Error {
        let error = Error::from_status(&self.address, status);
        if error.code() == ErrorCode::Unreachable {
            let mut avoided = self.avoided.lock();
            let now = Instant::now();
            let (until, backoff) = avoided.get_or_insert((now, AVOIDANCE));
            if now >= *until {
                *until = now + backoff.exact_pause();
            }
        }
        error
    }

    pub fn is_avoided(&self) -> bool {
        let avoided = *self.avoided.lock();
        avoided.is_some_and(|(until, _)| Instant::now() < until)
    }
}

#[cfg(test)]
mod tests {
    use super::endpoint;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        for good in ["127.0.0.1:7400", "[::1]:7400", "node-1.example:80"] {
            assert!(endpoint(good, None).is_ok(), "{good}");
        }
        for bad in [
            "",
            "node",
            ":7400",
            "node:99999",
            "http://node:1",
            "node:1/x",
            "a b:1",
        ] {
            assert!(endpoint(bad, None).is_err(), "{bad}");
        }
    }
}

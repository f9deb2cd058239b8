//! Calls to another node that need no link to it: for founding, for joining, and to see whether it is there.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use millrace_pacing::LogEvery;
use millrace_replication::Replication;
use millrace_security::Socket;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::service_fn;

use crate::wire::founding_service_client::FoundingServiceClient;
use crate::wire::{IntroduceRequest, Introduction};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A call without a deadline, such as one for admission, ends once the other node has left a ping unanswered this long.
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// A gRPC channel that lasts as long as this one socket.
async fn channel(address: &str, socket: impl Socket + 'static) -> Option<Channel> {
    let mut socket = Some(TokioIo::new(socket));
    let once = service_fn(move |_| std::future::ready(socket.take().ok_or("the connection broke")));
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok()?;
    let endpoint = endpoint
        .http2_keep_alive_interval(ANSWER_TIMEOUT)
        .keep_alive_timeout(PING_TIMEOUT);
    let connecting = endpoint.connect_with_connector(once);
    timeout(ANSWER_TIMEOUT, connecting).await.ok()?.ok()
}

/// Calls nodes by their addresses.
pub struct Dialer {
    pub replication: Arc<Replication>,
    pub warning: LogEvery,
}

impl Dialer {
    pub async fn connect(&self, address: &str) -> Option<FoundingServiceClient<Channel>> {
        let dialed = self.replication.peers().gate().dial(address).await;
        let dialed = dialed.inspect_err(|cause| self.warn_if_refused(address, cause));
        let (input, output) = dialed.ok()?;
        let channel = channel(address, tokio::io::join(input, output)).await;
        channel.map(FoundingServiceClient::new)
    }

    /// Asks who is at `address`, and tells that node nothing.
    pub async fn probe(&self, address: &str) -> Option<Introduction> {
        self.ask(address, IntroduceRequest::default()).await
    }

    pub async fn ask(&self, address: &str, request: IntroduceRequest) -> Option<Introduction> {
        let mut node = self.connect(address).await?;
        let answer = timeout(ANSWER_TIMEOUT, node.introduce(request)).await;
        Some(answer.ok()?.ok()?.into_inner())
    }

    /// Whether gRPC's health check at an address for clients knows a service, in whatever state.
    pub async fn knows_service(&self, address: &str, tls: bool, service: &str) -> bool {
        let checking = async {
            let gate = self.replication.peers().gate();
            let socket = gate.dial_as_client(address, tls).await.ok()?;
            let mut health = HealthClient::new(channel(address, socket).await?);
            let service = service.into();
            let call = health.check(HealthCheckRequest { service });
            timeout(ANSWER_TIMEOUT, call).await.ok()?.ok()
        };
        checking.await.is_some()
    }

    fn warn_if_refused(&self, address: &str, cause: &io::Error) {
        if cause.kind() == io::ErrorKind::PermissionDenied && self.warning.is_due() {
            tracing::warn!("cannot talk to the node at {address}: {cause}");
        }
    }
}

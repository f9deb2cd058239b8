//! Calls to another node's peer address, for founding and joining.

use std::io;
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};
use tower::service_fn;

use crate::Cluster;
use crate::wire::founding_service_client::FoundingServiceClient;
use crate::wire::{IntroduceRequest, Introduction};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

impl Cluster {
    pub(crate) async fn connect(&self, address: &str) -> Option<FoundingServiceClient<Channel>> {
        let dialed = timeout(ANSWER_TIMEOUT, self.replication.gate().dial(address))
            .await
            .ok()?;
        let (input, output) = dialed
            .inspect_err(|cause| self.warn_if_refused(address, cause))
            .ok()?;
        let mut socket = Some(TokioIo::new(tokio::io::join(input, output)));
        let once =
            service_fn(move |_| std::future::ready(socket.take().ok_or("the connection broke")));
        let endpoint = Endpoint::from_shared(format!("http://{address}")).ok()?;
        endpoint
            .connect_with_connector(once)
            .await
            .ok()
            .map(FoundingServiceClient::new)
    }

    pub(crate) async fn ask(
        &self,
        address: &str,
        request: IntroduceRequest,
    ) -> Option<Introduction> {
        let call = async { self.connect(address).await?.introduce(request).await.ok() };
        Some(timeout(ANSWER_TIMEOUT, call).await.ok()??.into_inner())
    }

    fn warn_if_refused(&self, address: &str, cause: &io::Error) {
        let mut warned_at = self.warned_at.lock();
        if cause.kind() == io::ErrorKind::PermissionDenied
            && warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL)
        {
            *warned_at = Some(Instant::now());
            tracing::warn!("cannot talk to the node at {address}: {cause}");
        }
    }
}

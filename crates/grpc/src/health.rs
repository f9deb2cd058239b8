//! gRPC's standard health service. It answers as `/readyz` does.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use millrace_broker::Broker;
use millrace_proto::v1;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::{Reply, streams};

/// How often the node checks its readiness while anybody watches.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How many watches may keep their connections open without a login.
const MAX_EXCUSED_WATCHES: usize = 256;
/// The empty name stands for the whole node.
const SERVICES: [&str; 7] = [
    "",
    v1::access_service_server::SERVICE_NAME,
    v1::cluster_service_server::SERVICE_NAME,
    v1::group_service_server::SERVICE_NAME,
    v1::record_service_server::SERVICE_NAME,
    v1::topic_service_server::SERVICE_NAME,
    v1::transaction_service_server::SERVICE_NAME,
];

pub struct Readiness {
    broker: Arc<Broker>,
    latest: watch::Sender<ServingStatus>,
    excuses: Arc<Semaphore>,
}

impl Readiness {
    pub fn new(broker: Arc<Broker>) -> Self {
        Self {
            broker,
            latest: watch::Sender::new(ServingStatus::NotServing),
            excuses: Arc::new(Semaphore::new(MAX_EXCUSED_WATCHES)),
        }
    }

    /// Tells the watchers of each change, and at last that the node is stopping.
    pub async fn report_until(&self, stop: &CancellationToken) {
        let reporting = async {
            loop {
                tokio::time::sleep(WATCH_INTERVAL).await;
                if self.latest.receiver_count() > 0 {
                    self.look().await;
                }
            }
        };
        stop.run_until_cancelled(reporting).await;
        self.publish(ServingStatus::NotServing);
    }

    async fn look(&self) -> ServingStatus {
        let status = match self.broker.readiness().await {
            Ok(()) => ServingStatus::Serving,
            Err(_) => ServingStatus::NotServing,
        };
        self.publish(status);
        status
    }

    fn publish(&self, status: ServingStatus) {
        self.latest
            .send_if_modified(|latest| std::mem::replace(latest, status) != status);
    }
}

fn check_name(request: &Request<HealthCheckRequest>) -> Result<(), Status> {
    match SERVICES.contains(&&*request.get_ref().service) {
        true => Ok(()),
        false => Err(Status::not_found(
            "this node has no such service; leave the name empty to ask about the whole node",
        )),
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse {
        status: status.into(),
    }
}

#[tonic::async_trait]
impl Health for Readiness {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        if request.get_ref().service == self.broker.health_name() {
            return Ok(Response::new(response(ServingStatus::Serving)));
        }
        check_name(&request)?;
        Ok(Response::new(response(self.look().await)))
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        check_name(&request)?;
        let permit = self.excuses.clone().try_acquire_owned().ok();
        let excuse = permit.map(|it| (it, streams::caller(request.extensions()).excuse_login()));
        self.look().await;
        let mut changes = self.latest.subscribe();
        changes.mark_changed();
        let statuses = stream::unfold((changes, excuse), |(mut changes, excuse)| async move {
            changes.changed().await.ok()?;
            let status = *changes.borrow_and_update();
            Some((Ok(response(status)), (changes, excuse)))
        });
        Ok(Response::new(statuses.boxed()))
    }
}

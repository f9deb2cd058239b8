//! Serves the API, health and reflection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream};
use millrace_broker::{Broker, Caller};
use millrace_proto::v1::access_service_server::AccessServiceServer;
use millrace_proto::v1::cluster_service_server::ClusterServiceServer;
use millrace_proto::v1::group_service_server::GroupServiceServer;
use millrace_proto::v1::record_service_server::RecordServiceServer;
use millrace_proto::v1::topic_service_server::TopicServiceServer;
use millrace_proto::v1::transaction_service_server::TransactionServiceServer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tonic_health::pb::health_server::HealthServer;
use tower::layer::layer_fn;
use tower::service_fn;

use crate::health::Readiness;
use crate::streams::MaxBytes;
use crate::{Front, wire};

/// What a client may send ahead of the node's reading, on one call and on one connection.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
/// A connection keeps a buffer as large as the largest frame that it has received.
const FRAME_BYTES: u32 = 128 << 10;
/// Enough to follow every partition of the largest topic.
const MAX_CALLS_PER_CONNECTION: u32 = 16_384;
/// The largest request that carries no records.
const MAX_ADMIN_REQUEST_BYTES: usize = 64 << 10;
/// Enough to name every partition of the largest cluster.
const MAX_GROUP_REQUEST_BYTES: usize = 8 << 20;
/// A quiet connection is pinged this often, well within the shortest session timeout: the answers show that its
/// members are alive.
const PING_INTERVAL: Duration = Duration::from_millis(400);
/// A client that answers no ping for this long is dropped.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// The limit on a call's messages, if it is one that streams them.
fn stream_limit(path: &str, max_request_bytes: usize) -> Option<MaxBytes> {
    match path.strip_prefix("/millrace.v1.")? {
        "RecordService/ProduceStream" | "RecordService/Publish" | "RecordService/FetchStream" => {
            Some(MaxBytes(max_request_bytes))
        }
        "GroupService/Consume" => Some(MaxBytes(MAX_GROUP_REQUEST_BYTES)),
        _ => None,
    }
}

/// Serves `connections` until `stop` is cancelled and their calls have ended.
pub async fn serve<C>(
    broker: Arc<Broker>,
    connections: impl Stream<Item = io::Result<C>>,
    max_request_bytes: usize,
    stop: CancellationToken,
) -> io::Result<()>
where
    C: AsyncRead + AsyncWrite + Connected<ConnectInfo = Caller> + Unpin + Send + 'static,
{
    let readiness = Arc::new(Readiness::new(broker.clone()));
    let reporting = readiness.report_until(&stop).map(Ok);
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(millrace_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let layer_broker = broker.clone();
    let serving = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .layer(layer_fn(move |routes: Routes| {
            let broker = layer_broker.clone();
            service_fn(move |request: http::Request<Body>| {
                let stream_limit = stream_limit(request.uri().path(), max_request_bytes);
                wire::call(broker.clone(), routes.clone(), request, stream_limit)
            })
        }))
        .add_service(RecordServiceServer::new(Front).max_decoding_message_size(max_request_bytes))
        .add_service(
            GroupServiceServer::new(Front).max_decoding_message_size(MAX_GROUP_REQUEST_BYTES),
        )
        .add_service(
            TopicServiceServer::new(Front).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES),
        )
        .add_service(
            ClusterServiceServer::new(Front).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES),
        )
        .add_service(
            AccessServiceServer::new(Front).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES),
        )
        .add_service(
            TransactionServiceServer::new(Front).max_decoding_message_size(MAX_GROUP_REQUEST_BYTES),
        )
        .add_service(HealthServer::from_arc(readiness.clone()))
        .add_service(reflection().build_v1().map_err(io::Error::other)?)
        .add_service(reflection().build_v1alpha().map_err(io::Error::other)?)
        .serve_with_incoming_shutdown(connections, stop.cancelled());
    tokio::try_join!(serving, reporting)
        .map(drop)
        .map_err(io::Error::other)
}

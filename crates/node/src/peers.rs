//! The peer address, which takes replication's channels and the gRPC calls that found and join a cluster.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::ready;
use futures_util::{Stream, StreamExt};
use millrace_replication::{PREFACE, Replication};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::transport::Server;

use crate::connection::Connection;

/// How long a connection may say nothing at first, and how often one that speaks gRPC is pinged.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_CALLS_PER_CONNECTION: u32 = 16;

/// `connections` must limit how many are open.
pub async fn serve(
    connections: impl Stream<Item = io::Result<Connection>>,
    calls: Routes,
    replication: Arc<Replication>,
) -> anyhow::Result<()> {
    let sorting = connections.map(|accepted| {
        AbortOnDropHandle::new(tokio::spawn(unless_channel(accepted, replication.clone())))
    });
    let others = sorting
        .buffer_unordered(usize::MAX)
        .filter_map(|sorted| ready(sorted.ok().flatten().map(io::Result::Ok)));
    let mut server = Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PATIENCE));
    Ok(server.add_routes(calls).serve_with_incoming(others).await?)
}

/// Serves a channel to its end, and gives any other connection back.
async fn unless_channel(
    accepted: io::Result<Connection>,
    replication: Arc<Replication>,
) -> Option<Connection> {
    let mut connection = accepted.ok()?;
    let is_channel = timeout(PATIENCE, connection.begins_with(PREFACE[0]));
    if !is_channel.await.ok()?.ok()? {
        return Some(connection);
    }
    if let Err(cause) = millrace_replication::serve_peer(replication, connection).await {
        tracing::debug!("a connection to the peer address has ended: {cause}");
    }
    None
}

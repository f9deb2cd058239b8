//! What is left of a node that has been decommissioned, where it would only be started again if it exited.

use futures_util::TryStreamExt;

use crate::listener::{Entrance, Listener};
use crate::slots::Slots;

/// Enough for health checks.
const CONNECTIONS: u64 = 16;

/// Answers health checks at the node's HTTP address, if it has one, until `stop` resolves.
pub async fn run(
    http: Option<(String, Entrance)>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    tracing::info!("the node has closed its data folder, and idles until it is stopped");
    let Some((address, entrance)) = http else {
        stop.await;
        return Ok(());
    };
    let listener = Listener::bind(&address, "--http-listen", entrance, Ok(())).await?;
    let connections = listener.connections(Slots::shared_out(CONNECTIONS));
    tokio::select! {
        () = millrace_http::serve_idle(connections.map_ok(|it| (it.caller.clone(), it))) => {}
        () = stop => {}
    }
    Ok(())
}

//! Serves each connection.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::response::Response;
use futures_util::{Stream, StreamExt};
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use millrace_broker::{Broker, Caller, SendBudget};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tower::ServiceExt;

use crate::HttpSettings;
use crate::routes::{idle_router, router};

/// How long a connection may take over a request's head, or stay idle.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 32 << 10;
/// A connection is asked to close after this long, and is cut off `PATIENCE` later, however slowly it sends or reads.
const LIFE: Duration = Duration::from_secs(300);

/// Counts a response against its connection's send budget until it is sent.
async fn counted(response: Response, send_budget: SendBudget) -> Result<Response, Infallible> {
    let (head, body) = response.into_parts();
    // Every body is whole in memory already, so reading it cannot fail.
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let body = Body::from(send_budget.counted(body));
    Ok(Response::from_parts(head, body))
}

/// Serves `connections` for as long as they come.
pub async fn serve<C>(
    broker: Arc<Broker>,
    settings: HttpSettings,
    connections: impl Stream<Item = io::Result<(Caller, C)>>,
) where
    C: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    serve_routes(router(broker, settings), connections).await;
}

/// Answers health checks for a node that has left its cluster.
pub async fn serve_idle<C>(connections: impl Stream<Item = io::Result<(Caller, C)>>)
where
    C: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    serve_routes(idle_router(), connections).await;
}

async fn serve_routes<C>(router: Router, connections: impl Stream<Item = io::Result<(Caller, C)>>)
where
    C: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let mut connections = pin!(connections);
    let mut open = JoinSet::new();
    while let Some(accepted) = connections.next().await {
        while open.try_join_next().is_some() {}
        let Ok((caller, socket)) = accepted else {
            continue;
        };
        let send_budget = caller.send_budget.clone();
        let service = router
            .clone()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(caller.clone());
                request
            })
            .and_then(move |response| counted(response, send_budget));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service));
        open.spawn(async move {
            let mut connection = pin!(connection);
            if timeout(LIFE, &mut connection).await.is_err() {
                connection.as_mut().graceful_shutdown();
                drop(timeout(PATIENCE, connection).await);
            }
        });
    }
}

//! Every route.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use millrace_broker::{Access, Broker};
use millrace_metrics::TEXT_FORMAT;

use crate::auth::{self, AuthMiddleware};
use crate::reply::ErrorReply;
use crate::{HttpSettings, cluster, groups, records, topics, transactions};

const MAX_BODY_BYTES: usize = 1 << 20;
const SCRIPT: &str = "text/javascript; charset=utf-8";

type Route = (Method, &'static str, MethodRouter<Arc<AuthMiddleware>>);

macro_rules! file {
    ($path:expr, $kind:expr, $name:expr) => {
        (
            Method::GET,
            $path,
            get(async || {
                (
                    [(CONTENT_TYPE, $kind)],
                    include_str!(concat!("../console", $name)),
                )
            }),
        )
    };
    ($path:expr, $kind:expr) => {
        file!($path, $kind, $path)
    };
}

/// These routes answer anyone, and show nothing that a user has stored.
fn open() -> Vec<Route> {
    vec![
        (Method::GET, "/healthz", get(async || "alive\n")),
        (Method::GET, "/readyz", get(readiness)),
        file!("/", "text/html; charset=utf-8", "/index.html"),
        file!("/console.css", "text/css; charset=utf-8"),
        file!("/icon.svg", "image/svg+xml"),
        file!("/api.js", SCRIPT),
        file!("/bytes.js", SCRIPT),
        file!("/chart.js", SCRIPT),
        file!("/dom.js", SCRIPT),
        file!("/format.js", SCRIPT),
        file!("/main.js", SCRIPT),
        file!("/pages/group.js", SCRIPT),
        file!("/pages/groups.js", SCRIPT),
        file!("/pages/login.js", SCRIPT),
        file!("/pages/map.js", SCRIPT),
        file!("/pages/overview.js", SCRIPT),
        file!("/pages/records.js", SCRIPT),
        file!("/pages/topic.js", SCRIPT),
        file!("/pages/topics.js", SCRIPT),
        file!("/pages/transactions.js", SCRIPT),
    ]
}

/// These routes are behind the auth middleware.
fn guarded() -> Vec<Route> {
    vec![
        (Method::GET, "/metrics", get(metrics)),
        (Method::GET, "/api/login", get(auth::login)),
        (Method::POST, "/api/logout", post(auth::logout)),
        (Method::GET, "/api/cluster", get(cluster::overview)),
        (Method::GET, "/api/topics", get(topics::list)),
        (Method::POST, "/api/topics", post(topics::create)),
        (Method::GET, "/api/topic", get(topics::describe)),
        (Method::GET, "/api/records", get(records::read)),
        (Method::POST, "/api/records", post(records::write)),
        (Method::GET, "/api/groups", get(groups::list)),
        (Method::GET, "/api/group", get(groups::describe)),
        (Method::GET, "/api/transactions", get(transactions::list)),
        (Method::GET, "/api/transaction", get(transactions::describe)),
    ]
}

/// The method and the path of every route.
pub fn routes() -> Vec<(Method, &'static str)> {
    let all = open().into_iter().chain(guarded());
    all.map(|(method, path, _)| (method, path)).collect()
}

pub fn router(broker: Arc<Broker>, settings: HttpSettings) -> Router {
    let auth = Arc::new(AuthMiddleware { broker, settings });
    let join = |routes: Vec<Route>| {
        routes
            .into_iter()
            .fold(Router::new(), |all, (_, path, one)| all.route(path, one))
    };
    join(guarded())
        .route_layer(from_fn_with_state(auth.clone(), auth::admit))
        .merge(join(open()))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(auth::finish_response))
        .with_state(auth)
}

/// For a node that has left its cluster: it is alive, and serves nothing else.
pub fn idle_router() -> Router {
    let removed = (
        StatusCode::SERVICE_UNAVAILABLE,
        "this node is no longer a member of the cluster\n",
    );
    Router::new()
        .route("/healthz", get(async || "alive\n"))
        .fallback(async move || removed)
}

async fn readiness(State(auth): State<Arc<AuthMiddleware>>) -> impl IntoResponse {
    match auth.broker.readiness().await {
        Ok(()) => (StatusCode::OK, "ready\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    }
}

async fn metrics(Extension(access): Extension<Access>) -> Result<impl IntoResponse, ErrorReply> {
    let headers = [(CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8"))];
    Ok((headers, access.cluster().metrics().await?))
}

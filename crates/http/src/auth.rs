//! Keeps other sites from using a visitor's browser against the node, and logs callers in.
//!
//! There are no cookies and no CORS headers. A page elsewhere could still send a request blindly, or point its own domain
//! at the node's address, and the auth middleware refuses both.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use millrace_broker::{Access, Broker, Caller};
use millrace_metrics::METRICS;
use serde_json::{Value, json};

use crate::HttpSettings;
use crate::reply::ErrorReply;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub struct AuthMiddleware {
    pub broker: Arc<Broker>,
    pub settings: HttpSettings,
}

/// The session token of a call that came with no password.
#[derive(Clone)]
pub struct SessionToken(Option<String>);

impl SessionToken {
    fn from_header(header: Option<&HeaderValue>) -> Self {
        let words = header.and_then(|it| it.to_str().ok()?.split_once(' '));
        let bearer = words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        Self(bearer.map(|(_, token)| token.into()))
    }
}

impl AuthMiddleware {
    fn check_site(&self, headers: &HeaderMap) -> Result<(), ErrorReply> {
        let text = |name| {
            let value: &HeaderValue = headers.get(name)?;
            Some(value.to_str().unwrap_or_default())
        };
        let host = text("host").unwrap_or_default();
        // Browsers send `sec-fetch-site` over TLS and on loopback. It also holds behind a proxy that changes the host.
        let is_own = match (text("sec-fetch-site"), text("origin")) {
            (Some(site), _) => matches!(site, "same-origin" | "none"),
            (None, Some(origin)) => origin
                .split_once("://")
                .is_some_and(|(_, it)| it.eq_ignore_ascii_case(host)),
            (None, None) => true,
        };
        let name = host
            .parse::<Authority>()
            .map_or_else(|_| host.into(), |it| it.host().to_lowercase());
        // A stranger cannot register a name without a dot.
        let is_expected = !name.contains('.')
            || name.parse::<IpAddr>().is_ok()
            || self.settings.hosts.contains(&name);
        let may_answer = is_expected || self.broker.authenticator.needs_login();
        let message = match (is_own, may_answer) {
            (true, true) => return Ok(()),
            (false, _) => "another site cannot call this node; open its console directly".into(),
            (true, false) => format!(
                "this node needs no login, and so does not answer as {name:?}; add that to http.hosts, or use its IP address"
            ),
        };
        Err(ErrorReply(StatusCode::FORBIDDEN, message))
    }
}

pub async fn admit(
    State(auth): State<Arc<AuthMiddleware>>,
    Extension(caller): Extension<Caller>,
    mut request: Request,
    next: Next,
) -> Result<Response, ErrorReply> {
    auth.check_site(request.headers())?;
    let header = request.headers_mut().remove(header::AUTHORIZATION);
    let token = SessionToken::from_header(header.as_ref());
    let authenticator = &auth.broker.authenticator;
    let principal = match &token.0 {
        Some(token) => authenticator.resume_session(&caller, token)?,
        None => {
            let header = header.as_ref().map(AsRef::as_ref);
            authenticator.log_in_by_header(&caller, header).await?
        }
    };
    let access = Access::new(&auth.broker, principal);
    request.extensions_mut().insert(access);
    request.extensions_mut().insert(token.clone());
    let is_read = request.method().is_safe();
    let response = next.run(request).await;
    // A live tail waits for records, and its session may have ended meanwhile.
    if let Some(token) = token.0.filter(|_| is_read) {
        authenticator.resume_session(&caller, &token)?;
    }
    Ok(response)
}

pub async fn finish_response(mut response: Response) -> Response {
    METRICS.http_requests.inc();
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// Only a password begins a session. Otherwise a session token could be traded for new tokens, which would outlive it.
pub async fn login(
    Extension(access): Extension<Access>,
    Extension(SessionToken(token)): Extension<SessionToken>,
) -> Json<Value> {
    let token = access.user().and(token);
    let token = token.or_else(|| access.authenticator().begin_session(&access));
    Json(json!({"user": access.user(), "ticket": token, "node": access.cluster().node().0}))
}

pub async fn logout(
    Extension(access): Extension<Access>,
    Extension(SessionToken(token)): Extension<SessionToken>,
) -> Json<Value> {
    if let Some(token) = token {
        access.authenticator().end_session(&token);
    }
    Json(json!({}))
}

//! What happens to every call between tonic and the socket.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use millrace_broker::{Access, Broker, Error, ErrorKind, Unsent};
use millrace_metrics::METRICS;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::{Code, Request, Status};
use tower::{Service, ServiceExt};

use crate::convert;
use crate::streams::{Bypass, MaxBytes, caller};
use crate::windows::Metered;

/// The services that answer without a login. They show nothing that is not in the release.
const OPEN: [&str; 2] = ["/grpc.health.", "/grpc.reflection."];

/// What a call's caller may do.
pub fn access<T>(call: &Request<T>) -> Result<Access, Status> {
    let access = call.extensions().get().cloned();
    access.ok_or_else(|| Status::unauthenticated("the call has no login"))
}

/// Logs the caller in, makes the call, and counts it against the connection, with its request and its response.
///
/// A handler whose response is already counted puts that `Arc<Unsent>` in the response's extensions.
pub async fn call<S>(
    broker: Arc<Broker>,
    service: S,
    mut request: http::Request<Body>,
    stream_limit: Option<MaxBytes>,
) -> Result<http::Response<Body>, S::Error>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>>,
{
    METRICS.grpc_requests.inc();
    let caller = caller(request.extensions());
    let open_call = match caller.receive_budget.open_call() {
        Ok(open_call) => open_call,
        Err(refusal) => return Ok(convert::status(refusal).into_http()),
    };
    let body = std::mem::take(request.body_mut());
    let body = Metered::wrap(body, caller.receive_budget.unread());
    if !OPEN.iter().any(|it| request.uri().path().starts_with(it)) {
        let header = request.headers_mut().remove(http::header::AUTHORIZATION);
        let header = header.as_ref().map(AsRef::as_ref);
        match broker.authenticator.log_in_by_header(&caller, header).await {
            Ok(user) => drop(request.extensions_mut().insert(Access::new(&broker, user))),
            Err(refusal) => return Ok(convert::status(refusal).into_http()),
        }
    }
    if let Some(limit) = stream_limit {
        request.extensions_mut().insert(limit);
        Bypass::put(request.extensions_mut(), body);
    } else {
        let mut arriving = caller.receive_budget.hold(0);
        *request.body_mut() = map_data(body, move |bytes| {
            arriving.add(bytes.len());
            bytes
        });
    }
    let mut response = service.oneshot(request).await?;
    if let Some(failure) = Status::from_header_map(response.headers()) {
        return Ok(explain(failure).into_http());
    }
    let mut before_encoding = response.extensions_mut().remove::<Arc<Unsent>>();
    if let Some(body) = Bypass::take(response.extensions_mut()) {
        *response.body_mut() = body;
    }
    let count = move |bytes| {
        let _until_the_body_is_dropped = &open_call;
        let counted = caller.send_budget.counted(bytes);
        before_encoding.take();
        counted
    };
    Ok(response.map(|body| map_data(body, count)))
}

fn map_data(body: Body, mut map: impl FnMut(Bytes) -> Bytes + Send + 'static) -> Body {
    Body::new(body.map_frame(move |frame| frame.map_data(&mut map)))
}

/// tonic refuses a message that is over its limit with a bare `OUT_OF_RANGE`, which would leave the outcome in doubt.
pub fn explain(failure: Status) -> Status {
    if failure.code() != Code::OutOfRange || !failure.details().is_empty() {
        return failure;
    }
    let message = format!(
        "{}; send less at once, or for records raise max.request.bytes",
        failure.message().trim_start_matches("Error, ")
    );
    convert::status(Error::new(ErrorKind::TooLarge, message))
}

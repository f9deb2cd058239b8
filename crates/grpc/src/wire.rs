//! What happens to every call between tonic and the socket.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use millrace_broker::{Access, Broker, Caller, Error, ErrorKind, Unsent};
use millrace_metrics::METRICS;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::{Code, Request, Status};
use tower::{Service, ServiceExt};

use crate::convert;

/// The services that answer without a login. They show nothing that is not in the release.
const OPEN: [&str; 2] = ["/grpc.health.", "/grpc.reflection."];

/// A response's bytes, which HTTP/2 drops once they are written.
struct Frame {
    bytes: Bytes,
    _unsent: Unsent,
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The connection that a call came on.
pub fn caller(call: &http::Extensions) -> Caller {
    call.get().cloned().unwrap_or_default()
}

/// What a call's caller may do.
pub fn access<T>(call: &Request<T>) -> Result<Access, Status> {
    let access = call.extensions().get().cloned();
    access.ok_or_else(|| Status::unauthenticated("the call has no login"))
}

/// Logs the caller in, makes the call, and counts its response against the connection until it is sent.
///
/// A handler whose response is already counted puts that `Arc<Unsent>` in the response's extensions.
pub async fn call<S>(
    broker: Arc<Broker>,
    service: S,
    mut request: http::Request<Body>,
) -> Result<http::Response<Body>, S::Error>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>>,
{
    METRICS.grpc_requests.inc();
    let caller = caller(request.extensions());
    if !OPEN.iter().any(|it| request.uri().path().starts_with(it)) {
        let header = request.headers_mut().remove(http::header::AUTHORIZATION);
        match broker
            .log_in_by_header(&caller, header.as_ref().map(AsRef::as_ref))
            .await
        {
            Ok(access) => drop(request.extensions_mut().insert(access)),
            Err(refusal) => return Ok(convert::status(refusal).into_http()),
        }
    }
    let outflow = caller.outflow;
    let mut response = service.oneshot(request).await?;
    if let Some(failure) = Status::from_header_map(response.headers()) {
        return Ok(explain(failure).into_http());
    }
    let mut before_encoding = response.extensions_mut().remove::<Arc<Unsent>>();
    let mut count = move |bytes: Bytes| {
        let _unsent = outflow.hold(bytes.len());
        before_encoding.take();
        Bytes::from_owner(Frame { bytes, _unsent })
    };
    Ok(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&mut count)))))
}

/// tonic refuses a message that is over its limit with a bare `OUT_OF_RANGE`, which would leave the outcome in doubt.
pub fn explain(failure: Status) -> Status {
    if failure.code() != Code::OutOfRange || !failure.details().is_empty() {
        return failure;
    }
    convert::status(Error {
        kind: ErrorKind::TooLarge,
        message: format!(
            "{}; send less at once, or for records raise max.request.bytes",
            failure.message().trim_start_matches("Error, ")
        ),
    })
}

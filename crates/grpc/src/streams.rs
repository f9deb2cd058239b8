//! The messages of streaming calls, in gRPC's framing: a byte that says "not compressed", a length, and the message.
//!
//! tonic can do this, but each of its streams keeps a buffer as large as its largest message in either direction, for as
//! long as it is open. A thousand idle streams would hold gigabytes. Here each message has memory of its own.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use millrace_broker::{Arriving, Caller, Error, ErrorKind};
use millrace_proto::v1;
use prost::Message;
use tonic::body::Body;
use tonic::codegen::http::{Extensions, HeaderMap};
use tonic::{Code, Request, Response, Status, Streaming};

/// The longest silence on a stream that promises signs of life.
pub const KEEPALIVE: Duration = Duration::from_secs(1);
const PREFIX_BYTES: usize = 5;
/// A message is given this much at first, and more only as its bytes arrive.
const FIRST_ALLOCATION_BYTES: usize = 2 << 20;
/// Responses that are ready together share a frame, until it is this large.
const SHARED_FRAME_BYTES: usize = 32 << 10;

/// A call's messages in one direction.
pub type Messages<T> = BoxStream<'static, Result<T, Status>>;

/// A body that travels past tonic, in the extensions of a request or a response.
#[derive(Clone)]
pub struct Bypass(Arc<Mutex<Body>>);

impl Bypass {
    pub fn put(extensions: &mut Extensions, body: Body) {
        extensions.insert(Self(Arc::new(body.into())));
    }

    pub fn take(extensions: &mut Extensions) -> Option<Body> {
        let Self(body) = extensions.remove()?;
        Arc::into_inner(body)?.into_inner().ok()
    }
}

/// The largest message that a streaming call takes.
#[derive(Clone, Copy)]
pub struct MaxBytes(pub usize);

/// The messages of a call whose body has bypassed tonic. They end after the first error.
pub fn requests<T: Message + Default + 'static>(call: Request<Streaming<T>>) -> Messages<T> {
    sized_requests(call).map_ok(|(message, _)| message).boxed()
}

/// Like [`requests`], each with the size of the buffer that any part of it keeps alive.
pub fn sized_requests<T: Message + Default + 'static>(
    mut call: Request<Streaming<T>>,
) -> Messages<(T, usize)> {
    let extensions = call.extensions_mut();
    let incoming = Incoming {
        body: Bypass::take(extensions).unwrap_or_default(),
        max_bytes: extensions.get().map_or(0, |&MaxBytes(bytes)| bytes),
        arriving: caller(extensions).receive_budget.hold(0),
        unread: Bytes::new(),
        prefix: Vec::new(),
        message: Vec::new(),
    };
    let messages = stream::try_unfold(incoming, |mut incoming| async {
        let Some(message) = incoming.next().await? else {
            return Ok(None);
        };
        let bytes = message.len();
        Ok(Some(((millrace_proto::decode(message)?, bytes), incoming)))
    });
    messages.boxed()
}

/// The messages up to the first unreadable one, which becomes an error unless the connection itself failed.
pub fn readable<T: Send + 'static>(messages: Messages<T>) -> BoxStream<'static, Result<T, Error>> {
    let messages = messages.filter_map(|it| ready(it.map(Some).or_else(explain).transpose()));
    // Boxed, or a call's task would hold the stream's message buffer once for each function that passes it on.
    messages.boxed()
}

fn explain<T>(failure: Status) -> Result<Option<T>, Error> {
    let kind = match failure.code() {
        // The codec attaches an error only to a message with too many parts.
        _ if v1::Error::from_status(&failure).is_some() => ErrorKind::TooLarge,
        Code::OutOfRange => ErrorKind::TooLarge,
        Code::InvalidArgument => ErrorKind::InvalidRequest,
        _ => return Ok(None),
    };
    Err(Error::new(kind, failure.message()))
}

struct Incoming {
    body: Body,
    max_bytes: usize,
    arriving: Arriving,
    /// The rest of the last frame.
    unread: Bytes,
    /// What has arrived of the next message.
    prefix: Vec<u8>,
    message: Vec<u8>,
}

impl Incoming {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(message) = self.assemble()? {
                return Ok(Some(message));
            }
            // Even an empty slice would keep the connection's buffer.
            self.unread = Bytes::new();
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread = frame.into_data().unwrap_or_default(),
                Some(Err(failure)) if failure.code() == Code::Cancelled => return Ok(None),
                Some(Err(failure)) => return Err(failure),
                None if self.prefix.is_empty() => return Ok(None),
                None => return Err(Status::internal("the call ends within a message")),
            }
        }
    }

    /// Moves unread bytes to the next message, and returns that message once it is whole.
    fn assemble(&mut self) -> Result<Option<Bytes>, Status> {
        let missing = PREFIX_BYTES - self.prefix.len();
        self.prefix.put((&mut self.unread).take(missing));
        let Some(&[is_compressed, ref length @ ..]) = self.prefix.first_chunk::<PREFIX_BYTES>()
        else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if is_compressed != 0 {
            return Err(Status::internal(
                "a message is marked as compressed; turn gRPC's compression off",
            ));
        }
        if length > self.max_bytes {
            return Err(Status::out_of_range(format!(
                "a message of {length} bytes is over the limit of {}; send less at once",
                self.max_bytes
            )));
        }
        let arrived = self.message.len();
        let missing = length - self.message.len();
        let more = missing.min(self.unread.len());
        if arrived + more > self.message.capacity() {
            let growth = arrived.max(FIRST_ALLOCATION_BYTES).max(more);
            self.message.reserve_exact(missing.min(growth));
        }
        self.message.put((&mut self.unread).take(more));
        if more < missing {
            self.arriving.add(more);
            return Ok(None);
        }
        self.arriving.clear();
        self.prefix.clear();
        Ok(Some(std::mem::take(&mut self.message).into()))
    }
}

/// A response whose body bypasses tonic. It ends with the first error.
pub fn respond<T: Message + 'static>(
    responses: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Response<Messages<T>> {
    let mut responses = responses.boxed();
    let mut ending = None;
    let mut has_ended = false;
    let frames = stream::poll_fn(move |context| {
        let mut data = Vec::new();
        while ending.is_none()
            && data.len() < SHARED_FRAME_BYTES
            && let Poll::Ready(next) = responses.poll_next_unpin(context)
        {
            match next {
                Some(Ok(message)) => append(&mut data, &message),
                Some(Err(failure)) => ending = Some(failure),
                None => ending = Some(Status::ok("")),
            }
        }
        match &ending {
            _ if !data.is_empty() => Poll::Ready(Some(Ok(Frame::data(Bytes::from(data))))),
            None => Poll::Pending,
            Some(_) if std::mem::replace(&mut has_ended, true) => Poll::Ready(None),
            Some(status) => {
                let mut trailers = HeaderMap::new();
                let added = status.add_header(&mut trailers);
                Poll::Ready(Some(added.map(|()| Frame::trailers(trailers))))
            }
        }
    });
    let mut response = Response::new(stream::empty().boxed());
    let body = Body::new(StreamBody::new(frames));
    Bypass::put(response.extensions_mut(), body);
    response
}

fn append(data: &mut Vec<u8>, message: &impl Message) {
    let length = message.encoded_len();
    data.reserve(PREFIX_BYTES + length);
    data.put_u8(0);
    data.put_u32(length as u32);
    message.encode(data).expect("a vector grows");
}

/// The connection that a call came on.
pub fn caller(call: &Extensions) -> Caller {
    call.get().cloned().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use millrace_broker::Caller;

    use super::*;

    /// The messages in a body that arrives in frames of `frame_bytes`, and the code that it ends with.
    fn read(body: &[u8], frame_bytes: usize) -> (Vec<Bytes>, Code) {
        let frames = body.chunks(frame_bytes).map(Bytes::copy_from_slice);
        let frames = Vec::from_iter(frames.map(|it| Ok::<_, Status>(Frame::data(it))));
        let mut incoming = Incoming {
            body: Body::new(StreamBody::new(stream::iter(frames))),
            max_bytes: 300,
            arriving: Caller::default().receive_budget.hold(0),
            unread: Bytes::new(),
            prefix: Vec::new(),
            message: Vec::new(),
        };
        let mut messages = Vec::new();
        loop {
            match tokio::task::unconstrained(incoming.next()).now_or_never() {
                Some(Ok(Some(message))) => messages.push(Bytes::decode(message).unwrap()),
                Some(Ok(None)) => return (messages, Code::Ok),
                Some(Err(failure)) => return (messages, failure.code()),
                None => panic!("every frame is there"),
            }
        }
    }

    #[test]
    fn messages_arrive_as_sent_however_frames_cut_them() {
        let sent = [0, 1, 297, 0, 5, 0].map(|length| Bytes::from(vec![7; length]));
        let mut body = Vec::new();
        sent.iter().for_each(|message| append(&mut body, message));
        for frame_bytes in 1..=body.len() {
            assert_eq!(read(&body, frame_bytes), (sent.to_vec(), Code::Ok));
        }
        assert_eq!(read(&body[..body.len() - 1], 9).1, Code::Internal);
        assert_eq!(read(b"\0\0\0\x01\x2d", 9).1, Code::OutOfRange);
        assert_eq!(read(b"\x01\0\0\0\0", 9).1, Code::Internal);
    }
}

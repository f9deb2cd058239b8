//! A request from the socket to its body, and a response from its message to bytes.

use std::io::{self, IoSlice};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Encodable;
use millrace_broker::Arriving;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::apis::{APIS, Api};

/// A frame is given this much at first, and more only as its bytes arrive.
const FIRST_ALLOCATION_BYTES: usize = 1 << 20;
const MAX_CLIENT_ID_BYTES: usize = 255;
const MAX_HEADER_TAGS: usize = 100;

/// Why a connection is closed. The protocol has no way to tell the client.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has been idle for connections.max.idle.ms")]
    Idle,
    #[error(
        "a message of {0} bytes is over max.request.bytes; if the client uses TLS or gRPC, it is on the wrong port or has the wrong security.protocol"
    )]
    TooLarge(usize),
    #[error("it asked for API {0} at version {1}, which this release does not have")]
    Unsupported(i16, i16),
    #[error("it has not logged in; set its security.protocol to SASL_SSL or SASL_PLAINTEXT")]
    Stranger,
    #[error("its login has failed")]
    Unwelcome,
    #[error("a request ends before its last field")]
    CutShort,
    #[error("a request names too many things; split it")]
    TooManyFields,
    #[error("a request is malformed: {0}")]
    Malformed(String),
    #[error("a response cannot be written: {0}")]
    Unwritable(String),
    #[error(transparent)]
    Failed(#[from] millrace_broker::Error),
}

/// The next frame, or `None` if the client has finished. Its bytes are added to `arriving` as they come.
pub async fn read(
    socket: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
    arriving: &mut Arriving,
) -> Result<Option<Bytes>, Fault> {
    let length = match socket.read_u32().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        length => length? as usize,
    };
    if length > max_bytes {
        return Err(Fault::TooLarge(length));
    }
    let mut frame = Vec::new();
    while let missing @ 1.. = length - frame.len() {
        if frame.len() == frame.capacity() {
            frame.reserve_exact(missing.min(frame.len().max(FIRST_ALLOCATION_BYTES)));
        }
        match socket.read_buf(&mut (&mut frame).limit(missing)).await? {
            0 => return Err(Fault::CutShort),
            read => arriving.add(read),
        }
    }
    Ok(Some(frame.into()))
}

pub async fn write(socket: &mut (impl AsyncWrite + Unpin), parts: &[Bytes]) -> io::Result<()> {
    let mut slices = Vec::from_iter(parts.iter().map(|part| IoSlice::new(part)));
    let mut left = &mut slices[..];
    while !left.is_empty() {
        match socket.write_vectored(left).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut left, written),
        }
    }
    socket.flush().await
}

/// What a response needs of its request.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub api: &'static Api,
    pub version: i16,
    pub correlation_id: i32,
}

/// A request whose header has been read.
pub struct Request {
    pub envelope: Envelope,
    /// Shortened, and without control characters.
    pub client_id: String,
    /// Missing for an ApiVersions request that is too new to be read.
    pub body: Option<Bytes>,
}

impl Request {
    pub fn parse(frame: Bytes) -> Result<Self, Fault> {
        let mut fixed = frame.get(..8).ok_or(Fault::CutShort)?;
        let (key, version, correlation_id) = (fixed.get_i16(), fixed.get_i16(), fixed.get_i32());
        let api = APIS.iter().find(|api| api.key as i16 == key);
        let api = api.ok_or(Fault::Unsupported(key, version))?;
        let mut request = Self {
            envelope: Envelope {
                api,
                version,
                correlation_id,
            },
            client_id: String::new(),
            body: None,
        };
        if !api.versions.contains(&version) {
            request.envelope.version = 0;
            return (api.key == ApiKey::ApiVersions)
                .then_some(request)
                .ok_or(Fault::Unsupported(key, version));
        }
        let mut rest = &frame[8..];
        let length = rest.try_get_i16().or(Err(Fault::CutShort))?;
        let client_id = String::from_utf8_lossy(take(&mut rest, length.max(0) as usize)?);
        let printable = client_id.chars().filter(|it| !it.is_control());
        request.client_id = printable.collect();
        request
            .client_id
            .truncate(request.client_id.floor_char_boundary(MAX_CLIENT_ID_BYTES));
        if api.key.request_header_version(version) >= 2 {
            skip_tagged_fields(&mut rest)?;
        }
        request.body = Some(frame.slice(frame.len() - rest.len()..));
        Ok(request)
    }
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], Fault> {
    rest.split_off(..length).ok_or(Fault::CutShort)
}

fn skip_tagged_fields(rest: &mut &[u8]) -> Result<(), Fault> {
    let varint = |rest: &mut &[u8]| prost::decode_length_delimiter(rest).or(Err(Fault::CutShort));
    let count = varint(rest)?;
    if count > MAX_HEADER_TAGS {
        return Err(Fault::TooManyFields);
    }
    for _ in 0..count {
        let _tag = varint(rest)?;
        let size = varint(rest)?;
        take(rest, size)?;
    }
    Ok(())
}

impl Envelope {
    /// The frame that answers the request.
    pub fn seal(self, response: &impl Encodable, max_bytes: usize) -> Result<Bytes, Fault> {
        let unwritable = |cause| Fault::Unwritable(format!("{cause}"));
        let has_tags = self.api.key.response_header_version(self.version) >= 1;
        let length =
            4 + usize::from(has_tags) + response.compute_size(self.version).map_err(unwritable)?;
        if length > max_bytes {
            return Err(Fault::TooLarge(length));
        }
        let mut frame = BytesMut::with_capacity(4 + length);
        frame.put_u32(length as u32);
        frame.put_i32(self.correlation_id);
        frame.put_bytes(0, has_tags.into());
        response
            .encode(&mut frame, self.version)
            .map_err(unwritable)?;
        Ok(frame.freeze())
    }
}

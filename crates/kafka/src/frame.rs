//! Frames: a request from the socket, and a response from its message to bytes.

use std::io::{self, IoSlice};

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Encodable;
use millrace_broker::Arriving;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::fault::Fault;

/// A frame is given this much at first, and more only as its bytes arrive.
const FIRST_ALLOCATION_BYTES: usize = 1 << 20;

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
    pub key: ApiKey,
    pub version: i16,
    pub correlation_id: i32,
}

impl Envelope {
    /// The frame that answers the request.
    pub fn encode(self, response: &impl Encodable, max_bytes: usize) -> Result<Bytes, Fault> {
        let unwritable = |cause| Fault::Unwritable(format!("{cause}"));
        let has_tags = self.key.response_header_version(self.version) >= 1;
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

/// A future response, as the parts of its frame. A write without acknowledgements has no parts.
pub type Pending = BoxFuture<'static, Result<Vec<Bytes>, Fault>>;

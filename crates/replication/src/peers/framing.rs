//! A channel's messages on its socket.
//!
//! A frame is a length, the length's checksum, a length-delimited message, the message's payloads, each after its own
//! length, and a checksum. Payloads travel outside the message so that neither end copies them. A frame of length 0 only
//! shows that the sender is there.
//!
//! The last checksum leaves out the bytes that a batch's own checksum covers. So the sender need not read its batches,
//! and the receiver reads them once, in [`Request::has_damaged_batch`].

use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use millrace_record::{BATCH_PREFIX_BYTES, Batch, NodeId, checksum};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::wire::{Reply, Request, Versions, reply, request};

/// What the calling end sends first. HTTP/2, on the same port, begins with another letter.
pub const PREFACE: &[u8; 8] = b"MILLRACE";
/// The largest message between nodes. It is above the largest batch that any setting allows.
pub const MAX_MESSAGE_BYTES: usize = (1 << 30) + (4 << 20);

const LENGTH_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 4;
/// The most that a hello, or the answer to it, may take.
const MAX_GREETING_BYTES: usize = 4 << 10;
/// Frames that arrive whole within one read share a buffer of this size.
const READ_BYTES: usize = 64 << 10;
/// A write takes no more messages once it is this large.
const WRITE_BYTES: usize = 1 << 20;
/// A smaller payload is cheaper to copy than to name to the kernel.
const COPIED_BYTES: usize = 1 << 10;
/// An end with nothing to say sends an empty frame this often. One that cannot read or write gives up after `SILENCE`.
const PULSE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);

/// Has a message let go of the buffers that its parts lie in.
pub fn detach<M: Message + Default>(message: &mut M) {
    *message = M::decode(Bytes::from(message.encode_to_vec())).expect("it has just been encoded");
}

/// How frames are laid out. The first frame each way is always in version 1, because it says which the others are in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// The length has no checksum. A peer that knows no later version leaves out the last checksum, and passes over ours.
    V1,
    V2,
}

impl Framing {
    fn header_bytes(self) -> usize {
        match self {
            Self::V1 => LENGTH_BYTES,
            Self::V2 => LENGTH_BYTES + CHECKSUM_BYTES,
        }
    }

    /// Takes the first [`header_bytes`](Self::header_bytes) of the result.
    fn header(length: u32) -> [[u8; 4]; 2] {
        let length = length.to_be_bytes();
        [length, checksum([&length[..]]).to_be_bytes()]
    }
}

/// What is said of bytes that have changed on their way.
pub const DAMAGED: &str = "a message arrived damaged";

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, DAMAGED)
}

pub fn warn_of_damage(from: NodeId) {
    tracing::warn!(
        "{DAMAGED} from node {from}; if this goes on, check the network between the two"
    );
}

/// What a frame ends with.
fn trailer<'a>(
    message: &'a [u8],
    payloads: impl Iterator<Item = &'a Bytes>,
    are_batches: bool,
) -> [u8; CHECKSUM_BYTES] {
    let covered = payloads.map(|payload| match are_batches {
        true => &payload[..payload.len().min(BATCH_PREFIX_BYTES)],
        false => &payload[..],
    });
    checksum([message].into_iter().chain(covered)).to_be_bytes()
}

/// Whether the payload of an entry or a proposal is neither empty nor an intact batch.
pub fn is_damaged_batch(payload: &Bytes) -> bool {
    !payload.is_empty() && Batch::parse(payload.clone()).is_err()
}

impl Request {
    /// Whether a batch in it fails its own checksum. Nothing else vouches for a batch that has crossed a link.
    pub fn has_damaged_batch(&mut self) -> bool {
        self.carries_batches() && self.payloads().any(|payload| is_damaged_batch(payload))
    }
}

/// A message that may carry payloads.
pub trait Parcel: Message + Default {
    /// The versions that its sender speaks, if it is a hello or a welcome.
    fn versions(&self) -> Option<Versions>;
    /// Whether each of its payloads is a batch, or empty.
    fn carries_batches(&self) -> bool;
    fn payloads(&mut self) -> impl Iterator<Item = &mut Bytes>;
}

impl Parcel for Request {
    fn versions(&self) -> Option<Versions> {
        match &self.body {
            Some(request::Body::Hello(hello)) => hello.versions,
            _ => None,
        }
    }

    fn carries_batches(&self) -> bool {
        use request::Body::{Append, Proposal};
        matches!(self.body, Some(Append(_) | Proposal(_)))
    }

    fn payloads(&mut self) -> impl Iterator<Item = &mut Bytes> {
        let (entries, proposed) = match &mut self.body {
            Some(request::Body::Append(append)) => (&mut append.entries[..], None),
            Some(request::Body::Proposal(proposal)) => (&mut [][..], Some(&mut proposal.payload)),
            _ => (&mut [][..], None),
        };
        let appended = entries.iter_mut().map(|entry| &mut entry.payload);
        appended.chain(proposed)
    }
}

impl Parcel for Reply {
    fn versions(&self) -> Option<Versions> {
        match self.body {
            Some(reply::Body::Welcome(versions)) => Some(versions),
            _ => None,
        }
    }

    fn carries_batches(&self) -> bool {
        false
    }

    fn payloads(&mut self) -> impl Iterator<Item = &mut Bytes> {
        self.body.iter_mut().filter_map(|body| match body {
            reply::Body::Answer(answer) => Some(&mut answer.body),
            _ => None,
        })
    }
}

/// The frames of one write.
#[derive(Default)]
struct Outgoing {
    copied: Vec<u8>,
    /// Each with the length of `copied` that comes before it.
    shared: Vec<(usize, Bytes)>,
    bytes: usize,
}

impl Outgoing {
    fn push(&mut self, mut message: impl Parcel, framing: Framing) {
        let payloads = Vec::from_iter(message.payloads().map(std::mem::take));
        let header = self.reserve_header(framing);
        message
            .encode_length_delimited(&mut self.copied)
            .expect("a vector grows");
        let encoded = &self.copied[header.end..];
        let trailer = trailer(encoded, payloads.iter(), message.carries_batches());
        let mut length = encoded.len() + CHECKSUM_BYTES;
        for payload in payloads {
            length += LENGTH_BYTES + payload.len();
            self.copied.put_u32(payload.len() as u32);
            match payload.len() {
                ..COPIED_BYTES => self.copied.put_slice(&payload),
                _ => self.shared.push((self.copied.len(), payload)),
            }
        }
        self.copied.put_slice(&trailer);
        self.put_header(header, length);
        self.bytes += length;
    }

    /// Reserves a frame's header, and returns where the header lies.
    fn reserve_header(&mut self, framing: Framing) -> Range<usize> {
        let start = self.copied.len();
        self.copied.put_bytes(0, framing.header_bytes());
        start..self.copied.len()
    }

    fn put_header(&mut self, place: Range<usize>, length: usize) {
        let header = Framing::header(length as u32);
        self.copied[place.clone()].copy_from_slice(&header.as_flattened()[..place.len()]);
    }

    async fn write(self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut slices = Vec::with_capacity(2 * self.shared.len() + 1);
        let mut from = 0;
        for (until, payload) in &self.shared {
            slices.extend([&self.copied[from..*until], payload].map(IoSlice::new));
            from = *until;
        }
        slices.push(IoSlice::new(&self.copied[from..]));
        let mut left = &mut slices[..];
        while !left.is_empty() {
            match timeout(SILENCE, socket.write_vectored(left)).await?? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => IoSlice::advance_slices(&mut left, written),
            }
        }
        timeout(SILENCE, socket.flush()).await?
    }
}

/// Writes the first message of a channel: a hello, or the answer to it.
pub async fn greet(socket: &mut (impl AsyncWrite + Unpin), message: impl Parcel) -> io::Result<()> {
    let mut outgoing = Outgoing::default();
    outgoing.push(message, Framing::V1);
    outgoing.write(socket).await
}

/// Writes `messages` until they end. Those that are ready together share a system call.
pub async fn send(
    mut socket: impl AsyncWrite + Unpin,
    framing: Framing,
    messages: impl Stream<Item: Parcel>,
) -> io::Result<()> {
    let mut messages = pin!(messages.fuse());
    loop {
        let mut outgoing = Outgoing::default();
        match timeout(PULSE, messages.next()).await {
            Ok(Some(first)) => outgoing.push(first, framing),
            Ok(None) => return Ok(()),
            Err(_) => {
                let header = outgoing.reserve_header(framing);
                outgoing.put_header(header, 0);
            }
        }
        // One sync or one request wakes many Raft groups. This lets the others have their say.
        tokio::task::yield_now().await;
        while outgoing.bytes < WRITE_BYTES
            && let Some(Some(next)) = messages.next().now_or_never()
        {
            outgoing.push(next, framing);
        }
        outgoing.write(&mut socket).await?;
    }
}

/// The messages that arrive on a socket.
pub struct Incoming<R> {
    socket: R,
    buffer: BytesMut,
    framing: Framing,
}

impl<R: AsyncRead + Unpin> Incoming<R> {
    /// Reads the first message of a channel, which settles the framing. The caller bounds the time.
    ///
    /// No changed byte makes a peer pass for an old one, because that takes both a lower version and no checksum.
    pub async fn open<M: Parcel>(socket: R) -> io::Result<(M, Self)> {
        let mut incoming = Self {
            socket,
            buffer: BytesMut::new(),
            framing: Framing::V1,
        };
        let frame = incoming.frame(MAX_GREETING_BYTES).await?;
        let (greeting, is_verified) = unpack::<M>(frame)?;
        if greeting.versions().is_some_and(|theirs| theirs.max >= 2) {
            incoming.framing = Framing::V2;
        }
        incoming.require(is_verified)?;
        Ok((greeting, incoming))
    }

    /// The socket. Its other end must have sent nothing since the last message.
    pub fn into_socket(self) -> R {
        self.socket
    }

    /// The framing of both directions.
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// The next message. After a failure, or if this is cancelled, the socket is of no more use.
    pub async fn next<M: Parcel>(&mut self, max_bytes: usize) -> io::Result<M> {
        let mut frame = Bytes::new();
        while frame.is_empty() {
            frame = self.frame(max_bytes).await?;
        }
        let (message, is_verified) = unpack(frame)?;
        self.require(is_verified).and(Ok(message))
    }

    fn require(&self, is_verified: bool) -> io::Result<()> {
        let is_allowed = is_verified || self.framing == Framing::V1;
        is_allowed.then_some(()).ok_or_else(damaged)
    }

    /// All the messages, and then why there are no more.
    pub fn all<M: Parcel>(self, max_bytes: usize) -> impl Stream<Item = io::Result<M>> {
        stream::try_unfold(self, move |mut incoming| async move {
            Ok(Some((incoming.next(max_bytes).await?, incoming)))
        })
    }

    async fn frame(&mut self, max_bytes: usize) -> io::Result<Bytes> {
        let header_bytes = self.framing.header_bytes();
        while self.buffer.len() < header_bytes {
            if self.buffer.capacity() < READ_BYTES / 2 {
                self.buffer.reserve(READ_BYTES - self.buffer.len());
            }
            read_some(&mut self.socket, &mut self.buffer).await?;
        }
        let length = (&self.buffer[..]).get_u32();
        // Before anything is allocated or waited for.
        if self.buffer[..header_bytes] != Framing::header(length).as_flattened()[..header_bytes] {
            return Err(damaged());
        }
        self.buffer.advance(header_bytes);
        let length = length as usize;
        if length > max_bytes {
            return Err(io::Error::other("a frame is too long"));
        }
        if length <= self.buffer.len() {
            return Ok(self.buffer.split_to(length).freeze());
        }
        let mut frame = Vec::with_capacity(length);
        frame.put(&mut self.buffer);
        while let missing @ 1.. = length - frame.len() {
            read_some(&mut self.socket, &mut (&mut frame).limit(missing)).await?;
        }
        Ok(frame.into())
    }
}

/// A frame's message, and whether the frame had a checksum. A checksum that is there must hold.
fn unpack<M: Parcel>(frame: Bytes) -> io::Result<(M, bool)> {
    let mut rest = frame.clone();
    let mut message = M::decode_length_delimited(&mut rest).map_err(|_| damaged())?;
    let encoded = &frame[..frame.len() - rest.len()];
    for payload in message.payloads() {
        let length = rest.try_get_u32().map_err(|_| damaged())? as usize;
        if length > rest.len() {
            return Err(damaged());
        }
        *payload = rest.split_to(length);
    }
    if rest.is_empty() {
        return Ok((message, false));
    }
    let are_batches = message.carries_batches();
    let payloads = message.payloads().map(|payload| &*payload);
    match rest[..] == trailer(encoded, payloads, are_batches) {
        true => Ok((message, true)),
        false => Err(damaged()),
    }
}

async fn read_some(
    socket: &mut (impl AsyncRead + Unpin),
    into: &mut impl BufMut,
) -> io::Result<()> {
    match timeout(SILENCE, socket.read_buf(into)).await?? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests;

//! A lane's messages on its socket.
//!
//! A frame is a length, a length-delimited message, and then the message's payloads, each after its own length. Payloads
//! travel outside the message so that neither end copies them. An empty frame only shows that the sender is there.

use std::io::{self, IoSlice};
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::wire::{Reply, Request, reply, request};

/// What the calling end sends first. HTTP/2, on the same port, begins with another letter.
pub const PREFACE: &[u8; 8] = b"MILLRACE";

const LENGTH_BYTES: usize = 4;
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

/// A message that may carry payloads.
pub trait Parcel: Message + Default {
    fn payloads(&mut self) -> impl Iterator<Item = &mut Bytes>;
}

impl Parcel for Request {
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
    fn push(&mut self, mut message: impl Parcel) {
        let payloads = Vec::from_iter(message.payloads().map(std::mem::take));
        let start = self.copied.len();
        self.copied.put_u32(0);
        message
            .encode_length_delimited(&mut self.copied)
            .expect("a vector grows");
        let mut length = self.copied.len() - start - LENGTH_BYTES;
        for payload in payloads {
            length += LENGTH_BYTES + payload.len();
            self.copied.put_u32(payload.len() as u32);
            match payload.len() {
                ..COPIED_BYTES => self.copied.put_slice(&payload),
                _ => self.shared.push((self.copied.len(), payload)),
            }
        }
        (&mut self.copied[start..]).put_u32(length as u32);
        self.bytes += length;
    }

    async fn write(self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let (mut slices, mut from) = (Vec::with_capacity(2 * self.shared.len() + 1), 0);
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

/// Writes `messages` until they end. Those that are ready together share a system call.
pub async fn send(
    mut socket: impl AsyncWrite + Unpin,
    messages: impl Stream<Item: Parcel>,
) -> io::Result<()> {
    let mut messages = pin!(messages.fuse());
    loop {
        let mut outgoing = Outgoing::default();
        match timeout(PULSE, messages.next()).await {
            Ok(Some(first)) => outgoing.push(first),
            Ok(None) => return Ok(()),
            Err(_) => outgoing.copied.put_u32(0),
        }
        // One sync or one request wakes many Raft groups. This lets the others have their say.
        tokio::task::yield_now().await;
        while outgoing.bytes < WRITE_BYTES
            && let Some(Some(next)) = messages.next().now_or_never()
        {
            outgoing.push(next);
        }
        outgoing.write(&mut socket).await?;
    }
}

/// The messages that arrive on a socket.
pub struct Incoming<R> {
    socket: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> Incoming<R> {
    pub fn new(socket: R) -> Self {
        let buffer = BytesMut::new();
        Self { socket, buffer }
    }

    /// The next message. After a failure, or if this is cancelled, the socket is of no more use.
    pub async fn next<M: Parcel>(&mut self, max_bytes: usize) -> io::Result<M> {
        let mut frame = Bytes::new();
        while frame.is_empty() {
            frame = self.frame(max_bytes).await?;
        }
        let mut message = M::decode_length_delimited(&mut frame)?;
        for payload in message.payloads() {
            let length = frame.try_get_u32()? as usize;
            if length > frame.len() {
                return Err(io::Error::other("a payload is longer than its frame"));
            }
            *payload = frame.split_to(length);
        }
        Ok(message)
    }

    /// All the messages, and then why there are no more.
    pub fn all<M: Parcel>(self, max_bytes: usize) -> impl Stream<Item = io::Result<M>> {
        stream::try_unfold(self, move |mut incoming| async move {
            Ok(Some((incoming.next(max_bytes).await?, incoming)))
        })
    }

    async fn frame(&mut self, max_bytes: usize) -> io::Result<Bytes> {
        while self.buffer.len() < LENGTH_BYTES {
            if self.buffer.capacity() < READ_BYTES / 2 {
                self.buffer.reserve(READ_BYTES - self.buffer.len());
            }
            read_some(&mut self.socket, &mut self.buffer).await?;
        }
        let length = self.buffer.get_u32() as usize;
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
mod tests {
    use super::*;
    use crate::wire::{Append, Entry, Proposal};

    fn any_request(random: &mut fastrand::Rng) -> Request {
        let (kind, entries) = (random.u8(..3), random.usize(..4));
        let mut payload = || {
            let most = random
                .choice([1, 2 * COPIED_BYTES, 2 * READ_BYTES])
                .unwrap();
            let mut bytes = vec![0; random.usize(..most)];
            random.fill(&mut bytes);
            Bytes::from(bytes)
        };
        let body = match kind {
            0 => request::Body::Inquire(true),
            1 => request::Body::Proposal(Proposal {
                command: payload(),
                payload: payload(),
            }),
            _ => request::Body::Append(Append {
                entries: Vec::from_iter((0..entries).map(|_| Entry {
                    payload: payload(),
                    ..Entry::default()
                })),
                ..Append::default()
            }),
        };
        Request {
            id: random.u64(..),
            replica: 7,
            body: Some(body),
        }
    }

    #[tokio::test]
    async fn messages_arrive_as_sent_however_the_socket_cuts_them() {
        for (seed, room) in (0..).zip([7, 1000, READ_BYTES - 1, 4 * WRITE_BYTES]) {
            let mut random = fastrand::Rng::with_seed(seed);
            let sent = Vec::from_iter((0..100).map(|_| any_request(&mut random)));
            let (near, far) = tokio::io::duplex(room);
            let received = Incoming::new(far).all::<Request>(usize::MAX);
            let received = received.filter_map(async |it| it.ok()).collect::<Vec<_>>();
            let (ended, received) = tokio::join!(send(near, stream::iter(sent.clone())), received);
            assert!(ended.is_ok() && received == sent, "seed {seed}");
        }
    }

    #[tokio::test]
    async fn a_frame_that_is_cut_too_long_or_changed_is_an_error_or_another_message() {
        let request = Request {
            body: Some(request::Body::Proposal(Proposal {
                command: "head".into(),
                payload: "records".into(),
            })),
            ..Request::default()
        };
        let mut frame = Vec::new();
        let only = stream::iter([request.clone()]);
        send(&mut frame, only).await.unwrap();
        let read = async |bytes: &[u8], most| Incoming::new(bytes).next::<Request>(most).await.ok();
        let length = frame.len() - LENGTH_BYTES;
        assert_eq!(read(&frame, length).await.as_ref(), Some(&request));
        assert_eq!(read(&frame, length - 1).await, None);
        for at in 0..frame.len() {
            assert_eq!(read(&frame[..at], length).await, None);
            let mut changed = frame.clone();
            changed[at] ^= 0x7f;
            assert_ne!(read(&changed, length).await.as_ref(), Some(&request));
        }
    }

    #[tokio::test]
    async fn a_quiet_end_sends_an_empty_frame_and_the_other_passes_over_it() {
        let (near, mut far) = tokio::io::duplex(100);
        let mut frames = vec![1; LENGTH_BYTES];
        tokio::select! {
            ended = send(near, stream::pending::<Request>()) => panic!("{ended:?}"),
            read = far.read_exact(&mut frames) => drop(read.unwrap()),
        }
        let request = any_request(&mut fastrand::Rng::with_seed(0));
        let only = stream::iter([request.clone()]);
        send(&mut frames, only).await.unwrap();
        let read = Incoming::new(&frames[..]).next::<Request>(usize::MAX).await;
        assert!(read.unwrap() == request);
    }
}

//! Opens the channels to a peer, directly or through a relay.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use millrace_security::{Reader, Writer};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::Peers;
use super::channel::Channel;
use super::framing::{DAMAGED, Incoming, MAX_MESSAGE_BYTES, PREFACE, greet, send};
use super::link::Route;
use crate::Peer;
use crate::wire::{Farewell, Heartbeat, Hello, Reply, Request, reply, request};

const WELCOME_TIMEOUT: Duration = Duration::from_secs(3);
pub const SILENT: &str = "it is silent";

/// Every channel to one peer.
pub struct OpenChannels {
    pub route: Route,
    /// The runtime that opened the channels polls this one's socket.
    pub heartbeats: Opened,
    pub first_heartbeat: Heartbeat,
    /// One of each [`ChannelKind`](super::ChannelKind), in order. The main runtime polls their sockets.
    pub others: [Opened; 3],
}

impl OpenChannels {
    pub async fn to(
        peer: &Peer,
        relay: Option<&Peer>,
        peers: &Peers,
        cluster: Uuid,
    ) -> Result<Self, Farewell> {
        let open = |heartbeats| {
            let gate = peers.gate.clone();
            let address = relay.unwrap_or(peer).address.clone();
            let hello = Hello {
                is_for_relay: relay.is_some(),
                ..peers.hello(cluster, peer, heartbeats)
            };
            async move {
                // The name is resolved again each time, which may take longer than the peer has for its answer.
                let socket = gate.dial(&address).await?;
                in_time(Opened::over(socket, hello)).await
            }
        };
        let other = || {
            let task = AbortOnDropHandle::new(peers.runtimes.main.spawn(open(false)));
            task.map(|ended| ended.unwrap_or_else(|_| Err("this node is stopping".into())))
        };
        let (mut heartbeats, control, appends, calls) =
            tokio::try_join!(open(true), other(), other(), other())?;
        Ok(Self {
            route: relay.map_or(Route::Direct, |relay| Route::Through(relay.node)),
            first_heartbeat: in_time(heartbeats.next_heartbeat()).await?,
            heartbeats,
            others: [control, appends, calls],
        })
    }
}

async fn in_time<T>(answer: impl Future<Output = Result<T, Farewell>>) -> Result<T, Farewell> {
    timeout(WELCOME_TIMEOUT, answer).await.map_err(|_| SILENT)?
}

/// Writes what the calling end of a channel begins with.
pub async fn say_hello(output: &mut Writer, hello: Hello) -> io::Result<()> {
    output.write_all(PREFACE).await?;
    let hello = Request {
        body: Some(request::Body::Hello(hello)),
        ..Request::default()
    };
    greet(output, hello).await
}

/// A channel and its socket, which closes when this is dropped.
pub struct Opened {
    pub channel: Arc<Channel>,
    pub version: u32,
    replies: Incoming<Reader>,
    /// If this task fails, so does the next read.
    _sending: AbortOnDropHandle<io::Result<()>>,
}

impl Opened {
    async fn over((input, mut output): (Reader, Writer), hello: Hello) -> Result<Self, Farewell> {
        let (channel, requests) = Channel::new();
        say_hello(&mut output, hello).await?;
        let (answer, replies) = Incoming::open::<Reply>(input).await?;
        match answer.body {
            Some(reply::Body::Welcome(versions)) => {
                let sending = tokio::spawn(send(output, replies.framing(), requests.boxed()));
                Ok(Self {
                    channel,
                    version: versions.max,
                    replies,
                    _sending: AbortOnDropHandle::new(sending),
                })
            }
            Some(reply::Body::Farewell(farewell)) => Err(farewell),
            _ => Err(Farewell {
                reason: "it does not speak Millrace's peer protocol; check --peers".into(),
                is_objection: true,
            }),
        }
    }

    async fn next_reply(&mut self) -> Result<Reply, Farewell> {
        let reply: Reply = self.replies.next(MAX_MESSAGE_BYTES).await?;
        match reply.body {
            Some(reply::Body::Farewell(farewell)) => Err(farewell),
            _ => Ok(reply),
        }
    }

    /// Hands replies to their callers until a heartbeat comes or the channel fails.
    pub async fn next_heartbeat(&mut self) -> Result<Heartbeat, Farewell> {
        loop {
            let reply = self.next_reply().await?;
            match reply.body {
                Some(reply::Body::Heartbeat(heartbeat)) => return Ok(heartbeat),
                Some(body) => self.channel.deliver(reply.id, body),
                None => {}
            }
        }
    }
}

impl From<&str> for Farewell {
    fn from(reason: &str) -> Self {
        Self {
            reason: reason.into(),
            is_objection: false,
        }
    }
}

impl From<io::Error> for Farewell {
    fn from(cause: io::Error) -> Self {
        Self::from(match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                return Self {
                    reason: cause.to_string(),
                    is_objection: true,
                };
            }
            io::ErrorKind::UnexpectedEof => "it has hung up",
            io::ErrorKind::TimedOut => SILENT,
            io::ErrorKind::InvalidData => DAMAGED,
            _ => "the connection broke",
        })
    }
}

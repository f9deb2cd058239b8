//! Keeps one peer connected. The peer is up while all three channels are open, its heartbeats arrive, and it answers.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use millrace_pacing::Backoff;
use millrace_record::NodeId;
use millrace_security::{Reader, Writer};
use millrace_store::ReplicaId;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::channel::Channel;
use super::framing::{DAMAGED, Incoming, MAX_MESSAGE_BYTES, PREFACE, greet, send, warn_of_damage};
use super::link::{Connection, Link, WINDOW_BYTES};
use super::{Peers, STARTING};
use crate::Peer;
use crate::wire::{Farewell, Heartbeat, Hello, Reply, Request, reply, request};

const WELCOME_TIMEOUT: Duration = Duration::from_secs(3);
const REDIAL: Backoff = Backoff::millis(20, 350);

impl Link {
    /// Keeps the peer connected until the link is dropped.
    pub async fn maintain(&self, peers: &Peers, cluster: Uuid) {
        let connecting = self.connect_again_and_again(peers, cluster);
        self.dropped.run_until_cancelled(connecting).await;
        self.hang_up(peers);
    }

    /// Returns whether the peer was connected.
    fn hang_up(&self, peers: &Peers) -> bool {
        let Some(connection) = self.connection.send_replace(None) else {
            return false;
        };
        connection.window.close();
        connection.channels.iter().for_each(|it| it.close());
        peers.clock.hear(self.peer.node, None);
        peers.witness.see_off(self.peer.node);
        peers.leaders.forget(self.peer.node);
        peers.liveness.send_replace(());
        true
    }

    fn hear(&self, peers: &Peers, mut heartbeat: Heartbeat) {
        if let Some(report) = heartbeat.report.take() {
            // A copy, or the report would keep the channel's buffer.
            *self.report.lock() = Bytes::copy_from_slice(&report);
        }
        if let Some(health) = heartbeat.health.take() {
            *self.health.lock() = Arc::new(health);
        }
        *self.unreached.lock() = heartbeat.unreached.drain(..).map(NodeId).collect();
        peers.clock.hear(self.peer.node, heartbeat.clock_ms);
        if let Some(point) = heartbeat.synced {
            peers.witness.see(&self.peer, point);
        }
        self.is_retiring.store(heartbeat.retiring, Relaxed);
        self.is_damaged.store(heartbeat.damaged, Relaxed);
        if self.is_full.swap(heartbeat.full, Relaxed) != heartbeat.full {
            peers.liveness.send_replace(());
        }
        peers.leaders.hear(self.peer.node, heartbeat);
    }

    async fn connect_again_and_again(&self, peers: &Peers, cluster: Uuid) {
        let Peer { node, address, .. } = &self.peer;
        let mut backoff = REDIAL;
        let mut was_turned_away = false;
        loop {
            let Err(failure) = self.connect(peers, cluster).await;
            if failure.reason == DAMAGED {
                warn_of_damage(*node);
            }
            if self.hang_up(peers) {
                tracing::info!("node {node} is down: {}", failure.reason);
                backoff = REDIAL;
            }
            // A peer that has answered is about to call, and to say where it last saw this node's folder.
            if !failure.is_objection && failure.reason != STARTING {
                peers.witness.excuse(*node);
            }
            // A byte that changes in a handshake can pass for an objection, but not twice in a row.
            let is_repeated = std::mem::replace(&mut was_turned_away, failure.is_objection);
            let objection = (failure.is_objection && is_repeated).then_some(failure.reason);
            if std::mem::replace(&mut *self.objection.lock(), objection.clone()) != objection
                && let Some(objection) = objection
            {
                tracing::warn!("cannot join node {node} at {address}: {objection}");
            }
            drop(timeout(backoff.pause(), self.heard_from.notified()).await);
        }
    }

    /// Returns when the connection fails.
    async fn connect(&self, peers: &Peers, cluster: Uuid) -> Result<Infallible, Farewell> {
        let dial = || peers.gate.dial(&self.peer.address);
        // The name is resolved again each time, which may take longer than the peer has for its answer.
        let (control, appends, calls) = tokio::try_join!(dial(), dial(), dial())?;
        let open =
            |socket, heartbeats| Opened::over(socket, peers.hello(cluster, &self.peer, heartbeats));
        let opening = async {
            let (mut control, appends, calls) = tokio::try_join!(
                open(control, true),
                open(appends, false),
                open(calls, false)
            )?;
            let first_heartbeat = control.next_heartbeat().await?;
            Ok::<_, Farewell>((control, appends, calls, first_heartbeat))
        };
        let silent = |_| "it is silent";
        let (mut control, appends, calls, first_heartbeat) =
            timeout(WELCOME_TIMEOUT, opening).await.map_err(silent)??;
        *self.health.lock() = Arc::default();
        // The peer's claims come first, or this node would think that the peer's Raft groups need elections.
        self.hear(peers, first_heartbeat);
        let channels = [&control, &appends, &calls].map(|opened| opened.channel.clone());
        let connection = Connection {
            since: Instant::now(),
            version: calls.version,
            channels,
            window: Arc::new(Semaphore::new(WINDOW_BYTES)),
        };
        self.connection.send_replace(Some(Arc::new(connection)));
        *self.objection.lock() = None;
        peers.liveness.send_replace(());
        tracing::info!("node {} is up", self.peer.node);

        let mut readers = JoinSet::new();
        for mut opened in [appends, calls] {
            readers.spawn(async move { opened.next_heartbeat().await.err() });
        }
        let patience = peers.settings.node_timeout;
        let unanswered = until_unanswered(control.channel.clone(), patience);
        readers.spawn(async { Some(unanswered.await) });
        loop {
            let waiting_since = boot_time::Instant::now();
            tokio::select! {
                heartbeat = timeout(patience, control.next_heartbeat()) => {
                    // The peer has hung up by now, and the claims and the time in its last heartbeats are stale.
                    if waiting_since.elapsed() > 3 * patience {
                        return Err("this node was paused".into());
                    }
                    self.hear(peers, heartbeat.map_err(silent)??);
                }
                Some(ended) = readers.join_next() => {
                    return Err(ended.ok().flatten().unwrap_or_else(|| "it broke the protocol".into()));
                }
            }
        }
    }
}

/// Heartbeats still arrive when only the way to the peer is cut, so the peer is also asked about a replica that it
/// cannot have.
async fn until_unanswered(channel: Arc<Channel>, patience: Duration) -> Farewell {
    loop {
        tokio::time::sleep(patience).await;
        // Twice as long, because this queues behind other requests and heartbeats do not.
        if let Ok(refusal) = channel.send(ReplicaId::NODE, request::Body::Inquire(true))
            && timeout(2 * patience, refusal).await.is_err()
        {
            return "it does not answer".into();
        }
    }
}

/// A channel and its socket, which closes when this is dropped.
struct Opened {
    channel: Arc<Channel>,
    version: u32,
    replies: Incoming<Reader>,
    /// If this task fails, so does the next read.
    _sending: AbortOnDropHandle<io::Result<()>>,
}

impl Opened {
    async fn over((input, mut output): (Reader, Writer), hello: Hello) -> Result<Self, Farewell> {
        let (channel, requests) = Channel::new();
        output.write_all(PREFACE).await?;
        let hello = Request {
            body: Some(request::Body::Hello(hello)),
            ..Request::default()
        };
        greet(&mut output, hello).await?;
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
    async fn next_heartbeat(&mut self) -> Result<Heartbeat, Farewell> {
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
            io::ErrorKind::TimedOut => "it is silent",
            io::ErrorKind::InvalidData => DAMAGED,
            _ => "the connection broke",
        })
    }
}

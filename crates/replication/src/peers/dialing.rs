//! Keeps one peer connected. The peer is up while all its channels are open, its heartbeats arrive, and it answers.
//!
//! This runs on the heartbeats' own thread. See `runtimes`.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_metrics::METRICS;
use millrace_pacing::Backoff;
use millrace_store::ReplicaId;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::channel::Channel;
use super::framing::{DAMAGED, warn_of_damage};
use super::link::{Connection, Link, Route, WINDOW_BYTES};
use super::opening::{OpenChannels, SILENT};
use super::{Peers, STARTING, relay};
use crate::Peer;
use crate::wire::{Farewell, Heartbeat, request};

const REDIAL: Backoff = Backoff::millis(20, 350);
/// The pauses between tries of the direct link, while a relay stands in for it.
const REDIAL_BESIDE_RELAY: Backoff = Backoff::millis(250, 2000);
/// The node timeouts for which a direct link must carry heartbeats before it takes over from a relay. Each change of
/// route fails the calls under way, so a link that comes and goes is left alone.
const TRIAL_TIMEOUTS: u32 = 3;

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
        peers.clock.forget(self.peer.node);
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
        *self.routes.lock() = heartbeat.routes.drain(..).map(Route::decode).collect();
        peers.clock.hear(self.peer.node, heartbeat.clock_ms);
        if let Some(point) = heartbeat.synced {
            peers.witness.see(&self.peer, point);
        }
        self.is_retiring.store(heartbeat.retiring, Relaxed);
        self.is_damaged.store(heartbeat.damaged, Relaxed);
        let has_opened = self.is_opening.swap(heartbeat.opening, Relaxed) && !heartbeat.opening;
        if self.is_full.swap(heartbeat.full, Relaxed) != heartbeat.full || has_opened {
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
                METRICS.peer_disconnects.inc();
                backoff = REDIAL;
            }
            // A peer that has answered is about to call, and to say where it last saw this node's folder.
            if !is_answer(&failure) {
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

    /// Returns when the connection fails. A connection through a relay lasts only until the direct link works again.
    async fn connect(&self, peers: &Peers, cluster: Uuid) -> Result<Infallible, Farewell> {
        let mut channels = self.open_by_any_route(peers, cluster).await?;
        if let Route::Through(relay) = channels.route {
            let Peer { node, address, .. } = &self.peer;
            tracing::warn!("cannot reach node {node} at {address}, and goes through node {relay}");
            channels = tokio::select! {
                Err(failure) = self.stay_connected(peers, channels) => return Err(failure),
                direct = self.open_directly_at_last(peers, cluster) => direct,
            };
            self.hang_up(peers);
        }
        self.stay_connected(peers, channels).await
    }

    /// A relay is tried once the peer itself has failed to answer. A failure is always that of the direct attempt.
    async fn open_by_any_route(
        &self,
        peers: &Peers,
        cluster: Uuid,
    ) -> Result<OpenChannels, Farewell> {
        let mut direct = pin!(OpenChannels::to(&self.peer, None, peers, cluster));
        let failure = match timeout(peers.settings.node_timeout, &mut direct).await {
            Ok(Err(failure)) if !is_answer(&failure) => Some(failure),
            Ok(answered) => return answered,
            Err(_) => None,
        };
        if let Some(relay) = relay::find(peers, self.peer.node)
            && let Ok(relayed) =
                OpenChannels::to(&self.peer, Some(&relay.peer), peers, cluster).await
        {
            // A peer that has only just started failed the first attempt too, and its link is sound.
            let again = OpenChannels::to(&self.peer, None, peers, cluster);
            return match timeout(peers.settings.node_timeout / 2, again).await {
                Ok(Ok(direct)) => Ok(direct),
                Ok(Err(_)) | Err(_) => Ok(relayed),
            };
        }
        match failure {
            Some(failure) => Err(failure),
            None => direct.await,
        }
    }

    async fn open_directly_at_last(&self, peers: &Peers, cluster: Uuid) -> OpenChannels {
        let mut backoff = REDIAL_BESIDE_RELAY;
        loop {
            sleep(backoff.pause()).await;
            // The trial uses up the heartbeat that lists all the peer's claims, so its channels are not kept.
            if self.try_direct_link(peers, cluster).await.is_ok()
                && let Ok(direct) = OpenChannels::to(&self.peer, None, peers, cluster).await
            {
                return direct;
            }
        }
    }

    async fn try_direct_link(&self, peers: &Peers, cluster: Uuid) -> Result<(), Farewell> {
        let patience = peers.settings.node_timeout;
        let opened = OpenChannels::to(&self.peer, None, peers, cluster).await?;
        let mut heartbeats = opened.heartbeats;
        let end = Instant::now() + TRIAL_TIMEOUTS * patience;
        while Instant::now() < end {
            let heartbeat = timeout(patience, heartbeats.next_heartbeat()).await;
            heartbeat.map_err(|_| SILENT)??;
        }
        Ok(())
    }

    /// Counts the peer as up, and takes in its heartbeats until a channel fails.
    async fn stay_connected(
        &self,
        peers: &Peers,
        channels: OpenChannels,
    ) -> Result<Infallible, Farewell> {
        let mut heartbeats = channels.heartbeats;
        *self.health.lock() = Arc::default();
        // The peer's claims come first, or this node would think that the peer's Raft groups need elections.
        self.hear(peers, channels.first_heartbeat);
        let connection = Connection {
            since: Instant::now(),
            route: channels.route,
            version: heartbeats.version,
            channels: channels.others.each_ref().map(|it| it.channel.clone()),
            window: Arc::new(Semaphore::new(WINDOW_BYTES)),
        };
        self.connection.send_replace(Some(Arc::new(connection)));
        *self.objection.lock() = None;
        peers.liveness.send_replace(());
        tracing::info!("node {} is up", self.peer.node);

        let mut readers = JoinSet::new();
        for mut opened in channels.others {
            let reading = async move { opened.next_heartbeat().await.err() };
            readers.spawn_on(reading, &peers.runtimes.main);
        }
        let patience = peers.settings.node_timeout;
        let unanswered = until_unanswered(heartbeats.channel.clone(), patience);
        readers.spawn(async { Some(unanswered.await) });
        loop {
            let waiting_since = boot_time::Instant::now();
            tokio::select! {
                heartbeat = timeout(patience, heartbeats.next_heartbeat()) => {
                    // The peer has hung up by now, and the claims and the time in its last heartbeats are stale.
                    if waiting_since.elapsed() > 3 * patience {
                        return Err("this node was paused".into());
                    }
                    self.hear(peers, heartbeat.map_err(|_| SILENT)??);
                }
                Some(ended) = readers.join_next() => {
                    return Err(ended.ok().flatten().unwrap_or_else(|| "it broke the protocol".into()));
                }
            }
        }
    }
}

/// Whether the peer itself has turned this node away, so that the way to the peer is sound.
fn is_answer(failure: &Farewell) -> bool {
    failure.is_objection || failure.reason == STARTING
}

/// Heartbeats still arrive when only the way to the peer is cut, or when the peer's main runtime hangs. So the peer is
/// also asked about a replica that it cannot have.
async fn until_unanswered(channel: Arc<Channel>, patience: Duration) -> Farewell {
    loop {
        sleep(patience).await;
        // Twice as long, because this waits for the peer's main runtime to poll its sockets, and heartbeats do not.
        if let Ok(refusal) = channel.send(ReplicaId::NODE, request::Body::Inquire(true))
            && timeout(2 * patience, refusal).await.is_err()
        {
            return "it does not answer".into();
        }
    }
}

//! Keeps track of when a majority last answered this node, so that a node that is cut off stops serving records.
//!
//! 1. Node 3 is cut off, with a replica of a topic and a copy of the users.
//! 2. The other nodes trim the topic, delete it, or revoke a login.
//! 3. Node 3 cannot know, so only a limit on the time ends its serving of those records to that user.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use boot_time::Instant;
use millrace_error::Error;
use millrace_pacing::next_tick;
use millrace_record::{NodeId, now_ms};
use millrace_replication::{GroupPlan, Replication};
use millrace_store::Store;
use prost::Message;

use crate::node_keys::{self, TIME};
use crate::presence::{Presence, TICK};
use crate::state::GROUP;
use crate::{Catalog, JoinError, MetadataClient};

/// How often a node has a majority confirm its copy of the metadata, unless the limit on stale reads is short.
const CONFIRM_INTERVAL: Duration = Duration::from_secs(2);
/// How often a node stores the time of the last confirmation.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// How often a lone node stores what its clock shows.
const LONE_SAVE_INTERVAL: Duration = Duration::from_secs(600);
/// A lone node cannot tell a long stop from a clock that is ahead at its start, so a longer stop counts as a step.
const MAX_LONE_STOP_MS: i64 = 3_600_000;

/// What a node remembers of the time across a restart.
#[derive(Message)]
struct TimeRecord {
    /// When a majority last answered the node, by the node's clock. Missing on a lone node.
    #[prost(int64, optional, tag = "1")]
    confirmed_ms: Option<i64>,
    /// The steps of its clock while it was alone: what it showed before and after each.
    #[prost(int64, repeated, tag = "2")]
    steps_from_ms: Vec<i64>,
    #[prost(int64, repeated, tag = "3")]
    steps_to_ms: Vec<i64>,
    /// What the node's clock showed when this record was stored. Missing unless the node was alone.
    #[prost(int64, optional, tag = "4")]
    alone_at_ms: Option<i64>,
}

/// Takes up what the folder remembers, so that a restart neither renews stale reads nor hides a step of the clock.
pub async fn recall(store: &Store, replication: &Replication) -> Result<Presence, JoinError> {
    let record: TimeRecord = node_keys::load(store, TIME).await?.unwrap_or_default();
    let steps = record.steps_from_ms.into_iter().zip(record.steps_to_ms);
    let stop = record.alone_at_ms.map(|from_ms| (from_ms, now_ms()));
    // A clock that has gone back is a step too, or an earlier step forward would hold up retention until it was
    // reached.
    let is_plain = |ms: i64| (0..=MAX_LONE_STOP_MS).contains(&ms);
    let step = stop.filter(|&(from_ms, to_ms)| !is_plain(to_ms.saturating_sub(from_ms)));
    if let Some((from_ms, to_ms)) = step {
        tracing::info!(
            "the clock has moved by {:+} s since this node last ran; no other node can confirm that, so retention does not count it",
            to_ms.saturating_sub(from_ms) / 1000
        );
    }
    replication.clock().recall_steps(steps.chain(step));
    let away_ms = record.confirmed_ms.map_or(0, |ms| now_ms().abs_diff(ms));
    let away = Duration::from_millis(away_ms);
    Ok(Presence::new(Instant::now(), away))
}

/// This node's contact with the others.
pub struct MajorityContact {
    pub(crate) metadata: Arc<MetadataClient>,
}

impl MajorityContact {
    /// Refuses to serve a partition's records once this node has been without a majority, or outvoted, for too long.
    pub fn check_reads(&self, partition: &GroupPlan) -> Result<(), Error> {
        let metadata = &self.metadata;
        let now = Instant::now();
        let replication = &metadata.replication;
        let limit = metadata.node.settings.max_stale_reads;
        let side = metadata.split.check_outvoted(limit);
        side.map_err(Error::unavailable)?;
        let (is_unconfirmed, long_gone) = {
            let presence = metadata.router.presence.lock();
            let voters = partition.members[..partition.voters].iter();
            let unseen = voters.filter(|it| presence.unseen_for(it.node, now) > limit);
            let unseen = Vec::from_iter(unseen.map(|it| it.node));
            (presence.unconfirmed_for(now) > limit, unseen)
        };
        let is_down = |node: &&NodeId| !replication.is_up(**node);
        // A majority of the partition's replicas can trim it without this node.
        let is_abandoned = long_gone.iter().filter(is_down).count() * 2 > partition.voters
            && replication.leader(partition.id).is_none();
        if !is_unconfirmed && !is_abandoned {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "node {} has been cut off from the majority for over {}, so it cannot tell what has been deleted or revoked; use another node, see `millrace cluster status`, or to read its copy all the same raise stale.reads.max.ms",
            replication.node(),
            humantime::format_duration(limit)
        )))
    }

    /// Whether this node has been paused or suspended, and no majority has answered it since.
    pub fn is_resuming(&self) -> bool {
        let mut presence = self.metadata.router.presence.lock();
        presence.is_resuming(Instant::now())
    }

    pub(crate) async fn keep(&self, catalog: &Catalog) -> Infallible {
        tokio::select! {
            never = self.tick(catalog) => never,
            never = self.confirm() => never,
            never = self.save(catalog) => never,
        }
    }

    async fn tick(&self, catalog: &Catalog) -> Infallible {
        let metadata = &self.metadata;
        loop {
            let (cut_off, mut up) = {
                let state = catalog.state.read();
                let cut_off = metadata.router.missing_majority(&state.metadata).is_some();
                (cut_off, Vec::from_iter(state.nodes.keys().copied()))
            };
            up.retain(|&node| metadata.replication.is_up(node));
            {
                let mut presence = metadata.router.presence.lock();
                let now = Instant::now();
                presence.tick(now, cut_off);
                presence.see(now, up);
            }
            next_tick(TICK).await;
        }
    }

    async fn confirm(&self) -> Infallible {
        let metadata = &self.metadata;
        let interval = CONFIRM_INTERVAL.min(metadata.node.settings.max_stale_reads / 10);
        loop {
            let asked = Instant::now();
            let is_due = {
                let mut presence = metadata.router.presence.lock();
                !presence.is_trusted(asked) || presence.unconfirmed_for(asked) >= interval
            };
            if is_due && metadata.replication.catch_up(GROUP).await.is_ok() {
                metadata.router.presence.lock().confirm(asked);
            }
            next_tick(TICK).await;
        }
    }

    async fn save(&self, catalog: &Catalog) -> Infallible {
        let metadata = &self.metadata;
        let clock = self.metadata.replication.clock();
        let mut saved_steps = clock.steps();
        let mut saved_at = None::<Instant>;
        loop {
            next_tick(TICK).await;
            // The clock is read before its steps, so that what is stored never lies past a step that is not.
            let clock_ms = now_ms();
            let steps = clock.steps();
            let now = Instant::now();
            let is_alone = catalog.state.read().nodes.len() == 1;
            let unconfirmed_for = metadata.router.presence.lock().unconfirmed_for(now);
            let is_confirmed_anew = !is_alone
                && unconfirmed_for <= CONFIRM_INTERVAL
                && metadata.router.presence.lock().is_trusted(now)
                && saved_at.is_none_or(|at| now - at >= SAVE_INTERVAL);
            let is_due_alone = is_alone && saved_at.is_none_or(|at| now - at >= LONE_SAVE_INTERVAL);
            if !is_confirmed_anew && !is_due_alone && steps == saved_steps {
                continue;
            }
            let (steps_from_ms, steps_to_ms) = steps.iter().copied().unzip();
            let confirmed_ms = clock_ms.saturating_sub(unconfirmed_for.as_millis() as i64);
            let record = TimeRecord {
                confirmed_ms: (!is_alone).then_some(confirmed_ms),
                steps_from_ms,
                steps_to_ms,
                alone_at_ms: is_alone.then_some(clock_ms),
            };
            // A store that cannot fsync stops the node by itself.
            _ = node_keys::save(&metadata.node.store, TIME, &record).await;
            (saved_steps, saved_at) = (steps, Some(now));
        }
    }
}

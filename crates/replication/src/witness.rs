//! Notices a node whose folder has gone back to an earlier state, such as a snapshot of its virtual machine.
//!
//! Nothing in such a folder shows it, so each node remembers how far its peers' folders have got, and tells them whenever
//! it connects. A node that is told of a point that its folder never reached sets the folder aside. Otherwise:
//!
//! 1. Nodes 1 and 2 sync a record while node 3 is down, and it is acknowledged.
//! 2. Node 2 goes back to a snapshot from before the record, and node 1 restarts.
//! 3. Node 2 votes for node 3, which leads without the record and has node 1 drop it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use millrace_record::{NodeId, now_ms};
use millrace_store::{Changes, OldFolder, ReplicaId, Space, Store, StoreError};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::Peer;
use crate::wire::{Run, Sighting, SyncPoint};

const RUN: &[u8] = b"run";
const SEEN: &[u8] = b"seen";
/// A peer that has missed more starts than this is not believed.
const REMEMBERED_RUNS: usize = 1024;
/// How long a starting node waits for peers that neither call it nor refuse its call.
const HEARING: Duration = Duration::from_secs(1);

/// The times that one folder has been opened, by number.
struct Runs(BTreeMap<u64, Run>);

impl Runs {
    /// Whether a folder whose journal now ends at `end` has been at `point`.
    fn reach(&self, point: &SyncPoint, end: u64) -> bool {
        let Some(run) = self.0.get(&point.run) else {
            return self.0.keys().next().is_some_and(|&first| point.run < first);
        };
        let next = self.0.get(&(point.run + 1));
        run.id == point.run_id && point.position <= next.map_or(end, |next| next.start)
    }
}

/// The values of those of the node's `keys` that are `name` and a number, by that number.
pub fn numbered<T: Message + Default>(keys: &[(Bytes, Bytes)], name: &[u8]) -> BTreeMap<u64, T> {
    let decode = |(key, value): &(Bytes, Bytes)| {
        let number = key.strip_prefix(name)?.try_get_u64().ok()?;
        Some((number, T::decode(&value[..]).ok()?))
    };
    keys.iter().filter_map(decode).collect()
}

/// Sets or deletes a key that [`numbered`] reads. The change is durable after the next checkpoint.
pub fn set_numbered(store: &Store, name: &[u8], number: u64, value: Option<&impl Message>) {
    let mut changes = Changes::new(ReplicaId::NODE);
    let key = [name, &number.to_be_bytes()];
    let value = value.map(|it| it.encode_to_vec().into());
    changes.set(Space::State, &key.concat(), value);
    store.commit(changes);
}

/// How far this node's folder has got, and how far it has seen its peers' folders get.
pub struct Witness {
    store: Arc<Store>,
    runs: OnceLock<Runs>,
    seen: Mutex<BTreeMap<u64, Sighting>>,
    /// The peers that have had their say on this folder since it was opened, or are down.
    heard: watch::Sender<BTreeSet<NodeId>>,
}

impl Witness {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            runs: OnceLock::new(),
            seen: Mutex::default(),
            heard: watch::Sender::default(),
        }
    }

    /// Records a new run, durably. Nothing may have been appended since the folder was opened.
    pub async fn begin_run(&self, keys: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        let store = &self.store;
        let mut runs = numbered::<Run>(keys, RUN);
        let number = runs.keys().next_back().map_or(1, |last| last + 1);
        let run = Run {
            id: uuid::Uuid::new_v4().as_u64_pair().1,
            start: store.disk().synced(),
        };
        set_numbered(store, RUN, number, Some(&run));
        runs.insert(number, run);
        while runs.len() > REMEMBERED_RUNS
            && let Some((oldest, _)) = runs.pop_first()
        {
            set_numbered(store, RUN, oldest, None::<&Run>);
        }
        store.checkpoint().await?;
        *self.seen.lock() = numbered(keys, SEEN);
        self.runs.get_or_init(|| Runs(runs));
        Ok(())
    }

    /// Where this node's folder is now.
    pub fn own_point(&self) -> Option<SyncPoint> {
        let (&number, run) = self.runs.get()?.0.last_key_value()?;
        Some(SyncPoint {
            run: number,
            run_id: run.id,
            position: self.store.disk().synced(),
            time_ms: now_ms(),
        })
    }

    /// Where a peer's folder was last seen.
    pub fn point_of(&self, peer: &Peer) -> Option<SyncPoint> {
        let seen = self.seen.lock();
        let sighting = seen.get(&peer.node.0.into())?;
        let is_same_folder = sighting.incarnation == peer.incarnation.as_bytes()[..];
        sighting.point.filter(|_| is_same_folder)
    }

    /// When a node's last heartbeat was sent, by that node's clock.
    pub fn last_heard_ms(&self, node: NodeId) -> Option<i64> {
        Some(self.seen.lock().get(&node.0.into())?.point?.time_ms)
    }

    /// Takes in a heartbeat, from a peer that has accepted what this node remembered of it.
    pub fn see(&self, peer: &Peer, point: SyncPoint) {
        let known = self.point_of(peer).unwrap_or_default();
        let is_same_run = (known.run, known.run_id) == (point.run, point.run_id);
        let sighting = Sighting {
            incarnation: Bytes::copy_from_slice(peer.incarnation.as_bytes()),
            point: Some(SyncPoint {
                // A reply on another channel may have overtaken the heartbeat.
                position: point.position.max(known.position * u64::from(is_same_run)),
                ..point
            }),
        };
        if !is_same_run || point.position > known.position {
            set_numbered(&self.store, SEEN, peer.node.0.into(), Some(&sighting));
        }
        self.seen.lock().insert(peer.node.0.into(), sighting);
        if !is_same_run {
            self.hurry();
        }
    }

    /// Takes in the position that came with a peer's reply to an append. The next heartbeat stores the position.
    pub fn see_reply(&self, peer: NodeId, position: u64) {
        let mut seen = self.seen.lock();
        let sighting = seen.get_mut(&peer.0.into());
        if let Some(point) = sighting.and_then(|it| it.point.as_mut()) {
            point.position = point.position.max(position);
        }
    }

    /// Stores at once all that is known of a peer that has gone down.
    pub fn see_off(&self, peer: NodeId) {
        let sighting = self.seen.lock().get(&peer.0.into()).cloned();
        set_numbered(&self.store, SEEN, peer.0.into(), sighting.as_ref());
        self.hurry();
    }

    /// Has the keys that have been set made durable now.
    pub fn hurry(&self) {
        // The first poll asks for the checkpoint.
        self.store.checkpoint().now_or_never();
    }

    /// Hears where a peer last saw this folder. If the folder has never been there, it is set aside, and this returns false.
    pub fn answer_for(&self, peer: NodeId, remembered: Option<SyncPoint>) -> bool {
        if let Some((point, runs)) = remembered.zip(self.runs.get())
            && !runs.reach(&point, self.store.disk().synced())
        {
            tracing::error!(
                "node {peer} has seen this node's data folder further on than it is now"
            );
            self.store.set_aside().disown();
            return false;
        }
        self.excuse(peer);
        true
    }

    /// Stops waiting to hear from a peer.
    pub fn excuse(&self, peer: NodeId) {
        self.heard.send_if_modified(|heard| heard.insert(peer));
    }

    /// Resolves once each of `peers` has been heard or excused, or after a second.
    pub async fn await_all(&self, peers: &[NodeId]) {
        let mut heard = self.heard.subscribe();
        let all = heard.wait_for(|heard| peers.iter().all(|peer| heard.contains(peer)));
        drop(tokio::time::timeout(HEARING, all).await);
    }
}

/// Whether a folder that has been set aside holds all that it ever synced, given where a peer last saw it.
pub fn is_whole(old: &OldFolder, seen: &Bytes) -> bool {
    let keys = Vec::from_iter(old.keys(ReplicaId::NODE, Space::State));
    let point = SyncPoint::decode(&seen[..]).ok().filter(|it| it.run > 0);
    let reaches = |(point, end)| Runs(numbered(&keys, RUN)).reach(&point, end);
    point.zip(old.whole_up_to).is_some_and(reaches)
}

/// A time before which a folder that has been set aside has all its writes in a checkpoint.
pub fn checkpointed_at_ms(old: &OldFolder) -> Option<i64> {
    let keys = Vec::from_iter(old.keys(ReplicaId::NODE, Space::State));
    let sightings = numbered::<Sighting>(&keys, SEEN).into_values();
    sightings.filter_map(|it| Some(it.point?.time_ms)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_reached_only_the_points_of_its_own_runs() {
        let run = |id, start| Run { id, start };
        let runs = Runs([(5, run(55, 100)), (6, run(66, 200))].into());
        for (run, run_id, position, is_reached) in [
            (6, 66, 250, true),
            (5, 55, 200, true),
            (4, 44, 90, true),
            // A running machine has gone back.
            (6, 66, 251, false),
            // A copy was made in run 5, and has been started once.
            (5, 55, 201, false),
            (6, 67, 210, false),
            (7, 77, 210, false),
        ] {
            let point = SyncPoint {
                run,
                run_id,
                position,
                time_ms: 0,
            };
            assert_eq!(runs.reach(&point, 250), is_reached, "{point:?}");
        }
    }
}

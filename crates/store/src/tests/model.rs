//! Drives the store and a model through the same random steps, with crashes at any point. Files are reclaimed
//! all along, so one that went too early shows as a read that fails.
//!
//! After a crash the store must hold the keys and purges of some checkpoint no older than the last one confirmed, and
//! the frames up to some point no earlier than the last one confirmed or that checkpoint.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use super::{Folder, point};
use crate::fs::simulated::SimulatedFileSystem;
use crate::{Changes, EntryId, Frame, Location, ReplicaId, Space, Store, StoreError, Vote};

const SEEDS: u64 = 60;
const CRASHES: usize = 8;

#[derive(Clone, Default, PartialEq)]
struct Replica {
    vote: Option<Vote>,
    purged: Option<EntryId>,
    entries: BTreeMap<u64, Frame>,
    /// Each key's value is the location of this frame.
    keys: BTreeMap<Bytes, Frame>,
}

type Model = BTreeMap<ReplicaId, Replica>;

#[derive(Clone)]
enum Step {
    Append(Frame),
    Truncate(ReplicaId, u64),
    Vote(ReplicaId, Vote),
    Purge(ReplicaId, EntryId),
    SetKey(ReplicaId, Bytes, Option<Frame>),
    Remove(ReplicaId),
    Checkpoint,
}

impl Step {
    fn apply(&self, model: &mut Model) {
        match self.clone() {
            Self::Append(frame) => {
                _ = model
                    .entry(frame.replica)
                    .or_default()
                    .entries
                    .insert(frame.index, frame)
            }
            Self::Truncate(id, from) => model
                .entry(id)
                .or_default()
                .entries
                .retain(|&index, _| index < from),
            Self::Vote(id, vote) => model.entry(id).or_default().vote = Some(vote),
            Self::Purge(id, through) => {
                let replica = model.entry(id).or_default();
                replica.entries.retain(|&index, _| index > through.index);
                replica.purged = Some(through);
            }
            Self::SetKey(id, key, Some(frame)) => {
                _ = model.entry(id).or_default().keys.insert(key, frame)
            }
            Self::SetKey(id, key, None) => _ = model.entry(id).or_default().keys.remove(&key),
            Self::Remove(id) => _ = model.remove(&id),
            Self::Checkpoint => {}
        }
        model.retain(|_, replica| *replica != Replica::default());
    }

    fn is_journaled(&self) -> bool {
        matches!(self, Self::Append(_) | Self::Truncate(..) | Self::Vote(..))
    }
}

/// One run of the store, from opening to a crash or a close.
struct Run<'a> {
    store: Arc<Store>,
    rng: &'a mut Rng,
    live: &'a mut [ReplicaId; 3],
    model: Model,
    steps: Vec<Step>,
    /// How many steps the store has confirmed as synced, and as checkpointed.
    synced: usize,
    checkpointed: usize,
}

impl Run<'_> {
    fn record(&mut self, step: Step) {
        step.apply(&mut self.model);
        self.steps.push(step);
    }

    fn bytes(&mut self, max: usize) -> Bytes {
        let mut bytes = vec![0; self.rng.usize(..max)];
        self.rng.fill(&mut bytes);
        bytes.into()
    }

    async fn checkpoint(&mut self) -> Result<(), StoreError> {
        self.record(Step::Checkpoint);
        self.store.checkpoint().await?;
        (self.synced, self.checkpointed) = (self.steps.len(), self.steps.len());
        Ok(())
    }

    async fn step(&mut self) -> Result<(), StoreError> {
        let slot = self.rng.usize(..self.live.len());
        let id = self.live[slot];
        let replica = self.model.get(&id).cloned().unwrap_or_default();
        let first = replica.purged.map_or(0, |purged| purged.index + 1);
        let end = first + replica.entries.len() as u64;
        let term = self.rng.u64(..9);
        match self.rng.u8(..46) {
            0..14 => {
                let (count, max_bytes) = [(1, 50_000), (3, 3000), (150, 9)][self.rng.usize(..3)];
                for index in end..=end + self.rng.u64(..count) {
                    let frame = Frame::entry(
                        id,
                        EntryId { term, index },
                        self.bytes(9),
                        self.bytes(max_bytes),
                    );
                    self.store.append(frame.clone())?;
                    self.record(Step::Append(frame));
                }
            }
            14..17 => {
                let from = self.rng.u64(first..=end);
                self.store.append(Frame::truncation(id, from))?;
                self.record(Step::Truncate(id, from));
            }
            17..19 => {
                let vote = Vote {
                    term,
                    candidate: self.rng.u64(..),
                    won: self.rng.bool(),
                };
                self.store.append(Frame::vote(id, vote))?;
                self.record(Step::Vote(id, vote));
            }
            19..22 => {
                let through = EntryId {
                    term,
                    index: self.rng.u64(first..end + 3),
                };
                self.store.commit_and_purge(Changes::new(id), through);
                self.record(Step::Purge(id, through));
                if through.index >= end {
                    // As when a snapshot is installed.
                    self.checkpoint().await?;
                }
            }
            22..28 => {
                let key = Bytes::from(vec![self.rng.u8(..6)]);
                let frame =
                    (self.rng.u8(..3) > 0).then(|| Frame::copy(id, end, term, self.bytes(2000)));
                let location = frame.clone().map(|it| self.store.append(it)).transpose()?;
                point(&self.store, id, &key, location).await?;
                self.record(Step::SetKey(id, key, frame));
            }
            28..34 => {
                self.store.sync().await?;
                self.synced = self.steps.len();
            }
            34..36 => self.store.flush(drop),
            36..39 => self.checkpoint().await?,
            39..45 => {
                let (keys, frames): (Vec<_>, _) = replica.keys.into_iter().unzip();
                for (key, location) in keys.iter().zip(self.store.copy_forward(frames).await?) {
                    point(&self.store, id, key, Some(location)).await?;
                }
            }
            _ => {
                for key in replica.keys.keys() {
                    point(&self.store, id, key, None).await?;
                }
                self.store.remove(id);
                self.record(Step::Remove(id));
                self.live[slot].0 += self.live.len() as u64;
            }
        }
        Ok(())
    }
}

/// Everything that the store holds for these replicas.
async fn observe(
    store: &Store,
    replicas: impl Iterator<Item = ReplicaId>,
) -> Result<Model, StoreError> {
    let mut model = Model::new();
    for id in replicas {
        let log = store.log(id);
        let frames = store
            .frames()
            .read(&store.entries(id, 0..u64::MAX, u64::MAX))
            .await?;
        let entries = frames
            .into_iter()
            .map(|frame| (frame.index, frame))
            .collect();
        let mut replica = Replica {
            vote: log.vote,
            purged: log.purged,
            entries,
            keys: BTreeMap::new(),
        };
        // A page at a time, so that limits and deletions meet.
        let mut from = Vec::new();
        while let Some((key, mut value)) = store.scan(id, Space::Offsets, &from, 1).await?.pop() {
            from = [&key[..], &[0]].concat();
            replica.keys.insert(
                key,
                store
                    .frames()
                    .read(&[Location::take(&mut value).unwrap()])
                    .await?
                    .remove(0),
            );
        }
        model.extend((replica != Replica::default()).then_some((id, replica)));
    }
    Ok(model)
}

/// Whether a crash after `steps`, which began at `start`, may leave `found`.
fn is_allowed(
    found: &Model,
    start: &Model,
    steps: &[Step],
    synced: usize,
    checkpointed: usize,
) -> bool {
    let cuts = (checkpointed..=steps.len())
        .filter(|&cut| cut == checkpointed || matches!(steps[cut - 1], Step::Checkpoint));
    cuts.into_iter().any(|cut| {
        let mut model = start.clone();
        steps[..cut].iter().for_each(|step| step.apply(&mut model));
        (cut..=steps.len()).any(|done| {
            let matches = done >= synced && model == *found;
            steps
                .get(done)
                .filter(|step| step.is_journaled())
                .inspect(|step| step.apply(&mut model));
            matches
        })
    })
}

pub fn copy_sled(from: &Path, to: &Path) {
    for name in ["sled", "sled.seal"] {
        drop((
            std::fs::remove_dir_all(to.join(name)),
            std::fs::remove_file(to.join(name)),
        ));
        if from.join(name).exists() {
            assert!(
                std::process::Command::new("cp")
                    .arg("-R")
                    .args([&from.join(name), to])
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
}

async fn check(seed: u64, fs: SimulatedFileSystem) -> Result<(), String> {
    let (folder, older_sled) = (Folder::on(fs), tempfile::tempdir().unwrap());
    let rng = &mut Rng::with_seed(seed);
    let mut live = [1, 2, 3].map(ReplicaId);
    let all = |live: &[ReplicaId; 3]| (1..=live.iter().max().unwrap().0).map(ReplicaId);
    let fail = |error: StoreError| format!("seed {seed}: {error}");
    let mut store = folder.open().map_err(fail)?;
    let mut start = Model::new();
    for crash in 0..CRASHES {
        folder.fs.fail_after(rng.bool().then(|| rng.u32(..80)));
        let mut run = Run {
            store,
            rng,
            live: &mut live,
            model: start.clone(),
            steps: Vec::new(),
            synced: 0,
            checkpointed: 0,
        };
        for _ in 0..run.rng.usize(..60) {
            if run.step().await.is_err() {
                break;
            }
        }
        let removed = |id: &ReplicaId| {
            run.steps
                .iter()
                .any(|step| matches!(step, Step::Remove(gone) if gone == id))
        };
        if observe(&run.store, all(run.live).filter(|id| !removed(id)))
            .await
            .map_err(fail)?
            != run.model
        {
            return Err(format!(
                "seed {seed}: reads differ from the model before crash {crash}"
            ));
        }
        if run.rng.u8(..3) == 0 {
            run.record(Step::Checkpoint);
            if run.store.close().is_ok() {
                (run.synced, run.checkpointed) = (run.steps.len(), run.steps.len());
            }
        }
        let Run {
            steps,
            synced,
            checkpointed,
            store: stopped,
            ..
        } = run;
        drop(stopped);

        match rng.u8(..5) {
            0 => drop(std::fs::remove_dir_all(folder.path("sled"))),
            1 => copy_sled(older_sled.path(), folder.dir.path()),
            2 | 3 => copy_sled(folder.dir.path(), older_sled.path()),
            _ => {}
        }
        // A process may also die with the power on, or in the middle of recovering.
        loop {
            if rng.u8(..4) > 0 {
                folder.fs.cut_power(rng);
            }
            if rng.bool() {
                break;
            }
            folder.fs.fail_after(Some(rng.u32(..30)));
            drop(folder.open());
        }
        folder.fs.fail_after(None);
        store = folder.open().map_err(fail)?;
        let found = observe(&store, all(&live)).await.map_err(fail)?;
        crate::Scrubber::new(store.clone(), u64::MAX)
            .scrub_once()
            .await
            .map_err(fail)?;
        if store.disk().is_damaged() {
            return Err(format!("seed {seed}: crash {crash} left damage"));
        }
        if !is_allowed(&found, &start, &steps, synced, checkpointed) {
            return Err(format!(
                "seed {seed}: crash {crash} left a state that no allowed prefix of the steps gives"
            ));
        }
        start = found;
    }
    for (id, replica) in start {
        for key in replica.keys.keys() {
            point(&store, id, key, None).await.map_err(fail)?;
        }
        store.remove(id);
    }
    store.checkpoint().await.map_err(fail)?;
    // Only the file that is being written is left, so every hold was counted once through all the crashes.
    let left = folder.files();
    if left.len() != 1 {
        return Err(format!("seed {seed}: {left:?} were not reclaimed"));
    }
    Ok(())
}

#[tokio::test]
async fn whatever_was_confirmed_survives_any_crash() {
    for seed in 0..SEEDS {
        assert_eq!(check(seed, SimulatedFileSystem::default()).await, Ok(()));
    }
}

#[tokio::test]
async fn the_same_check_fails_without_the_journals_sync() {
    for seed in 0..5 {
        assert!(
            check(seed, SimulatedFileSystem::ignoring_journal_syncs())
                .await
                .is_err(),
            "seed {seed}"
        );
    }
}

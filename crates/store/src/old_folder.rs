//! Reads what is left in a folder that has been set aside, and changes nothing in it. Every method blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use millrace_record::NodeId;
use uuid::Uuid;

use crate::aside::Label;
use crate::checkpoint::CheckpointLog;
use crate::journal::{Files, JournalFile, Kind, Salt, frame_at, scavenge};
use crate::keys::{PREFIX_BYTES, full_key};
use crate::log::Log;
use crate::{
    CHECKPOINTS, EntryId, Frame, Identity, JOURNAL, Location, ReplicaId, Space, Store, StoreError,
};

/// Some replicas as an earlier incarnation of this node left them.
pub struct OldFolder {
    /// The folder.
    pub folder: PathBuf,
    /// The node that had the folder.
    pub node: NodeId,
    /// The cluster that the folder belonged to.
    pub cluster: Option<Uuid>,
    /// Where the journal ends, as [`DiskStatus::synced`](crate::DiskStatus::synced) counts, if no synced frame is lost.
    pub whole_up_to: Option<u64>,
    /// The folder has its last checkpoint, and so knows where each of its batches lies.
    pub has_index: bool,
    files: Files,
    keys: BTreeMap<Bytes, Bytes>,
    /// Each replica's entries by index, with their terms. A damaged header leaves a hole.
    logs: BTreeMap<ReplicaId, BTreeMap<u64, (u64, Location)>>,
}

impl OldFolder {
    /// The state that `replicas` and the node itself had in a folder that has been set aside.
    pub fn open(
        store: &Store,
        folder: &Path,
        replicas: &BTreeSet<ReplicaId>,
    ) -> Result<Self, StoreError> {
        let (identity, files, log) = Self::open_logs(store, folder)?;
        let mut prefixes = BTreeSet::from_iter(replicas.iter().map(|it| it.prefix().to_vec()));
        prefixes.insert(full_key(ReplicaId::NODE, Space::State, &[]).to_vec());
        let is_wanted = |key: &[u8]| {
            prefixes.contains(&key[..PREFIX_BYTES - 1]) || prefixes.contains(&key[..PREFIX_BYTES])
        };
        let mut old = Self {
            folder: folder.into(),
            node: identity.node,
            cluster: identity.cluster,
            whole_up_to: None,
            has_index: false,
            keys: load_keys(log.as_ref(), is_wanted)?,
            logs: BTreeMap::new(),
            files,
        };
        let mut logs = BTreeMap::from_iter(replicas.iter().map(|&it| (it, old.saved_log(it))));
        // Without a checkpoint, the journal may still reach back to a replica's first entry.
        let extent = log.as_ref().map(|log| log.extent).unwrap_or_default();
        let note = |frame: &Frame, location| {
            if let Some(entries) = logs.get_mut(&frame.replica) {
                if matches!(frame.kind, Kind::Entry | Kind::Truncation) {
                    entries.split_off(&frame.index);
                }
                if frame.kind == Kind::Entry {
                    entries.insert(frame.index, (frame.term, location));
                }
            }
        };
        let found = scavenge(&old.files, extent.replay_from.into(), extent.tail, note)?;
        old.has_index = log.is_some_and(|_| found.checkpoint <= extent.sequence);
        let is_whole = found.is_whole
            && old.has_index
            && !store.set_aside().has_label(folder, Label::WentBack)?;
        (old.logs, old.whole_up_to) = (logs, is_whole.then_some(found.end.into()));
        Ok(old)
    }

    /// The cluster of a folder that has been set aside, and the value of a key that only one replica's state has.
    pub fn recall(
        store: &Store,
        folder: &Path,
        key: &[u8],
    ) -> Result<(Option<Uuid>, Option<Bytes>), StoreError> {
        let (identity, _, log) = Self::open_logs(store, folder)?;
        let ending = full_key(ReplicaId::NODE, Space::State, key).slice(PREFIX_BYTES - 1..);
        let keys = load_keys(log.as_ref(), |it| it[PREFIX_BYTES - 1..] == ending[..])?;
        Ok((identity.cluster, keys.into_values().next_back()))
    }

    fn open_logs(
        store: &Store,
        folder: &Path,
    ) -> Result<(Identity, Files, Option<CheckpointLog>), StoreError> {
        let identity = Identity::load(&*store.shared.fs, folder)?
            .ok_or_else(|| StoreError::damaged(folder, "it has no identity file"))?;
        let files = Files {
            dir: folder.join(JOURNAL),
            salt: Salt(identity.incarnation),
            ..store.shared.journal.files.clone()
        };
        let log = unless_damaged(CheckpointLog::open(&files, &folder.join(CHECKPOINTS)))?;
        Ok((identity, files, log))
    }

    /// The keys of one space with their values, in order, as of the last checkpoint.
    pub fn keys(&self, replica: ReplicaId, space: Space) -> impl Iterator<Item = (Bytes, Bytes)> {
        let prefix = full_key(replica, space, &[]);
        let keys = self.keys.range(prefix.clone()..);
        keys.take_while(move |(key, _)| key.starts_with(&prefix))
            .map(|(key, value)| (key.slice(PREFIX_BYTES..), value.clone()))
    }

    /// A replica's entries from an index on, in order. Some may be missing.
    pub fn entries(
        &self,
        replica: ReplicaId,
        from: u64,
    ) -> impl DoubleEndedIterator<Item = (EntryId, Location)> {
        let entries = self.logs.get(&replica).into_iter();
        entries
            .flat_map(move |entries| entries.range(from..))
            .map(|(&index, &(term, location))| (EntryId { term, index }, location))
    }

    /// The frame at a location, unless it is damaged.
    pub fn read(&self, location: Location) -> Result<Option<Frame>, StoreError> {
        let Location { position, length } = location;
        let file = JournalFile::open(&self.files, position.file);
        let bytes = file.and_then(|file| file.read(position, length as usize));
        let bytes = unless_damaged(bytes)?.flatten();
        let frame = bytes.and_then(|bytes| frame_at(self.files.salt, position, &bytes));
        Ok(frame.filter(|frame| !frame.has_damaged_batch()))
    }

    fn saved_log(&self, replica: ReplicaId) -> BTreeMap<u64, (u64, Location)> {
        let values = self.keys(replica, Space::Log).map(|(_, value)| value);
        let log = Log::load(values).unwrap_or_default();
        let end = log.summary().last.map_or(0, |last| last.index + 1);
        let indexes = end - log.summary().entries..end;
        let ids = indexes.clone().filter_map(|index| log.id_at(index));
        let entries = ids.zip(log.locations(indexes, u64::MAX));
        entries.map(|(id, at)| (id.index, (id.term, at))).collect()
    }
}

fn load_keys(
    log: Option<&CheckpointLog>,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Result<BTreeMap<Bytes, Bytes>, StoreError> {
    let mut keys = BTreeMap::<Bytes, _>::new();
    let Some(log) = log else {
        return Ok(keys);
    };
    log.play(|checkpoint| {
        for change in checkpoint.changes.iter().filter(|it| is_wanted(&it.key)) {
            // Copies, or each would keep its whole checkpoint in memory.
            let copy = Bytes::copy_from_slice;
            match &change.value {
                Some(value) => keys.insert(copy(&change.key), copy(value)),
                None => keys.remove(&change.key),
            };
        }
        for &removed in &checkpoint.removed_replicas {
            keys.retain(|key, _| !key.starts_with(&ReplicaId(removed).prefix()));
        }
        Ok(())
    })?;
    Ok(keys)
}

fn unless_damaged<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(error) if error.is_damage() => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::{OsFileSystem, StoreSettings};

    const ID: ReplicaId = ReplicaId(7);
    const WRITE_HEADER: i64 = -32;

    /// Crashes after five writes of an entry each, and inverts some bytes near the third entry. Returns the entries that
    /// can be read from the folder that is set aside, and whether that counts as whole.
    async fn salvage(start: i64, length: usize) -> (Vec<u64>, bool) {
        let dir = tempfile::tempdir().unwrap();
        let settings = StoreSettings {
            checkpoint_interval: Duration::from_secs(3600),
            can_be_refilled: true,
            ..StoreSettings::default()
        };
        let fs = Arc::new(OsFileSystem);
        let open = || Store::open(fs.clone(), dir.path(), NodeId(1), settings.clone()).unwrap();
        let (store, mut locations) = (open(), Vec::new());
        for index in 0..5 {
            let id = EntryId { term: 1, index };
            let head = Bytes::from(vec![index as u8; 99]);
            let frame = Frame::entry(ID, id, head, Bytes::new());
            locations.push(store.append(frame).unwrap());
            store.sync().await.unwrap();
        }
        let synced = store.disk().synced();
        drop(store);
        let position = locations[2].position;
        let path = position.path(&dir.path().join(JOURNAL));
        let at = (i64::from(position.offset) + start) as usize;
        let bytes = std::fs::read(&path).unwrap();
        let inverted = Vec::from_iter(bytes[at..at + length].iter().map(|byte| !byte));
        let file = std::fs::File::options().write(true).open(path).unwrap();
        file.write_all_at(&inverted, at as u64).unwrap();

        let store = open();
        let folders = store.set_aside().folders().unwrap();
        let old = OldFolder::open(&store, &folders[0], &[ID].into()).unwrap();
        let entries = old.entries(ID, 0);
        let frames = entries.filter_map(|(_, at)| old.read(at).unwrap());
        let frames = frames.inspect(|it| assert_eq!(it.head, vec![it.index as u8; 99]));
        let indexes = frames.map(|it| it.index).collect();
        (indexes, old.whole_up_to >= Some(synced))
    }

    #[tokio::test]
    async fn a_bad_header_costs_at_most_its_own_frame_and_one_bad_byte_costs_nothing() {
        let all = vec![0, 1, 2, 3, 4];
        for start in [WRITE_HEADER, WRITE_HEADER + 9, 0, 13, 30] {
            assert_eq!(salvage(start, 1).await, (all.clone(), true), "{start}");
        }
        assert_eq!(salvage(WRITE_HEADER, 32).await, (all, false));
        assert_eq!(salvage(0, 44).await, (vec![0, 1, 3, 4], false));
    }
}

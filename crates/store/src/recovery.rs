//! Opens a data folder, however it was left.
//!
//! | What is found                                               | Action                                        |
//! | ----------------------------------------------------------- | --------------------------------------------- |
//! | No identity and no journal                                  | Make a new folder                             |
//! | One copy of the identity is damaged or missing              | Write both afresh                             |
//! | Both are, and there is a journal                            | Refuse                                        |
//! | sled is not exactly as a clean stop left it                 | Rebuild it from the checkpoint log            |
//! | A checkpoint is torn or damaged in one copy                 | Take it from the other, and write both afresh |
//! | A checkpoint is lost in both, and the journal saw it synced | Refuse                                        |
//! | A file before replay's start is missing or short            | Go on: the keys say what it held              |
//! | A file before replay's start that no checkpoint names       | Remove it                                     |
//! | A header has one wrong byte, and no peer can refill the node | Correct it                                   |
//! | The journal breaks off after the last checkpoint            | See `journal::replay`                         |
//!
//! A folder that is refused may have lost a vote or an entry. `aside` says what becomes of it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Buf;
use millrace_record::NodeId;
use prost::Message;
use uuid::Uuid;

use crate::checkpoint::CheckpointLog;
use crate::error::At;
use crate::free_space::FreeSpace;
use crate::journal::{
    self, FIRST_KEPT_FILE, Files, Frame, JournalFile, Location, Position, Replayed, Salt,
};
use crate::keys::full_key;
use crate::log::Log;
use crate::state::State;
use crate::table::{Table, TableReader};
use crate::usage::Usage;
use crate::{
    CHECKPOINTS, FileSystem, Identity, JOURNAL, ReplicaId, Space, StoreError, StoreSettings,
};

pub struct Recovered {
    pub identity: Identity,
    pub files: Files,
    pub log: CheckpointLog,
    pub table: Table,
    pub state: State,
    /// The end of the last whole write.
    pub synced: Position,
    /// The number for a new journal file.
    pub next_file: u32,
    /// The number for a new file of frames that are copied forward.
    pub next_kept_file: u32,
    /// Files that hold nothing whole, or nothing that a checkpoint points to.
    pub stray_files: Vec<u32>,
}

pub fn recover(
    fs: &Arc<dyn FileSystem>,
    dir: &Path,
    node: NodeId,
    free_space: Arc<FreeSpace>,
    settings: &StoreSettings,
) -> Result<Recovered, StoreError> {
    let journal_dir = dir.join(JOURNAL);
    let checkpoint_dir = dir.join(CHECKPOINTS);
    let known = Identity::load(&**fs, dir)?;
    let identity = known.unwrap_or_else(|| Identity {
        node,
        incarnation: Uuid::new_v4(),
        cluster: None,
    });
    if identity.node != node {
        return Err(StoreError::WrongNode {
            dir: dir.into(),
            owner: identity.node,
            node,
        });
    }
    for folder in [&journal_dir, &checkpoint_dir] {
        fs.create_dir(folder).at(folder)?;
        fs.sync_dir(folder).at(folder)?;
    }
    fs.sync_dir(dir).at(dir)?;
    let files = Files {
        fs: fs.clone(),
        dir: journal_dir,
        salt: Salt(identity.incarnation),
        free_space,
    };
    let numbers = files.numbers()?;

    let (mut log, table, trusted);
    if known.is_some() {
        log = CheckpointLog::open(&files, &checkpoint_dir)?;
        (table, trusted) = open_table(dir, &log, &files.free_space)?;
    } else if numbers.is_empty() && files.kept_numbers()?.is_empty() {
        log = CheckpointLog::new(&files, &checkpoint_dir);
        (table, trusted) = (Table::recreate(dir, &files.free_space)?, false);
    } else {
        let what = "it has a journal but no identity file";
        return Err(StoreError::damaged(dir, what));
    }

    if !settings.can_be_refilled {
        journal::correct_headers(&files, log.extent.replay_from.into())?;
    }
    let loaded = (table.reader).guard(|| load_state(&files, &table.reader, &checkpoint_dir));
    // Keys that sled has lost in silence are no reason to refuse the folder.
    let blame = |fault| table.verify().err().unwrap_or(fault);
    let mut state = loaded.map_err(blame)?;
    let replayed = replay(&files, &log, |frame, location| {
        state.usage.record(frame, location);
        let log = state.log_to_change(frame.replica);
        // Only a checkpoint lets a log skip entries, as after a snapshot, so both copies have lost that checkpoint.
        let lost = |gap| format!("a checkpoint that was synced is in neither copy, and {gap}");
        log.check(frame)
            .map_err(|gap| StoreError::damaged(&checkpoint_dir, lost(gap)))?;
        log.record(frame, location);
        Ok(())
    })
    .map_err(blame)?;
    state.usage.reach(&replayed.file_ends);
    for number in replayed.damaged {
        let path = Position::start_of(number).path(&files.dir);
        let fault = StoreError::damaged(&path, "a frame fails its checksum");
        state.mark_corrupt(number, &fault);
    }
    for end in Vec::from_iter(state.usage.ends()) {
        match check_size(&files, end) {
            Err(fault) if fault.is_damage() => state.mark_corrupt(end.file, &fault),
            checked => checked?,
        }
    }
    let kept = files.kept_numbers()?;
    let mut stray_files = [&numbers[..], &kept].concat();
    stray_files.retain(|&number| !state.usage.knows(number));

    // Only now, with nothing left to refuse, is either log changed.
    if !(trusted && log.extent.in_step) {
        log.start_over(&table)?;
    }
    if !identity.faults(&**fs, dir).is_empty() {
        identity.save(&**fs, dir)?;
    }
    // A missing file's number is still taken.
    let last_known = state.usage.ends().next_back().map(|end| end.file);
    let last_kept = last_known.max(kept.last().copied());
    let last_file = numbers.last().copied().unwrap_or(0);
    Ok(Recovered {
        identity,
        files,
        log,
        table,
        state,
        synced: replayed.end,
        next_file: last_file.max(replayed.end.file) + 1,
        next_kept_file: last_kept.map_or(0, |last| last + 1).max(FIRST_KEPT_FILE),
        stray_files,
    })
}

/// Replays the journal from the log's last checkpoint, unless the journal knows of a later one.
pub fn replay(
    files: &Files,
    log: &CheckpointLog,
    visit: impl FnMut(&Frame, Location) -> Result<(), StoreError>,
) -> Result<Replayed, StoreError> {
    let from = log.extent.replay_from.into();
    let sequence = log.extent.sequence;
    let replayed = journal::replay(files, from, log.extent.tail, visit)?;
    if replayed.checkpoint > sequence {
        let synced = replayed.checkpoint;
        let what = format!("checkpoint {synced} was synced, and neither copy goes past {sequence}");
        let dir = files.dir.with_file_name(CHECKPOINTS);
        return Err(StoreError::damaged(&dir, what));
    }
    Ok(replayed)
}

/// The keys as of the last checkpoint, and whether sled's own files could be trusted for them.
fn open_table(
    dir: &Path,
    log: &CheckpointLog,
    free_space: &FreeSpace,
) -> Result<(Table, bool), StoreError> {
    let sequence = log.extent.sequence;
    if let Some(table) = Table::reopen(dir, sequence, free_space) {
        return Ok((table, true));
    }
    tracing::info!("rebuilding the index from checkpoint {sequence}");
    let mut table = Table::recreate(dir, free_space)?;
    log.play(|checkpoint| {
        free_space.await_sled(checkpoint.encoded_len() as u64)?;
        table.apply(checkpoint)
    })?;
    Ok((table, false))
}

fn load_state(files: &Files, table: &TableReader, source: &Path) -> Result<State, StoreError> {
    let mut state = State::new(load_logs(table, source)?, load_usage(files, table)?);
    state.last_stored_key = table.last_key()?;
    Ok(state)
}

fn load_usage(files: &Files, table: &TableReader) -> Result<Usage, StoreError> {
    let mut usage = Usage::default();
    let prefix = full_key(ReplicaId::NODE, Space::Log, &[]);
    for pair in table.scan(&prefix, &prefix) {
        let end = usage.load(pair?.1);
        end.ok_or_else(|| StoreError::damaged(&files.dir, "a file's record is cut short"))?;
    }
    Ok(usage)
}

/// Fails unless a file reaches the end that it was synced up to.
pub fn check_size(files: &Files, end: Position) -> Result<(), StoreError> {
    let file = JournalFile::open(files, end.file)?;
    let size = file.size()?;
    let synced = end.offset;
    if size < synced.into() {
        let what = format!("it has {size} bytes of the {synced} that were synced");
        return Err(file.damaged(what));
    }
    Ok(())
}

/// Hops from replica to replica, so that their indexes are not read.
fn load_logs(table: &TableReader, source: &Path) -> Result<HashMap<ReplicaId, Log>, StoreError> {
    let mut logs = HashMap::new();
    let mut replica = ReplicaId::NODE;
    while let Some(pair) = table.scan(&[], &ReplicaId(replica.0 + 1).prefix()).next() {
        replica = ReplicaId(pair?.0.try_get_u64().at(source)?);
        let prefix = full_key(replica, Space::Log, &[]);
        let values = table.scan(&prefix, &prefix).map(|pair| Ok(pair?.1));
        let values = values.collect::<Result<Vec<_>, StoreError>>()?;
        if !values.is_empty() {
            let broken =
                || StoreError::damaged(source, format!("the log of replica {replica} has a hole"));
            logs.insert(replica, Log::load(values).ok_or_else(broken)?);
        }
    }
    Ok(logs)
}

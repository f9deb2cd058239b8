//! Opens a data folder, however it was left.
//!
//! | What is found                                                | Action                                         |
//! | ------------------------------------------------------------ | ---------------------------------------------- |
//! | No identity and no journal                                   | Make a new folder                              |
//! | No identity, but a journal                                   | Refuse                                         |
//! | sled is not exactly as a clean stop left it                  | Rebuild it from the checkpoint log             |
//! | A checkpoint is torn or damaged in one copy                  | Take it from the other, and write both afresh  |
//! | A checkpoint is lost in both, and the journal saw it synced  | Refuse                                         |
//! | A live journal file is missing or short                      | Refuse                                         |
//! | A file before replay's start that no checkpoint names         | Remove it                                      |
//! | The journal breaks off after the last checkpoint             | See `journal::replay`                          |

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Buf;
use millrace_record::NodeId;
use uuid::Uuid;

use crate::checkpoint::CheckpointLog;
use crate::error::At;
use crate::journal::{self, FIRST_KEPT_FILE, Files, Position, Salt};
use crate::keys::full_key;
use crate::log::Log;
use crate::room::Room;
use crate::store::State;
use crate::table::{Table, TableReader};
use crate::usage::Usage;
use crate::{FileSystem, Identity, ReplicaId, Space, StoreError};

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
    /// The same for frames that are copied forward.
    pub next_kept_file: u32,
    /// Files that hold nothing whole, or nothing that a checkpoint points to.
    pub stray_files: Vec<u32>,
}

pub fn recover(
    fs: &Arc<dyn FileSystem>,
    dir: &Path,
    node: NodeId,
    room: Arc<Room>,
) -> Result<Recovered, StoreError> {
    let (journal_dir, checkpoint_dir) = (dir.join("journal"), dir.join("checkpoints"));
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
        fs.create_dir(folder)
            .and_then(|()| fs.sync_dir(folder))
            .at(folder)?;
    }
    fs.sync_dir(dir).at(dir)?;
    let files = Files {
        fs: fs.clone(),
        dir: journal_dir,
        salt: Salt(identity.incarnation),
        room,
    };
    let numbers = files.numbers()?;

    let (mut log, table, trusted);
    if known.is_some() {
        log = CheckpointLog::open(&files, &checkpoint_dir)?;
        (table, trusted) = open_table(dir, &log, &files.room)?;
    } else if numbers.is_empty() {
        log = CheckpointLog::new(&files, &checkpoint_dir);
        (table, trusted) = (Table::recreate(dir, &files.room)?, false);
    } else {
        return Err(StoreError::damaged(
            dir,
            "it has a journal but no identity file",
        ));
    }

    let usage = check_live_files(&files, &table.reader)?;
    let mut state = State::new(load_logs(&table.reader, &checkpoint_dir)?, usage);
    let replayed = journal::replay(&files, log.extent.replay_from.into(), |frame, location| {
        let log = state.log_to_change(frame.replica);
        log.check(frame).map(|()| log.record(frame, location))
    })?;
    if replayed.checkpoint > log.extent.sequence {
        let what = format!(
            "checkpoint {} was synced, and neither copy goes past {}",
            replayed.checkpoint, log.extent.sequence
        );
        return Err(StoreError::damaged(&checkpoint_dir, what));
    }
    state.usage.reach(&replayed.file_ends);
    let kept = files.kept_numbers()?;
    let stray_files = numbers
        .iter()
        .chain(&kept)
        .copied()
        .filter(|&number| !state.usage.knows(number))
        .collect();

    // Only now, with nothing left to refuse, is either log changed.
    if !(trusted && log.extent.in_step) {
        log.start_over(&table)?;
    }
    if known.is_none() {
        identity.save(&**fs, dir)?;
    }
    Ok(Recovered {
        identity,
        files,
        log,
        table,
        state,
        synced: replayed.end,
        next_file: numbers
            .last()
            .map_or(0, |&last| last)
            .max(replayed.end.file)
            + 1,
        next_kept_file: kept.last().map_or(FIRST_KEPT_FILE, |last| last + 1),
        stray_files,
    })
}

/// The keys as of the last checkpoint, and whether sled's own files could be trusted for them.
fn open_table(dir: &Path, log: &CheckpointLog, room: &Room) -> Result<(Table, bool), StoreError> {
    if let Some(table) = Table::reopen(dir, log.extent.sequence, room) {
        return Ok((table, true));
    }
    tracing::info!(
        "rebuilding the index from checkpoint {}",
        log.extent.sequence
    );
    let mut table = Table::recreate(dir, room)?;
    log.rebuild(&mut table)?;
    Ok((table, false))
}

fn check_live_files(files: &Files, table: &TableReader) -> Result<Usage, StoreError> {
    let mut usage = Usage::default();
    let prefix = full_key(ReplicaId::NODE, Space::Log, &[]);
    for pair in table.scan(&prefix, &prefix) {
        let end = usage.load(pair?.1);
        let end =
            end.ok_or_else(|| StoreError::damaged(&files.dir, "a file's record is cut short"))?;
        let path = end.path(&files.dir);
        let file = files
            .fs
            .open(&path)
            .at(&path)?
            .ok_or_else(|| StoreError::damaged(&path, "it is missing"))?;
        let size = file.size().at(&path)?;
        if size < end.offset.into() {
            return Err(StoreError::damaged(
                &path,
                format!("it has {size} bytes of the {} that were synced", end.offset),
            ));
        }
    }
    Ok(usage)
}

/// Hops from replica to replica, so that their indexes are not read.
fn load_logs(table: &TableReader, source: &Path) -> Result<HashMap<ReplicaId, Log>, StoreError> {
    let mut logs = HashMap::new();
    let mut replica = ReplicaId::NODE;
    while let Some(pair) = table.scan(&[], &ReplicaId(replica.0 + 1).prefix()).next() {
        replica = ReplicaId(pair?.0.try_get_u64().at(source)?);
        let prefix = full_key(replica, Space::Log, &[]);
        let values = table
            .scan(&prefix, &prefix)
            .map(|pair| Ok(pair?.1))
            .collect::<Result<Vec<_>, StoreError>>()?;
        if !values.is_empty() {
            let broken =
                || StoreError::damaged(source, format!("the log of replica {replica} has a hole"));
            logs.insert(replica, Log::load(values).ok_or_else(broken)?);
        }
    }
    Ok(logs)
}

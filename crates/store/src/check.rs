//! Verifies a stopped node's folder, and changes nothing in it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::aside::UNFINISHED;
use crate::checkpoint::CheckpointLog;
use crate::disk::Tail;
use crate::error::At;
use crate::free_space::FreeSpace;
use crate::journal::{Files, JournalFile, Position, Salt};
use crate::keys::full_key;
use crate::recovery::{check_size, replay};
use crate::table::Table;
use crate::usage::Usage;
use crate::{CHECKPOINTS, FileSystem, Identity, JOURNAL, ReplicaId, Space, StoreError};

/// Something that is wrong with a folder.
#[derive(Debug)]
pub struct Finding {
    /// Which file, and what.
    pub fault: StoreError,
    /// What starting the node does about it.
    pub remedy: Remedy,
}

/// How a node gets over damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// The node has another copy of the file.
    Rewrite,
    /// The node fetches what the file held from other nodes.
    Fetch,
    /// The node may have lost a vote or an acknowledged entry, so it starts empty and is refilled.
    Refill,
}

/// What a check found.
#[derive(Debug, Default)]
pub struct Report {
    /// How many of the journal's files were read.
    pub files: u64,
    /// The size of those files.
    pub bytes: u64,
    /// Empty if the folder is sound.
    pub findings: Vec<Finding>,
}

impl Report {
    /// Fails if a fault is not damage, because then the check could not be made.
    fn note(
        &mut self,
        faults: impl IntoIterator<Item = StoreError>,
        remedy: Remedy,
    ) -> Result<(), StoreError> {
        for fault in faults {
            if !fault.is_damage() {
                return Err(fault);
            }
            self.findings.push(Finding { fault, remedy });
        }
        Ok(())
    }
}

/// Reads every byte that a folder has synced. Blocks.
pub fn check(fs: Arc<dyn FileSystem>, dir: &Path) -> Result<Report, StoreError> {
    let lock = fs.lock(dir).at(dir)?;
    let _lock = lock.ok_or_else(|| StoreError::InUse { dir: dir.into() })?;
    let mut report = Report::default();
    let refusal = examine(fs, dir, &mut report).err();
    report.note(refusal, Remedy::Refill)?;
    Ok(report)
}

/// Fails as opening the folder would.
fn examine(fs: Arc<dyn FileSystem>, dir: &Path, report: &mut Report) -> Result<(), StoreError> {
    let names = fs.list(dir).at(dir)?;
    let has = |wanted| names.iter().any(|name| name == wanted);
    if has(UNFINISHED) {
        return Err(StoreError::damaged(dir, "it is being set aside"));
    }
    let identity = Identity::load(&*fs, dir)?.ok_or_else(|| match has(JOURNAL) {
        true => StoreError::damaged(dir, "it has a journal but no identity file"),
        false => StoreError::NoFolder { dir: dir.into() },
    })?;
    let files = Files {
        free_space: FreeSpace::new(fs.clone(), dir, None)?,
        dir: dir.join(JOURNAL),
        salt: Salt(identity.incarnation),
        fs,
    };
    let log = CheckpointLog::open(&files, &dir.join(CHECKPOINTS))?;
    let sequence = log.extent.sequence;
    let tail = log.extent.tail;
    // Until a checkpoint has recorded a tail, the identity may have only one copy.
    if tail != Tail::Unknown {
        report.note(identity.faults(&*files.fs, dir), Remedy::Rewrite)?;
    }
    report.note(Table::fault(dir, sequence), Remedy::Rewrite)?;
    let mut usage = load_usage(&log)?;
    let replayed = replay(&files, &log, |_, _| Ok(()))?;
    usage.reach(&replayed.file_ends);
    // A crash may have left the last checkpoint in one copy alone.
    let in_both = replayed.checkpoint.max(sequence.saturating_sub(1));
    let faults = CheckpointLog::faults(&files, &dir.join(CHECKPOINTS), in_both);
    report.note(faults, Remedy::Rewrite)?;
    for end in usage.ends() {
        let verified = check_size(&files, end).and_then(|()| {
            JournalFile::open(&files, end.file)?.verify(Position::start_of(end.file), end.offset)
        });
        report.note(verified.err(), Remedy::Fetch)?;
        (report.files, report.bytes) = (report.files + 1, report.bytes + u64::from(end.offset));
    }
    Ok(())
}

fn load_usage(log: &CheckpointLog) -> Result<Usage, StoreError> {
    let prefix = full_key(ReplicaId::NODE, Space::Log, &[]);
    let mut values = BTreeMap::new();
    log.play(|checkpoint| {
        let changes = checkpoint.changes.iter();
        for change in changes.filter(|it| it.key.starts_with(&prefix)) {
            // Copies, or each would keep its whole checkpoint in memory.
            match &change.value {
                Some(value) => values.insert(change.key.to_vec(), value.to_vec()),
                None => values.remove(&change.key[..]),
            };
        }
        Ok(())
    })?;
    let mut usage = Usage::default();
    for value in values.into_values() {
        usage.load(value.into());
    }
    Ok(usage)
}

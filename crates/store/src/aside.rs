//! Sets aside a data folder that may have lost a vote or an entry: its contents move to a subfolder, and the node goes
//! on as a new incarnation. The subfolder stays until the node has been refilled, and for good if it may hold intact
//! records that the cluster lacks.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use uuid::Uuid;

use crate::erasure::patience_ms;
use crate::error::At;
use crate::shared::Shared;
use crate::{CHECKPOINTS, FileSystem, JOURNAL, StoreError};

/// While this folder exists, the contents are on their way into it and must not be opened.
pub const UNFINISHED: &str = "damaged.new";
const FINISHED: &str = "damaged-";
const CONTENTS: [&str; 6] = [
    CHECKPOINTS,
    JOURNAL,
    "sled.seal",
    "sled",
    "alone",
    "identity",
];

/// What is known of a folder that has been set aside. Each label is an empty file in it.
#[derive(Clone, Copy, Debug)]
pub enum Label {
    /// The folder has lost writes that it had synced, though nothing in the folder shows the loss.
    WentBack,
    /// The folder may hold the last intact copy of some records, which the node cannot take from it.
    LastCopy,
    /// Everything readable of an only replica has been copied out. The folder stays for a while, for inspection.
    Salvaged,
    /// An operator wants the node to go on from this folder without any other node. Only an operator sets this label.
    /// On a data folder whose journal is damaged, the label has the node set that folder aside.
    Alone,
}

impl Label {
    fn name(self) -> &'static str {
        match self {
            Self::WentBack => "went-back",
            Self::LastCopy => "last-copy",
            Self::Salvaged => "salvaged",
            Self::Alone => "alone",
        }
    }
}

/// Marks a folder's contents, durably, as due to be set aside.
pub fn begin(fs: &dyn FileSystem, dir: &Path) -> Result<(), StoreError> {
    fs.create_dir(&dir.join(UNFINISHED)).at(dir)
}

/// Moves the contents, if [`begin`] has marked them.
pub fn finish(fs: &dyn FileSystem, dir: &Path) -> Result<(), StoreError> {
    let names = fs.list(dir).at(dir)?;
    let draft = dir.join(UNFINISHED);
    if !names.iter().any(|name| name == UNFINISHED) {
        return Ok(());
    }
    let is_content = |name: &&String| CONTENTS.contains(&name.as_str());
    for name in names.iter().filter(is_content) {
        fs.rename(&dir.join(name), &draft.join(name)).at(&draft)?;
    }
    let place = dir.join(format!("{FINISHED}{:08x}", Uuid::new_v4().as_fields().0));
    fs.sync_dir(&draft).at(dir)?;
    fs.sync_dir(dir).at(dir)?;
    fs.rename(&draft, &place).at(dir)?;
    fs.sync_dir(dir).at(dir)?;
    tracing::warn!(
        "this node's data has been moved to {}, and stays there until the cluster is known to have all of it",
        place.display()
    );
    Ok(())
}

pub fn has_label(fs: &dyn FileSystem, folder: &Path, label: Label) -> Result<bool, StoreError> {
    let names = fs.list(folder).at(folder)?;
    Ok(names.iter().any(|name| name == label.name()))
}

/// The folders that a node has set aside.
pub struct SetAside<'a> {
    pub(crate) shared: &'a Shared,
}

impl SetAside<'_> {
    /// The folders that hold what earlier incarnations had. Blocks.
    pub fn folders(&self) -> Result<Vec<PathBuf>, StoreError> {
        let dir = &self.shared.dir;
        let names = self.shared.fs.list(dir).at(dir)?.into_iter();
        let names = names.filter(|name| name.starts_with(FINISHED));
        Ok(names.map(|name| dir.join(name)).collect())
    }

    /// Puts a label on a folder, durably. Blocks.
    pub fn label(&self, folder: &Path, label: Label) -> Result<(), StoreError> {
        let fs = &self.shared.fs;
        fs.create(&folder.join(label.name())).at(folder)?;
        fs.sync_dir(folder).at(folder)
    }

    /// Whether a folder has a label. Blocks.
    pub fn has_label(&self, folder: &Path, label: Label) -> Result<bool, StoreError> {
        has_label(&*self.shared.fs, folder, label)
    }

    /// Whether any folder is labelled [`Label::Alone`]. Blocks.
    pub fn is_to_be_alone(&self) -> Result<bool, StoreError> {
        let mut folders = self.folders()?.into_iter();
        folders.try_fold(false, |any, it| {
            Ok(any || self.has_label(&it, Label::Alone)?)
        })
    }

    /// Labels a folder as salvaged at a time, in milliseconds since 1970. Blocks.
    pub fn label_salvaged(&self, folder: &Path, now_ms: i64) -> Result<(), StoreError> {
        self.label(folder, Label::Salvaged)?;
        let now = UNIX_EPOCH + Duration::from_millis(now_ms.try_into().unwrap_or(0));
        let label = std::fs::File::open(folder.join(Label::Salvaged.name())).at(folder)?;
        label.set_modified(now).at(folder)?;
        label.sync_all().at(folder)
    }

    /// How much longer a salvaged folder stays. The folder holds deleted bytes, so it stays as long as a journal file
    /// with deleted bytes would. `ago` gives a time that is surely so long past. Blocks.
    pub fn stay_left(
        &self,
        folder: &Path,
        ago: impl FnOnce(Duration) -> i64,
    ) -> Result<Duration, StoreError> {
        if !self.has_label(folder, Label::Salvaged)? {
            return Ok(Duration::ZERO);
        }
        let label = std::fs::metadata(folder.join(Label::Salvaged.name()));
        let labelled = label.and_then(|it| it.modified()).at(folder)?;
        let since_epoch = labelled.duration_since(UNIX_EPOCH).unwrap_or_default();
        let labelled_ms = since_epoch.as_millis() as i64;
        let stay = Duration::from_millis(patience_ms(self.shared.settings.erase_within) as u64);
        let left_ms = labelled_ms.saturating_sub(ago(stay)).max(0);
        Ok(Duration::from_millis(left_ms as u64).min(stay))
    }

    /// Deletes a folder. Blocks.
    pub fn discard(&self, folder: &Path) -> Result<(), StoreError> {
        std::fs::remove_dir_all(folder).at(folder)?;
        tracing::info!(
            "this node has been refilled, so {} has been deleted",
            folder.display()
        );
        Ok(())
    }

    /// Stops the store, because a peer has found that synced writes are missing. The folder is set aside. Blocks.
    pub fn disown(&self) {
        let dir = self.shared.dir.clone();
        let doomed = begin(&*self.shared.fs, &dir);
        let labelled = doomed.and_then(|()| self.label(&dir.join(UNFINISHED), Label::WentBack));
        self.shared
            .fail(labelled.err().unwrap_or(StoreError::Regressed { dir }));
    }

    /// Stops the store, because the node has had another folder since. The next opening sets this folder aside. Blocks.
    pub fn supersede(&self) {
        let dir = self.shared.dir.clone();
        let doomed = begin(&*self.shared.fs, &dir);
        self.shared
            .fail(doomed.err().unwrap_or(StoreError::Superseded { dir }));
    }
}

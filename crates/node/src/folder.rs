//! The folder that holds every node of a cluster on one machine.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

/// Holds the number of nodes that the cluster was founded with.
const NODE_COUNT: &str = "node-count";
/// Marks a folder that [`ClusterFolder::temporary`] has made. A name alone would be no reason to remove one.
const THROWAWAY: &str = "throwaway";
const TEMPORARY_PREFIX: &str = "millrace-ephemeral-";

/// Keeps other clusters out of a folder until it is dropped.
#[derive(Debug)]
pub struct ClusterFolder(File);

impl Drop for ClusterFolder {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started still has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

impl ClusterFolder {
    /// Creates the folder if need be, and refuses one that is in use or holds a cluster of another size.
    pub fn lock(dir: &Path, nodes: u16) -> Result<Self> {
        let shown = dir.display();
        let unusable =
            || format!("cannot use the folder {shown}; check its permissions, or choose another");
        fs::create_dir_all(dir).with_context(unusable)?;
        let lock = File::open(dir).with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another cluster is using {shown}; stop it, or choose another folder")
            }
            locked => locked.with_context(unusable)?,
        }
        let locked = Self(lock);
        millrace_store::make_private(dir);
        let path = dir.join(NODE_COUNT);
        let recorded = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read.with_context(unusable)?,
        };
        // A crash can leave the file empty, which is no reason to refuse the folder.
        match recorded.trim() {
            "" => fs::write(&path, format!("{nodes}\n")).with_context(unusable)?,
            founded => ensure!(
                founded == nodes.to_string(),
                "{shown} holds a {founded}-node cluster, not a {nodes}-node one; start {founded} nodes, or choose another folder"
            ),
        }
        Ok(locked)
    }

    /// Makes a folder that is removed when the result is dropped, and removes those that killed processes have left.
    pub fn temporary() -> Result<TempDir> {
        let parent = std::path::absolute(std::env::temp_dir())?;
        remove_abandoned(&parent);
        let unusable = || {
            format!(
                "cannot make a folder in {}; set TMPDIR to another",
                parent.display()
            )
        };
        let dir = TempDir::with_prefix_in(TEMPORARY_PREFIX, &parent).with_context(unusable)?;
        fs::write(dir.path().join(THROWAWAY), "").with_context(unusable)?;
        Ok(dir)
    }

    /// Whether [`temporary`](Self::temporary) has made a folder for this user, and a cluster has locked it since.
    pub fn is_throwaway(dir: &Path) -> bool {
        let user = rustix::process::geteuid().as_raw();
        dir.symlink_metadata()
            .is_ok_and(|it| it.is_dir() && it.uid() == user)
            && [THROWAWAY, NODE_COUNT]
                .iter()
                .all(|name| dir.join(name).exists())
    }

    /// Removes a folder that [is a throwaway](Self::is_throwaway), unless its cluster still holds the lock.
    pub fn remove_unless_locked(dir: &Path) {
        if File::open(dir).is_ok_and(|it| it.try_lock_shared().is_ok()) {
            _ = fs::remove_dir_all(dir);
        }
    }

    /// One node's data folder.
    pub fn node_dir(dir: &Path, id: u32) -> PathBuf {
        dir.join(format!("node-{id}"))
    }
}

fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(TEMPORARY_PREFIX.as_bytes())
            && ClusterFolder::is_throwaway(&entry.path())
        {
            ClusterFolder::remove_unless_locked(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_serves_one_cluster_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let first = ClusterFolder::lock(dir.path(), 3).unwrap();
        let error = ClusterFolder::lock(dir.path(), 3).unwrap_err().to_string();
        assert!(error.contains("another cluster"), "{error}");
        drop(first);
        ClusterFolder::lock(dir.path(), 3).unwrap();
    }

    #[test]
    fn a_folder_made_with_another_node_count_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        ClusterFolder::lock(dir.path(), 5).unwrap();
        let error = ClusterFolder::lock(dir.path(), 3).unwrap_err().to_string();
        assert!(error.contains("start 5 nodes"), "{error}");
    }

    #[test]
    fn only_a_throwaway_folder_that_has_lost_its_owner_is_removed() {
        let parent = tempfile::tempdir().unwrap();
        let make = |name: &str, is_throwaway: bool| {
            let dir = parent.path().join(format!("{TEMPORARY_PREFIX}{name}"));
            fs::create_dir(&dir).unwrap();
            if is_throwaway {
                fs::write(dir.join(THROWAWAY), "").unwrap();
            }
            dir
        };
        let dirs = [
            make("left", true),
            make("used", true),
            make("new", true),
            make("named", false),
        ];
        ClusterFolder::lock(&dirs[0], 1).unwrap();
        let _used = ClusterFolder::lock(&dirs[1], 1).unwrap();
        ClusterFolder::lock(&dirs[3], 1).unwrap();
        remove_abandoned(parent.path());
        assert_eq!(dirs.map(|it| it.exists()), [false, true, true, true]);
    }
}

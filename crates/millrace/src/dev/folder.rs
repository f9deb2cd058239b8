//! The folder that holds a development cluster between runs.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// Holds the number of nodes that the cluster was founded with.
const NODE_COUNT: &str = "node-count";

/// Keeps other `dev` commands out of a folder until it is dropped.
#[derive(Debug)]
pub struct FolderLock(File);

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started still has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// Creates the folder if need be, and refuses one that is in use or holds a cluster of another size.
pub fn lock(dir: &Path, nodes: u16) -> Result<FolderLock> {
    let shown = dir.display();
    let unusable =
        || format!("cannot use the folder {shown}; check its permissions, or choose another --dir");
    fs::create_dir_all(dir).with_context(unusable)?;
    let lock = File::open(dir).with_context(unusable)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another millrace process is using {shown}; stop it, or choose another --dir")
        }
        locked => locked.with_context(unusable)?,
    }
    let locked = FolderLock(lock);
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
            "{shown} holds a {founded}-node cluster, not a {nodes}-node one; pass --nodes {founded}, or choose another --dir"
        ),
    }
    Ok(locked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_serves_one_command_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let first = lock(dir.path(), 3).unwrap();
        let error = lock(dir.path(), 3).unwrap_err().to_string();
        assert!(error.contains("another millrace process"), "{error}");
        drop(first);
        lock(dir.path(), 3).unwrap();
    }

    #[test]
    fn a_folder_made_with_another_node_count_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        lock(dir.path(), 5).unwrap();
        let error = lock(dir.path(), 3).unwrap_err().to_string();
        assert!(error.contains("pass --nodes 5"), "{error}");
    }
}

//! The file that says whose folder this is. It is kept twice, because nothing else can be read without it.

use std::path::Path;

use millrace_record::NodeId;
use uuid::Uuid;

use crate::error::At;
use crate::{FileSystem, StoreError, checksum};

/// The version of everything in a data folder.
const FORMAT: u32 = 1;
const NAMES: [&str; 2] = ["identity", "checkpoints/identity"];
const MAX_BYTES: u64 = 4096;

/// Whose folder this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The node's id.
    pub node: NodeId,
    /// Made with the folder, so that an empty folder cannot pass for the node that it replaces.
    pub incarnation: Uuid,
    /// The cluster, once the node belongs to one.
    pub cluster: Option<Uuid>,
}

impl Identity {
    pub(crate) fn load(fs: &dyn FileSystem, dir: &Path) -> Result<Option<Self>, StoreError> {
        match NAMES.map(|name| Self::load_copy(fs, dir, &dir.join(name))) {
            [Ok(None), second] | [Err(StoreError::Damaged { .. }), second @ Ok(Some(_))] => second,
            [first, _] => first,
        }
    }

    /// What is wrong with each copy that is not this folder's.
    pub(crate) fn faults(&self, fs: &dyn FileSystem, dir: &Path) -> Vec<StoreError> {
        let fault = |name| match Self::load_copy(fs, dir, &dir.join(name)) {
            Ok(Some(found)) if found.incarnation == self.incarnation => None,
            Ok(_) => Some(StoreError::damaged(&dir.join(name), "it is missing")),
            Err(error) => Some(error),
        };
        NAMES.into_iter().filter_map(fault).collect()
    }

    fn load_copy(fs: &dyn FileSystem, dir: &Path, path: &Path) -> Result<Option<Self>, StoreError> {
        let Some(file) = fs.open(path).at(path)? else {
            return Ok(None);
        };
        let bytes = file.read_at(0, file.size().at(path)?.min(MAX_BYTES) as usize);
        let bytes = bytes.ok().flatten().unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let parts = text.rsplit_once("checksum ");
        if parts.is_none_or(|(body, _)| with_checksum(body) != text) {
            return Err(StoreError::damaged(path, "it fails its checksum"));
        }
        let field = |name| {
            let value = text.lines().find_map(|line| line.strip_prefix(name));
            value.unwrap_or_default()
        };
        if field("format ") != FORMAT.to_string() {
            return Err(StoreError::UnknownFormat {
                dir: dir.into(),
                found: field("format ").into(),
                known: FORMAT,
            });
        }
        match (field("node ").parse(), field("incarnation ").parse()) {
            (Ok(node), Ok(incarnation)) => Ok(Some(Self {
                node: NodeId(node),
                incarnation,
                cluster: field("cluster ").parse().ok(),
            })),
            _ => Err(StoreError::damaged(path, "it names no node")),
        }
    }

    pub(crate) fn save(&self, fs: &dyn FileSystem, dir: &Path) -> Result<(), StoreError> {
        let node = self.node;
        let incarnation = self.incarnation;
        let cluster = self.cluster.map_or("none".into(), |id| id.to_string());
        let body = format!(
            "millrace data folder\nformat {FORMAT}\nnode {node}\nincarnation {incarnation}\ncluster {cluster}\n"
        );
        for path in NAMES.map(|name| dir.join(name)) {
            let draft = path.with_extension("new");
            let folder = path.parent().unwrap_or(dir);
            fs.create_dir(folder).at(folder)?;
            let file = fs.create(&draft).at(&draft)?;
            let text = with_checksum(&body);
            file.write_at(0, text.as_bytes()).at(&draft)?;
            file.sync().at(&draft)?;
            fs.rename(&draft, &path).at(folder)?;
            fs.sync_dir(folder).at(folder)?;
        }
        Ok(())
    }
}

fn with_checksum(body: &str) -> String {
    format!("{body}checksum {:08x}\n", checksum(&[body.as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OsFileSystem;

    #[test]
    fn a_folder_from_a_later_release_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let text = with_checksum("millrace data folder\nformat 2\n");
        std::fs::write(dir.path().join(NAMES[0]), text).unwrap();
        let error = Identity::load(&OsFileSystem, dir.path()).unwrap_err();
        assert!(matches!(error, StoreError::UnknownFormat { found, .. } if found == "2"));
    }
}

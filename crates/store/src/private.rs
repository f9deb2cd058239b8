//! Keeps a data folder from other users of the machine.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Under this umask, which also governs sled, new folders are 0700 and new files 0600.
pub const PRIVATE_UMASK: u32 = 0o077;
/// Marks a folder that all users share, such as /tmp.
const STICKY: u32 = 0o1000;
/// How the names start in a node's folder, and in that of `millrace dev`. The folder may hold others, such as lost+found.
const OWN: [&str; 7] = [
    "ballast",
    "checkpoints",
    "damaged",
    "identity",
    "journal",
    "node-",
    "sled",
];

/// Takes every right of group and others from a data folder, if it exists, and from all of the node's files in it.
///
/// What belongs to another user, such as the root of a mounted volume, cannot be changed and is logged. Blocks.
pub fn make_private(dir: &Path) {
    restrict(dir);
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if OWN.iter().any(|own| name.starts_with(own)) {
            restrict_all(&entry.path());
        }
    }
}

/// `path` itself may be a link to another disk. No link inside it is followed.
fn restrict_all(path: &Path) {
    restrict(path);
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
        .for_each(|entry| restrict_all(&entry.path()));
}

fn restrict(path: &Path) {
    let restricted = fs::metadata(path).and_then(|found| match found.permissions().mode() {
        mode if mode & PRIVATE_UMASK == 0 || mode & STICKY != 0 => Ok(()),
        mode => fs::set_permissions(path, Permissions::from_mode(mode & 0o700)),
    });
    if let Err(cause) = restricted
        && cause.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!(
            "{} cannot be closed to other users: {cause}; give it to the user that runs the node",
            path.display()
        );
    }
}

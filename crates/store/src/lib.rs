//! A node's data folder: one journal for every replica's frames, and keys that say where things are.
//!
//! Nothing is durable until it is in the journal or the checkpoint log; sled can always be rebuilt from those two.
//! The store knows nothing of Raft's rules or of the network. Start with [`Store`]. `journal/writer` has the fsync that
//! makes a write durable, and `recovery` opens a folder after a crash.

mod aside;
mod check;
mod checkpoint;
mod disk_status;
mod entries;
mod erasure;
mod error;
mod frames;
mod free_space;
mod fs;
mod identity;
mod journal;
mod kept;
mod keys;
mod log;
mod old_folder;
mod private;
mod reclaim;
mod recovery;
mod replica_id;
mod scrub;
mod settings;
mod shared;
mod shrink;
mod state;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod usage;

#[allow(missing_docs, reason = "documented in the .proto file")]
mod disk {
    include!(concat!(env!("OUT_DIR"), "/millrace.store.rs"));
}

pub use aside::{Label, SetAside};
pub use check::{Finding, Remedy, Report, check};
pub use disk::{EntryId, Vote};
pub use disk_status::DiskStatus;
pub use entries::LogRepair;
pub use error::StoreError;
pub use frames::FrameReader;
pub use free_space::DiskSpace;
pub use fs::{Capacity, File, FileSystem, OsFileSystem};
pub use identity::Identity;
pub use journal::{FRAME_HEADER_BYTES, Frame, Leftover, Location, direct_buffer};
pub use keys::{Changes, Space};
pub use log::LogSummary;
pub use old_folder::OldFolder;
pub use private::{PRIVATE_UMASK, make_private};
pub use reclaim::SparseFiles;
pub use replica_id::ReplicaId;
pub use scrub::Scrubber;
pub use settings::StoreSettings;
pub use store::Store;
pub use usage::{Pin, SparseFile};

/// The most files that a store has open at once, besides [`StoreSettings::max_shrinking_files`]: 8 for reads, 6 for the
/// checkpoint log, 4 each for the journal, sled and the scrub, and 6 for copies, removals and the lock.
pub const OPEN_FILES: u64 = 32;

/// The folders of the two logs.
const JOURNAL: &str = "journal";
const CHECKPOINTS: &str = "checkpoints";

/// The unit that a disk may tear. No two writes to either log share one.
const SECTOR_BYTES: usize = 4096;

/// The CRC32C of `parts`, one after another.
fn checksum(parts: &[&[u8]]) -> u32 {
    millrace_record::checksum(parts.iter().copied())
}

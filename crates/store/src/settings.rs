//! What a store is told when it is opened.

use std::time::Duration;

/// The store's sizes and times.
#[derive(Clone, Debug)]
pub struct StoreSettings {
    /// A journal file takes no more writes once it is this large. At most 1 GiB.
    pub journal_file_bytes: usize,
    /// How much of the journal's end is kept in memory.
    pub cache_bytes: usize,
    /// How often changed keys are made durable, unless there are thousands.
    pub checkpoint_interval: Duration,
    /// The checkpoint log never starts over below this size.
    pub checkpoint_log_bytes: u64,
    /// The free space below which the disk is full, besides what the keys need. By default it follows the disk's size.
    pub reserve_bytes: Option<u64>,
    /// Peers can refill the node, so a folder that may have lost a vote or an entry is set aside and not refused.
    pub can_be_refilled: bool,
    /// How long deleted bytes may stay in the folder.
    pub erase_within: Duration,
    /// How many removed files may wait, open, for their space to be given back in steps. Any more are freed whole.
    pub max_shrinking_files: usize,
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            journal_file_bytes: 64 << 20,
            cache_bytes: 64 << 20,
            checkpoint_interval: Duration::from_secs(1),
            checkpoint_log_bytes: 16 << 20,
            reserve_bytes: None,
            can_be_refilled: false,
            erase_within: Duration::from_secs(24 * 3600),
            max_shrinking_files: 64,
        }
    }
}

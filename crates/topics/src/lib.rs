//! A topic's partitions as one node serves them: reads, offsets, and controllers for retention, compaction and resizes.
//!
//! This crate knows nothing of groups, transactions or users. Start with [`Partitions`], then [`Fetcher`].

mod compaction;
mod cpu_pool;
mod fetch;
mod partitions;
mod resizing;
mod retention;
mod traffic;

pub use compaction::{CompactionController, check_policy, has_records};
pub use cpu_pool::CpuPool;
pub use fetch::{
    FetchLimits, Fetched, Fetcher, Gathered, NextRecord, Portion, ReadCheck, Reader, Wanted,
    record_size,
};
pub use partitions::{CONCURRENT_PARTITIONS, PartitionState, Partitions, Target, TopicName, plan};
pub use resizing::{Override, ResizeController};
pub use retention::RetentionController;
pub use traffic::Traffic;

//! Records, the batch format that carries them, the ids that name things, and the choice of partition.
//!
//! A batch is Kafka's v2 record batch, on the wire and on disk. This crate does no I/O and is shared by nodes and
//! clients. Start with [`Batch`].

mod batch;
mod builder;
mod checksum;
mod compression;
mod fingerprint;
mod ids;
mod marker;
mod partitioner;
mod planted;
mod record;
mod sift;

pub use batch::{
    BATCH_HEADER_BYTES, BATCH_PREFIX_BYTES, Batch, BatchError, MAX_BATCH_BYTES, ProducerStamp,
    next_sequence,
};
pub use builder::BatchBuilder;
pub use checksum::checksum;
pub use compression::Compression;
pub use fingerprint::Fingerprint;
pub use ids::{NodeId, Offset, TopicId};
pub use marker::RecentCommits;
pub use partitioner::partition_for_key;
#[doc(hidden)]
pub use planted::is_planted;
pub use record::{Header, Record, Records, now_ms};
pub use sift::Keyed;

//! Records, the batch format that carries them, the ids that name things, and the choice of partition.
//!
//! A batch is Kafka's v2 record batch, on the wire and on disk. Nodes and clients share this crate, so it must not know
//! of I/O, async, storage or Raft. Start with [`Batch`], which [`BatchBuilder`] writes and [`Cursor`] reads.

mod batch;
mod builder;
mod checksum;
mod clock;
mod compression;
mod cursor;
mod error;
mod fingerprint;
mod ids;
mod marker;
mod partitioner;
mod planted;
mod record;
mod sift;

pub use batch::{
    BATCH_HEADER_BYTES, BATCH_PREFIX_BYTES, Batch, MAX_BATCH_BYTES, ProducerStamp, next_sequence,
};
pub use builder::BatchBuilder;
pub use checksum::checksum;
pub use clock::now_ms;
pub use compression::Compression;
pub use cursor::Cursor;
pub use error::BatchError;
pub use fingerprint::Fingerprint;
pub use ids::{NodeId, Offset, TopicId};
pub use marker::RecentCommits;
pub use partitioner::partition_for_key;
#[doc(hidden)]
pub use planted::is_planted;
pub use record::{Header, Record, Records};
pub use sift::Keyed;

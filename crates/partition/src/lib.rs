//! A partition: its offsets, producers, transactions and seals, where its batches lie, and how a replica fetches those
//! that it lacks.
//!
//! This crate knows nothing of topics or of any client protocol. Start with [`Partition`], the way in from any node,
//! then `state`, which decides what an append does, and [`LocalLog`], which holds one replica's batches.

mod aborts;
mod compaction;
mod error;
mod index;
mod isolation;
mod log;
mod partition;
mod reclaim;
mod recovery;
mod replica;
mod seals;
mod state;
mod transactions;
mod transfer;

#[allow(
    missing_docs,
    reason = "a comment stands where the name does not say it"
)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/millrace.partition.rs"));
}

pub use compaction::{CompactionLimits, CompactionRules, Compactor};
pub use error::{AppendError, ReadError};
#[doc(hidden)]
pub use index::{Index, Row};
pub use isolation::Isolation;
pub use log::{Damage, LocalLog};
pub use partition::{
    Appended, Checks, Found, MIN_PRODUCER_MEMORY, Numbering, Partition, Progress, Routing,
};
pub use reclaim::reclaim;
pub use recovery::{resumption, resumption_at_level_3};
pub use replica::PartitionReplica;
pub use seals::PartitionStatus;
pub use transactions::{OpenTransaction, ProducerState};
pub use transfer::Transfers;
pub use wire::{Chooser, Seal, StreamRange, TransactionToken};

//! Consumer groups: their members, who owns which partition, and their committed offsets.
//!
//! Groups are spread by name over a fixed number of shards, each a Raft group. It knows nothing of records or of any
//! client protocol, and of topics only what its commands tell it. Start with `state`, which is what a shard replicates.
//! `timers` is what only its leader keeps.

mod assignor;
mod group;
mod member;
mod replica;
mod shard;
mod state;
#[cfg(test)]
mod tests;
mod timers;

/// The commands and questions that a shard takes.
#[allow(
    missing_docs,
    reason = "a comment stands where the name does not say it"
)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/millrace.coordinator.rs"));
}

pub use member::{Partitions, unpack};
pub use replica::ShardReplica;
pub use shard::Shard;
pub use timers::TICK;

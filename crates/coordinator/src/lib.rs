//! The group and transaction coordinator. It owns consumer groups (members, partition owners and committed offsets)
//! and transactional ids.
//!
//! Groups and transactional ids are spread by name over a fixed number of shards, each a Raft group. The coordinator
//! must know nothing of records, and knows of topics only what its commands say. Start with `state`, which is what a
//! shard replicates. Only a shard's leader keeps `timers`.
//!
//! A `group` assigns its partitions itself, to members that have a stream or are `polling`. A `classic` group leaves
//! the assignment to one of its members. Both kinds use `membership` to add and remove members, and `commits` to fence
//! offset commits. `reconciling` gives polling members Kafka's epochs, and `migration` moves a running group between
//! the two kinds. `idle` says which groups may be removed.
//!
//! `transactions` decides which transactions commit, and `pending` holds a group's offsets until then. `rewinding`
//! gives a member the records of an aborted transaction again.

mod assignor;
mod classic;
mod commits;
mod group;
mod idle;
mod member;
mod membership;
mod migration;
mod pending;
mod polling;
mod reconciling;
mod replica;
mod rewinding;
mod shard;
mod state;
#[cfg(test)]
mod tests;
mod timers;
mod transactions;
mod waits;

/// The commands and questions that a shard takes.
#[allow(
    missing_docs,
    reason = "a comment stands where the name does not say it"
)]
#[allow(
    clippy::large_enum_variant,
    reason = "commands are applied as they are decoded"
)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/millrace.coordinator.rs"));
}

pub use member::{Partitions, pack, unpack};
pub use replica::ShardReplica;
pub use shard::Shard;
pub use timers::TICK;

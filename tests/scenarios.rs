//! The behaviours that people know a log by, through the Rust client.

mod partitions;
mod replication;

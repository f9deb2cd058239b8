//! The behaviours that people know a log by, through the Rust client.

mod consumer;
mod groups;
mod idle_groups;
mod leaving;
mod partitions;
mod replication;

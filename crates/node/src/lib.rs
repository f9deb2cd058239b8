//! One node: its settings, its listeners, and the order in which its parts start and stop.
//!
//! This crate must not know what process it runs in, so it handles no signal and sets up no log. The `millrace` binary
//! and `millrace-embedded` both run it. Start with [`Config`], and then [`run`].

mod certificates;
mod client_socket;
mod config;
mod connection;
mod folder;
mod health;
mod idle;
mod kafka;
mod listener;
mod listeners;
mod loopback;
mod node;
mod open_files;
mod peers;
mod security;
mod slots;
mod sources;
mod values;

pub use config::Config;
pub use folder::ClusterFolder;
pub use loopback::{Addresses, FreePorts, THROWAWAY_SETTINGS};
pub use node::{FailedOpening, needs_reopening, run};
pub use security::AdminLogin;
pub use sources::Sources;

/// A setting that cannot be used, with what to give instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSetting(pub String);

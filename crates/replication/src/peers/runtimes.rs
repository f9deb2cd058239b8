//! The node's main runtime, and a thread that is only for heartbeats.
//!
//! On the main runtime a heartbeat would queue behind the tasks of thousands of Raft groups. An overloaded node would
//! then pass for a dead one, and the elections that follow would add to the load.
//!
//! A node whose main runtime hangs still counts as down. Only that runtime polls the sockets that the node has accepted,
//! so the node never sees the question that each peer sends it, and the peer hangs up.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct Runtimes {
    pub main: Handle,
    pub heartbeats: Handle,
    _running: DropGuard,
}

impl Runtimes {
    /// Takes the caller's runtime as the main one. The heartbeats' thread runs until the result is dropped.
    pub fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let dropped = CancellationToken::new();
        let runtimes = Self {
            main: Handle::current(),
            heartbeats: runtime.handle().clone(),
            _running: dropped.clone().drop_guard(),
        };
        let thread = std::thread::Builder::new().name("heartbeats".into());
        thread.spawn(move || runtime.block_on(dropped.cancelled()))?;
        Ok(runtimes)
    }
}

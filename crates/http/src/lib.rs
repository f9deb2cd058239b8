//! The HTTP front. It owns the health checks, the metrics page and the web console. It translates calls to the
//! broker's operations, which check all rights, and must know nothing of Raft or of the disk.
//!
//! Start with [`serve`], then `routes`. `auth` turns other sites away and logs callers in. The console's own files are
//! in `console/`, and are built into the binary as they stand.

mod auth;
mod cluster;
mod groups;
mod records;
mod reply;
mod routes;
mod server;
mod topics;
mod transactions;

pub use routes::routes;
pub use server::{serve, serve_idle};

/// How a node treats HTTP clients.
#[derive(Clone, Debug)]
pub struct HttpSettings {
    /// The domain names under which a node that needs no login answers, in lower case.
    pub hosts: Vec<String>,
}

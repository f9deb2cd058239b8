//! The plumbing that the tests stand on. Ports, processes and waiting come from the kit in `tests/kit`.

mod api;
mod cluster;
mod http;
mod load;
mod member;
mod messages;
mod programs;
mod publisher;
mod rot;
mod sequences;
mod transactor;
mod worker;

pub use api::*;
pub use cluster::*;
pub use load::*;
pub use member::*;
pub use messages::*;
pub use millrace_testkit::*;
pub use programs::*;
pub use publisher::*;
pub use rot::*;
pub use sequences::*;
pub use transactor::*;
pub use worker::*;

//! The plumbing that the tests stand on.

mod api;
mod cluster;
mod load;
mod messages;
mod ports;
mod process;
mod wait;

pub use api::*;
pub use cluster::*;
pub use load::*;
pub use messages::*;
pub use ports::*;
pub use process::*;
pub use wait::*;

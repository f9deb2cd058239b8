//! The plumbing that the tests stand on.

mod api;
mod cluster;
mod http;
mod load;
mod member;
mod messages;
mod ports;
mod process;
mod rot;
mod sequences;
mod transactor;
mod wait;
mod worker;

pub use api::*;
pub use cluster::*;
pub use load::*;
pub use member::*;
pub use messages::*;
pub use ports::*;
pub use process::*;
pub use rot::*;
pub use sequences::*;
pub use transactor::*;
pub use wait::*;
pub use worker::*;

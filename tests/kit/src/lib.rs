//! Starts real `millrace` processes on loopback, for the tests and the benchmarks.
//!
//! The kit owns ports, folders and processes, and releases each when its owner is dropped. It knows none of Millrace's
//! crates and chooses no setting: the caller names the binary, gives the settings and talks to the nodes.
//!
//! Start with [`Launcher`].

mod child;
mod command;
mod launcher;
mod output;
mod ports;
mod process;
mod wait;

pub use child::Child;
pub use command::{Command, Surroundings, shell};
pub use launcher::Launcher;
pub use output::{Output, assert_mentions};
pub use ports::{Listener, MAX_NODES, Ports};
pub use process::Process;
pub use wait::{DEADLINE, eventually, require, within_deadline};

//! The command line, as scripts rely on it.

mod admin;
mod bench;
pub mod conventions;
mod dev;
mod ephemeral;
mod files;
mod groups;
mod records;

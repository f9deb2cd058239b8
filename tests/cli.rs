//! The command line, as scripts rely on it.

mod admin;
mod bench;
mod conventions;
mod dev;
mod groups;
mod records;

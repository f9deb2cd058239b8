//! Millrace from outside: real `millrace` processes on loopback, driven through gRPC, the Rust client and the command
//! line.
//!
//! Start with [`harness::Cluster`]. Run a part with `cargo test --test cluster faults::`.

mod api;
mod budgets;
mod cli;
mod compaction;
mod damage;
mod faults;
mod harness;
mod health;
mod http;
mod kafka;
mod mistakes;
mod operations;
mod refills;
mod resizing;
mod retention;
mod scenarios;
mod security;
mod startup;
mod storm;
mod time;
mod transactions;
mod upgrade;

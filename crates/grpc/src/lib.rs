//! The gRPC front. It translates `proto/millrace/v1` to the broker's operations and back, and decides nothing.
//!
//! Start with [`serve`]. Each service has a module.

mod access;
mod cluster;
mod consume;
mod convert;
mod fetch;
mod groups;
mod health;
mod pages;
mod produce;
mod records;
mod server;
mod streams;
mod topics;
mod transactions;
mod windows;
mod wire;

pub use server::serve;
pub use windows::DataFrames;

/// Every service. A call brings its own way to the broker.
#[derive(Clone)]
struct Front;

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

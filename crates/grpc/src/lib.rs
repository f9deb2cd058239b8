//! The gRPC front. It owns the framing, paging and backpressure of calls. It translates `proto/millrace/v1` to the
//! broker's operations and back, and must know nothing of Raft or of the disk.
//!
//! Start with [`serve`], then `wire`, which every call passes through. Each service has a module.

mod access;
mod cluster;
mod consume;
mod convert;
mod fetch;
mod groups;
mod health;
mod pages;
mod produce;
mod publish;
mod records;
mod server;
mod streams;
mod topics;
mod transactions;
mod windows;
mod wire;

pub use server::serve;
pub use windows::DataFrames;

/// Every service. Each call carries its own `Access` to the broker.
#[derive(Clone)]
struct Front;

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

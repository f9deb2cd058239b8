//! The gRPC front. It translates `proto/millrace/v1` to the broker's operations and back, and decides nothing.
//!
//! Start with [`serve`]. Each service has a module.

mod cluster;
mod consume;
mod convert;
mod fetch;
mod groups;
mod produce;
mod records;
mod server;
mod topics;
mod wire;

pub use server::serve;

/// Every service, on one broker.
#[derive(Clone)]
struct Front(std::sync::Arc<millrace_broker::Broker>);

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

//! The operations that every front offers: it checks a request once, finds the partition, and bounds what is in flight.
//!
//! It knows nothing of any client protocol. Start with [`Broker`], then `produce`, `reader` and `groups`.

mod broker;
mod caller;
mod error;
pub mod groups;
mod offsets;
mod outflow;
mod packing;
mod produce;
mod reader;
mod room;

pub use broker::{Broker, BrokerSettings, PartitionState, TopicName};
pub use caller::{Caller, Pulse};
pub use error::{Error, ErrorKind};
pub use millrace_cluster::{NewTopic, NodeStatus, Status, Topic};
pub use millrace_partition::Found;
pub use offsets::Target;
pub use outflow::{Outflow, Unsent};
pub use packing::Records;
pub use produce::{BatchResult, Payload, Pipelining, Write, Written};
pub use reader::{Fetched, Portion, Reader};

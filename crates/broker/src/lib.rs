//! The operations that every front offers: it checks a request once, finds the partition, and bounds what is in flight.
//!
//! It knows nothing of any client protocol. Start with [`Broker`], then `produce`, `reader` and `groups`.

mod broker;
mod caller;
mod compaction;
mod error;
mod gather;
pub mod groups;
mod offsets;
mod outflow;
mod packing;
mod produce;
mod reader;
mod retention;
mod room;

pub use broker::{Broker, BrokerSettings, PartitionState, TopicName};
pub use caller::{Caller, Pulse};
pub use error::{Error, ErrorKind};
pub use gather::{Gathered, Quota, Wanted};
pub use millrace_cluster::{
    Catalog, NewTopic, NodeStatus, Status, Topic, check_name, read_settings, setting_name,
};
pub use millrace_partition::Found;
pub use millrace_replication::Leader;
pub use offsets::Target;
pub use outflow::{Outflow, Unsent};
pub use packing::Records;
pub use produce::{BatchResult, Payload, Pipelining, Write, Written};
pub use reader::{Fetched, Portion, Reader};

//! The operations that every front offers: it decides who may do what, checks a request once, finds the partition, and bounds what is in flight.
//!
//! It knows nothing of any client protocol. A front reaches it through an [`Access`] alone. Start there, then `produce`, `reader`, `groups` and `transactions`.

mod access;
mod broker;
mod budget;
mod caller;
mod compaction;
mod error;
mod gather;
pub mod groups;
mod leftovers;
mod logins;
mod monitor;
mod offsets;
mod packing;
mod produce;
mod reader;
mod recovery;
mod resizing;
mod retention;
mod room;
pub mod transactions;

pub use access::{Access, Contact, Placement, Revocation};
pub use broker::{Broker, BrokerSettings, PartitionState, TopicName};
pub use budget::{
    Arriving, Behind, Budget, Inflow, OpenCall, Outflow, PROVEN_BYTES, Unread, Unsent,
};
pub use caller::{Caller, Pulse};
pub use error::{Error, ErrorKind};
pub use gather::{Gathered, Quota, Wanted};
pub use logins::{LOGIN_TIMEOUT, MIN_PASSWORD_CHARACTERS, Scram};
pub use millrace_cluster::{
    Assignment, Catalog, Grant, NewTopic, NodeStatus, Resource, Right, SETTINGS, Setting,
    SettingKind, Status, Topic, User, check_name, new_defaults, read_settings, setting_name,
};
pub use millrace_partition::{Found, Isolation, ProducerState};
pub use millrace_replication::Leader;
pub use millrace_security::{Hash, Verifier};
pub use monitor::{History, Load};
pub use offsets::Target;
pub use packing::{Records, record_size};
pub use produce::{BatchResult, KafkaWrite, Lineup, Payload, Pipelining, Write, Written};
pub use reader::{Fetched, Portion, Reader};
pub use recovery::resumption;
pub use resizing::Override;

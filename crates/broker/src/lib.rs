//! The operations that every front offers: the broker decides who may do what, and passes each call to its service.
//!
//! The broker knows no client protocol. A front depends on this crate and on none of the services' crates, so no front
//! can bypass [`Access`]. Start there, then read [`Broker`], which builds the services, and `produce`, the write path.

mod access;
mod broker;
mod monitor;
mod produce;
mod recovery;

pub use access::{
    Access, ClusterApi, GroupsApi, KafkaEndpoint, Placement, RecordsApi, TopicsApi,
    TransactionsApi, UsersApi,
};
pub use broker::{Broker, BrokerSettings, Supervisor};
pub use millrace_auth::{
    Authenticator, LOGIN_TIMEOUT, MIN_PASSWORD_CHARACTERS, Principal, Revocation, Scram,
};
pub use millrace_budget::{
    Arriving, Behind, Budget, Caller, OpenCall, PROVEN_BYTES, Pulse, ReceiveBudget, SendBudget,
    Unread, Unsent,
};
pub use millrace_cluster::{
    Assignment, Grant, NewTopic, NodeStatus, Resource, Right, SETTINGS, Setting, SettingKind,
    Status, Topic, User, check_name, new_defaults, read_settings, setting_name,
};
pub use millrace_error::{Error, ErrorKind};
pub use millrace_partition::{Found, Isolation, ProducerState};
pub use millrace_replication::Leader;
pub use millrace_security::{Hash, Verifier};
pub use millrace_topics::{
    FetchLimits, Fetched, Gathered, Override, PartitionState, Portion, Reader, Target, TopicName,
    Wanted, record_size,
};
pub use monitor::{History, Load};
pub use produce::{
    BatchResult, Interruption, KafkaWrite, OrderingQueue, Payload, Pipelining, Publication,
    Records, Write, Written,
};
pub use recovery::resumption;

/// What the operations on groups take and return.
pub mod groups {
    pub use millrace_coordinator::pack;
    pub use millrace_coordinator::wire::{
        Assignor, Claim, ClassicMember, Description, PartitionRun, Phase, Protocol, Rebalance,
        Refusal, Stage,
    };
    pub use millrace_groups::{
        Event, Failure, GroupDescription, GroupMember, GroupOffset, GroupOffsets, GroupProgress,
        Heartbeat, HeartbeatReply, Join, JoinReply, JoinRequest, Lag, Listing, MAX_METADATA_BYTES,
        Output, QUEUED_EVENTS, Request, SeekTarget, TopicPartition, Transact,
    };
}

/// What the operations on transactions take and return.
pub mod transactions {
    pub use millrace_coordinator::wire::EnlistedTopic;
    pub use millrace_transactions::{
        Committer, Holder, Holdup, Opener, Origin, TIMEOUTS, Transaction, TransactionPhase,
        TransactionProtocol,
    };
}

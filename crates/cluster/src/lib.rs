//! The cluster's metadata: its nodes, its topics and their settings, where each replica lives, and its users.
//!
//! This crate knows nothing of records, nor of what runs inside a partition. Start with [`Cluster`], which builds the
//! services, then [`MetadataClient`] and [`LeaderRouter`]. `founding` forms a cluster, `state` is what its Raft group
//! replicates, and `reconcile` makes a node's replicas match the state. `planner` and `balancer` move replicas.

mod absence;
mod addresses;
mod admission;
mod assignment;
mod balancer;
mod catalog;
mod cluster;
mod codec;
mod contact;
mod dialer;
mod discovery;
mod error;
mod features;
mod founding;
mod growth;
mod layout;
mod layouts;
mod local_node;
mod logins;
mod lone_salvage;
mod member_key;
mod metadata;
mod names;
mod new_groups;
mod node_admin;
mod node_keys;
mod placement;
mod placer;
mod planner;
mod presence;
mod producer_ids;
mod recent;
mod reconcile;
mod recovery;
mod refill;
mod router;
mod rules;
mod set_aside;
mod settings;
mod split;
mod state;
mod status;
mod terms;
mod topic;
mod topic_admin;
mod user;
mod users;

#[allow(
    missing_docs,
    reason = "a comment stands where the name does not say it"
)]
mod wire {
    tonic::include_proto!("millrace.cluster");
}

pub use absence::{ensure_not_frozen, health_name};
pub use assignment::Assignment;
pub use catalog::{Catalog, Resolved};
pub use cluster::Cluster;
pub use contact::MajorityContact;
pub use error::JoinError;
pub use features::Feature;
pub use layouts::Layouts;
pub use local_node::ClusterSettings;
pub use logins::Logins;
pub use metadata::{Freshness, MetadataClient};
pub use names::{check_name, nearest};
pub use node_admin::NodeAdmin;
pub use placer::Placer;
pub use producer_ids::ProducerIds;
pub use reconcile::{OpenReplica, Replicated};
pub use recovery::{Lost, PartitionLoss, Recovered, Resume};
pub use refill::Refill;
pub use router::{Deadline, LeaderRouter, Repeat};
pub use rules::{Requester, Rules};
pub use settings::{
    SETTINGS, Setting, SettingKind, TimestampLimits, TopicConfig, new_defaults, read_settings,
    setting_name,
};
pub use status::{Census, ClusterHealth, NodeStatus, Status};
pub use topic::Topic;
pub use topic_admin::{NewTopic, TopicAdmin};
pub use user::{ADMIN, ANONYMOUS, User};
pub use users::Users;
pub use wire::{Grant, Resource, Right, Underway};

//! The cluster's metadata: its nodes, its topics and their settings, where each replica lives, and its users.
//!
//! It knows nothing of records, nor of what runs inside a partition. Start with [`Cluster`]. `founding` forms a cluster,
//! `state` is what its Raft group replicates, and `reconcile` makes a node's replicas match that. `planner` decides where
//! replicas move, and `moving` carries that out.

mod absence;
mod addresses;
mod admin;
mod admission;
mod assignment;
mod calls;
mod catalog;
mod cluster;
mod codec;
mod contact;
mod error;
mod features;
mod founding;
mod growth;
mod layout;
mod lone_salvage;
mod machine;
mod member_key;
mod moving;
mod node_keys;
mod nodes;
mod placement;
mod planner;
mod presence;
mod producer_ids;
mod readiness;
mod recent;
mod reconcile;
mod recovery;
mod refill;
mod resizing;
mod roster;
mod rules;
mod set_aside;
mod settings;
mod split;
mod state;
mod status;
mod terms;
mod topic;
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
pub use admin::NewTopic;
pub use assignment::Assignment;
pub use catalog::Catalog;
pub use cluster::{Cluster, ClusterSettings, OpenReplica, Replicated};
pub use contact::Contact;
pub use error::{ClusterError, JoinError};
pub use features::Feature;
pub use readiness::Census;
pub use recovery::{Lost, PartitionLoss, Recovered, Resume};
pub use refill::Refill;
pub use rules::{Principal, Rules};
pub use settings::{
    SETTINGS, Setting, SettingKind, TimestampLimits, new_defaults, read_settings, setting_name,
};
pub use status::{NodeStatus, Status};
pub use topic::{Topic, check_name, nearest};
pub use user::{ADMIN, ANONYMOUS, User};
pub use wire::{Grant, Resource, Right, Underway};

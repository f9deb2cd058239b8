//! Why a node cannot be part of its cluster.

use millrace_record::NodeId;
use millrace_store::StoreError;

/// Why a node must stop rather than go on with the peers or the folder that it was given.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum JoinError {
    #[error(
        "node {node} was started with --peers {theirs}, and this node with {ours}; give every node the same line"
    )]
    DifferentPeers {
        node: NodeId,
        theirs: String,
        ours: String,
    },
    #[error(
        "--peers has node {expected} at {address}, but node {found} answers there; correct the line"
    )]
    WrongAddress {
        address: String,
        expected: NodeId,
        found: NodeId,
    },
    #[error(
        "another process answers as node {node} at {address}; check --node-id, --peer-listen and --peers"
    )]
    Twin { node: NodeId, address: String },
    #[error(
        "node {node} is still running at {address}, so this data folder is a copy that is out of date; to move the node, stop it first and then copy its folder"
    )]
    Copy { node: NodeId, address: String },
    #[error("cannot join the cluster at {address}: {why}")]
    Refused { address: String, why: String },
    #[error(
        "node {0} has joined the cluster with another data folder since this one was last used; start it with that --data-dir, or with a new, empty one to have it refilled"
    )]
    Replaced(NodeId),
    #[error(
        "another cluster expects its node {0} at this peer address; to return to that cluster, start the node on its original --data-dir, or if that is lost, with --join and a new, empty one. Otherwise choose another --peer-listen, or decommission node {0} there"
    )]
    MissedElsewhere(NodeId),
    #[error(
        "the cluster was founded by nodes {recorded}, but --peers gives {given}; add a node with --join"
    )]
    OtherMembers { recorded: String, given: String },
    #[error(
        "this data folder belongs to cluster {ours}, but most of --peers belong to another cluster, {theirs}; check --data-dir and --peers"
    )]
    OtherCluster { ours: String, theirs: String },
    #[error(
        "this data folder holds a cluster of its own, {ours}, but --join names cluster {theirs}; to join that, give a new, empty --data-dir"
    )]
    JoinsAnother { ours: String, theirs: String },
    #[error(
        "this node has had logins, and without them its clients could read and change everything; set auth.admin.password.file, or to turn logins off, allow.unlocking=true"
    )]
    HadLogins,
    #[error(
        "node {0} has logins, and without them this node's clients could read and change everything; set auth.admin.password.file, or to turn logins off, allow.unlocking=true"
    )]
    PeerHasLogins(NodeId),
    #[error("cannot load the cluster's metadata: {0}")]
    Metadata(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

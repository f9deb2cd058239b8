//! The front for Kafka clients. It owns Kafka's wire protocol: connections, SASL, fetch sessions and error codes.
//! It translates requests to the broker's operations and back, and must know nothing of Raft or of the disk.
//!
//! Start with [`serve`]. `connection` keeps requests in order, `apis` lists them, and `decode` bounds the memory that
//! each takes. The other modules hold the handlers, which are functions of a `Call`: the caller and the header.

mod acls;
mod apis;
mod call;
mod classic;
mod codes;
mod commits;
mod configs;
mod connection;
mod consumer;
mod coordinators;
mod decode;
mod entries;
mod fault;
mod fetch;
mod fetch_session;
mod frame;
#[cfg(test)]
mod fuzz;
mod groups;
mod login;
mod metadata;
mod mid_login;
mod offsets;
mod produce;
mod quotas;
mod request;
mod sasl;
mod storage;
mod stranger;
mod topics;
mod transactions;
mod users;
mod versions;
mod writes;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use connection::serve;

/// How a node treats Kafka clients.
#[derive(Clone, Debug)]
pub struct KafkaSettings {
    /// The largest request, and the largest response other than a fetch's.
    pub max_request_bytes: usize,
    /// A connection is closed once it takes this long over a whole request, or over taking a response.
    pub max_idle: Duration,
    /// Whether asking for a topic's metadata creates it, if the client allows that.
    pub auto_create_topics: bool,
    /// The partitions of a topic whose creator does not say.
    pub default_partitions: u32,
    /// The session timeout of members that use the consumer protocol.
    pub consumer_session_timeout: Duration,
    /// The session timeouts that members of classic groups may ask for.
    pub classic_session_timeouts: RangeInclusive<Duration>,
    /// An empty classic group waits for more members until none has come for this long.
    pub initial_rebalance_delay: Duration,
    /// What to show as the log folder.
    pub data_dir: String,
}

/// One of a node's addresses for Kafka clients.
#[derive(Clone, Debug)]
pub struct Listener {
    /// Clients are told the address that each node has under this listener name.
    pub name: String,
    /// The listener binds every interface and advertises no address, so each client is told the address that it used.
    pub follows_client: bool,
    /// Connections have TLS.
    pub is_encrypted: bool,
    /// Clients must log in.
    pub has_sasl: bool,
    /// The PLAIN mechanism, which sends the password, is offered.
    pub offers_plain: bool,
    /// New credentials are accepted from other machines even without TLS.
    pub allows_plaintext_passwords: bool,
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// This node's address.
    pub local: std::net::SocketAddr,
    /// The client's address.
    pub remote: std::net::SocketAddr,
}

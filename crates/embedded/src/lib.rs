//! A Millrace node or cluster inside your own process, for tests and for applications that want an embedded log.
//!
//! The nodes are those of `millrace serve`, with all their guarantees. They listen on free loopback ports, and each has
//! threads of its own. This crate must leave the process's signals, log and allocator alone.
//!
//! ```
//! use millrace_embedded::Cluster;
//! use millrace_embedded::client::{NewTopic, ProducerOptions, Record, StartAt};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = Cluster::builder().start().await?;
//! let client = cluster.client();
//! client.admin().create_topic(NewTopic::new("orders").partitions(1)).await?;
//!
//! let producer = client.producer("orders", ProducerOptions::default()).await?;
//! producer.send(Record::new("tea")).await?.await?;
//!
//! let mut reader = client.reader("orders", 0, StartAt::Offset(0)).await?;
//! assert_eq!(reader.next().await?.value, Some("tea".into()));
//! cluster.stop().await?;
//! # Ok(())
//! # }
//! ```

mod builder;
mod cluster;
mod node;

pub use builder::Builder;
pub use cluster::Cluster;
/// The Rust client, in the version that [`Cluster::client`] returns.
pub use millrace_client as client;

/// Why a cluster or a node has not started, or has not stopped cleanly. The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn of(cause: impl Into<anyhow::Error>) -> Self {
        Self(format!("{:#}", cause.into()))
    }
}

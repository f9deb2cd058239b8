//! The Rust client for Millrace: a producer, a group consumer, readers, transactions and an admin client, over the public gRPC API.
//!
//! This crate must not know how a node works, and needs a Tokio runtime. Start with [`Client`]. In the source, read `pool`
//! next: every other part reaches the cluster through it.
//!
//! ```no_run
//! use millrace_client::{Client, NewTopic, ProducerOptions, Record, StartAt};
//!
//! # async fn example() -> Result<(), millrace_client::Error> {
//! let client = Client::new(["127.0.0.1:7400"]);
//! client.admin().create_topic(NewTopic::new("email.send")).await?;
//!
//! let producer = client.producer("email.send", ProducerOptions::default()).await?;
//! let delivery = producer.send(Record::new("hello").key("user-1")).await?;
//! let stored = delivery.await?;
//! producer.close().await?;
//!
//! let start = StartAt::Offset(stored.offset);
//! let mut reader = client.reader("email.send", stored.partition, start).await?;
//! assert_eq!(reader.next().await?.value, Some("hello".into()));
//! # Ok(())
//! # }
//! ```

mod admin;
mod chunk;
mod client;
mod consumer;
mod error;
mod node;
mod offsets;
mod pool;
mod producer;
mod reader;
mod record;
mod routes;
mod security;
mod transaction;

pub use admin::{
    Admin, ClusterStatus, ConfigChange, CreatedTopic, Grant, Group, GroupDescription, GroupMember,
    GroupProgress, GroupState, Holdup, NewTopic, NodeStatus, PartitionDescription, Resource, Right,
    Topic, TopicDescription, TransactionDescription, TransactionState, TransactionSummary,
};
pub use client::Client;
pub use consumer::{Assignor, CloseError, CommitMode, Consumer, ConsumerOptions, Event};
pub use error::{Error, ErrorCode};
pub use millrace_record::{Compression, Header, Offset};
pub use offsets::{Isolation, PartitionOffset, StartAt, TopicPartition};
pub use producer::{Delivery, Partitioner, Producer, ProducerOptions, Stored};
pub use reader::{Reader, Step, TopicReader};
pub use record::{Record, StoredRecord};
pub use security::Tls;
pub use transaction::{Output, Pipeline, Transaction, TransactionOptions, TransactionalProducer};

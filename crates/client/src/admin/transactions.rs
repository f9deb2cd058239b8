//! Transactions, from outside.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use millrace_proto::v1;

use super::{Admin, Subject};
use crate::node::Node;
use crate::{Error, Offset, TopicPartition};

/// Where a transactional id's latest transaction stands. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransactionState {
    /// The id's producer has had no transaction.
    Empty,
    /// The transaction is neither committed nor aborted yet.
    Open,
    /// The transaction is committed, and some partition or group has yet to be told.
    Committing,
    /// The transaction is aborted, and some partition or group has yet to be told.
    Aborting,
    /// It is committed and finished.
    Committed,
    /// It is aborted and finished.
    Aborted,
    /// A state that this release of the client does not know.
    Other,
}

impl fmt::Display for TransactionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A transactional id, and its transaction if that is unfinished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionSummary {
    /// The transactional id.
    pub id: String,
    /// Where it stands.
    pub state: TransactionState,
    /// How long a transaction may stay open.
    pub timeout: Duration,
    /// When it was opened, in milliseconds since 1970.
    pub started_ms: Option<i64>,
    /// How many partitions it has written to.
    pub partition_count: u32,
    /// The groups that it has offsets for.
    pub groups: Vec<String>,
}

/// A transactional id in detail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionDescription {
    /// The id and its transaction.
    pub transaction: TransactionSummary,
    /// The node that leads its shard of the coordinator.
    pub coordinator: u32,
    /// Each of the transaction's partitions.
    pub partitions: Vec<Holdup>,
}

/// What a transaction keeps from the readers of one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holdup {
    /// The partition.
    pub partition: TopicPartition,
    /// The transaction's first offset in the partition, where readers stop. Missing if it has none, or has ended there.
    pub first_offset: Option<Offset>,
    /// The next offset to be written, if the partition has a leader.
    pub end_offset: Option<Offset>,
}

impl TransactionSummary {
    fn from_node(found: v1::Transaction) -> Self {
        Self {
            state: match found.state() {
                v1::TransactionState::Empty => TransactionState::Empty,
                v1::TransactionState::Open => TransactionState::Open,
                v1::TransactionState::Committing => TransactionState::Committing,
                v1::TransactionState::Aborting => TransactionState::Aborting,
                v1::TransactionState::Committed => TransactionState::Committed,
                v1::TransactionState::Aborted => TransactionState::Aborted,
                v1::TransactionState::Unspecified => TransactionState::Other,
            },
            id: found.transactional_id,
            timeout: Duration::from_millis(found.timeout_ms.into()),
            started_ms: found.started_ms,
            partition_count: found.partition_count,
            groups: found.groups,
        }
    }
}

impl Admin {
    /// The transactional ids that have an unfinished transaction, or `all`, in order.
    pub async fn list_transactions(&self, all: bool) -> Result<Vec<TransactionSummary>, Error> {
        let listed = self.pool.ask_pages(|node, page_token| async move {
            let request = v1::ListTransactionsRequest { page_token, all };
            let page = node.answer(node.transactions().list_transactions(request).await)?;
            Ok((page.transactions, page.next_page_token))
        });
        let listed = listed.await?.into_iter();
        Ok(listed.map(TransactionSummary::from_node).collect())
    }

    /// A transactional id, and what its transaction holds up.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        let ask = |node: Arc<Node>| async move { node.describe_transaction(id).await };
        let response = self.pool.ask(ask).await?;
        let holdup = |it: v1::Holdup| Holdup {
            partition: TopicPartition::new(it.topic, it.partition),
            first_offset: it.first_offset,
            end_offset: it.end_offset,
        };
        Ok(TransactionDescription {
            transaction: TransactionSummary::from_node(response.transaction.unwrap_or_default()),
            coordinator: response.coordinator,
            partitions: response.partitions.into_iter().map(holdup).collect(),
        })
    }

    /// Aborts an id's open transaction, as its timeout would, and returns whether it found one.
    ///
    /// The producer learns of the abort when it tries to commit, and may go on with its next transaction.
    pub async fn abort_transaction(&self, id: &str) -> Result<bool, Error> {
        let change = self.change(Subject::Transaction(id), |node, _| async move {
            let request = v1::AbortTransactionRequest {
                transactional_id: id.into(),
            };
            node.answer(node.transactions().abort_transaction(request).await)
        });
        Ok(change.await?.aborted)
    }
}

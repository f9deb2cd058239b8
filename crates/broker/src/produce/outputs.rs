//! Runs a group member's `transact` as an ordinary transaction, under a transactional id that the node chooses.
//!
//! The id fences nothing here. The coordinator takes the offsets only from the partitions' owner, and a next owner waits
//! for the verdict, so an input is never committed twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join, join_all};
use millrace_auth::Principal;
use millrace_cluster::{Feature, Resource, Right, check_name};
use millrace_error::{Error, ErrorKind};
use millrace_groups::{GroupOffset, Join, Output, Transactor};
use millrace_pacing::Backoff;
use millrace_record::{BATCH_HEADER_BYTES, NodeId, ProducerStamp, Record};
use millrace_topics::{TopicName, record_size};
use millrace_transactions::{Committer, Holder, Opener, TransactionProtocol::Grpc};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::record_rules::packing_limit;
use super::{Appender, Payload, Pipelining, Records, Write};

/// A transaction times out after the member's session timeout, and no sooner than this.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the answer waits for the markers, so that the member can read what it has committed.
const MARKER_PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::millis(20, 250);

/// A node's own transactional ids. Each is used again, so there are only as many as calls have transacted at once.
pub struct TransactionalIds {
    node: NodeId,
    /// How many there are, and which of them are free.
    slots: Mutex<(u32, BTreeSet<u32>)>,
}

/// One of the node's ids, until this is dropped.
struct Slot(Arc<TransactionalIds>, u32);

impl TransactionalIds {
    pub fn new(node: NodeId) -> Self {
        let slots = Mutex::default();
        Self { node, slots }
    }

    fn take(self: &Arc<Self>) -> Slot {
        let (count, free) = &mut *self.slots.lock();
        let number = free.pop_first().unwrap_or(*count + 1);
        *count = number.max(*count);
        Slot(self.clone(), number)
    }
}

impl Slot {
    fn id(&self) -> String {
        format!("millrace-node-{}-transact-{}", self.0.node, self.1)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.slots.lock().1.insert(self.1);
    }
}

/// The transactions of one call. It must not be used again after a failure.
pub struct NodeTransactor {
    appender: Arc<Appender>,
    ids: Arc<TransactionalIds>,
    who: Principal,
    group: String,
    /// The member's id and attachment.
    sender: (String, u64),
    timeout: Duration,
    /// The producer of the next transaction, once there has been one.
    producer: Option<(Slot, Holder)>,
}

impl Transactor for NodeTransactor {
    fn check(&self, outputs: &[Output]) -> Result<(), Error> {
        outputs.iter().try_for_each(|output| {
            check_name(&output.topic)?;
            self.who
                .require(Right::Write, Resource::Topic, &output.topic)
        })
    }

    fn commit(
        &mut self,
        outputs: Vec<Output>,
        offsets: Vec<GroupOffset>,
    ) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let (slot, holder) = match self.producer.take() {
                Some(producer) => producer,
                None => self.new_producer().await.map_err(uncommitted)?,
            };
            let transactions = &self.appender.transactions;
            if let Err(failure) = self.prepare(&holder, outputs, &offsets).await {
                // If this fails too, the timeout aborts the transaction.
                let abort = transactions.end_transaction(&holder, &Grpc, false, MARKER_PATIENCE);
                _ = abort.await;
                return Err(uncommitted(failure));
            }
            let mut is_in_doubt = false;
            let mut retries = Retries::within(self.timeout);
            loop {
                let commit = transactions.end_transaction(&holder, &Grpc, true, MARKER_PATIENCE);
                let failure = match commit.await {
                    Ok(next) => break self.producer = Some((slot, next)),
                    Err(failure) => failure,
                };
                is_in_doubt |= failure.outcome_unknown();
                retries
                    .after(failure)
                    .await
                    .map_err(|last| match is_in_doubt {
                        true => Error::unconfirmed(
                            "join again, and the input comes again if it has not",
                        ),
                        false => uncommitted(last),
                    })?;
            }
            Ok(())
        })
    }
}

impl NodeTransactor {
    pub fn new(
        appender: &Arc<Appender>,
        ids: &Arc<TransactionalIds>,
        who: &Principal,
        join: &Join,
    ) -> Self {
        Self {
            appender: appender.clone(),
            ids: ids.clone(),
            who: who.clone(),
            group: join.group.clone(),
            sender: (join.member_id.clone(), join.attachment),
            timeout: join.session_timeout.max(MIN_TIMEOUT),
            producer: None,
        }
    }

    async fn new_producer(&self) -> Result<(Slot, Holder), Error> {
        self.appender.metadata.require(Feature::Level4).await?;
        let slot = self.ids.take();
        let id = slot.id();
        let opener = Opener::New(fastrand::u64(1..));
        let transactions = &self.appender.transactions;
        let holder = transactions
            .init_producer(&id, opener, self.timeout)
            .await?;
        Ok((slot, holder))
    }

    /// Puts the records and the offsets into the transaction.
    async fn prepare(
        &self,
        holder: &Holder,
        outputs: Vec<Output>,
        offsets: &[GroupOffset],
    ) -> Result<(), Error> {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for Output { topic, mut records } in outputs {
            by_topic.entry(topic).or_default().append(&mut records);
        }
        let writes = by_topic.into_iter();
        let writes = writes.map(|(topic, records)| self.write(holder, topic, records));
        let committer = Committer::Streaming {
            sender: self.sender.clone(),
            // A failure ends the call, and the next call starts from the group's offsets.
            redoes_aborted: true,
        };
        let transactions = &self.appender.transactions;
        let sending = transactions.send_offsets(holder, &Grpc, &self.group, committer, offsets);
        let (sent, written) = join(sending, join_all(Vec::from_iter(writes))).await;
        sent.map_err(|failure| failure.explain(&self.group))?;
        written.into_iter().collect()
    }

    /// Writes one request after another, each small enough to be a single batch.
    async fn write(
        &self,
        holder: &Holder,
        name: String,
        records: Vec<Record>,
    ) -> Result<(), Error> {
        let name = TopicName { name, id: None };
        let mut rest = &records[..];
        let mut sequence = 0;
        while !rest.is_empty() {
            let topic = self.appender.partitions.topic(&name, 0, 0).await?;
            let mut bytes = BATCH_HEADER_BYTES;
            let fits = |record: &&Record| {
                bytes += record_size(record);
                bytes <= packing_limit(&topic)
            };
            let request;
            (request, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let stamp = ProducerStamp {
                id: holder.producer_id,
                epoch: holder.epoch,
                sequence,
            };
            let write = || Write {
                topic: TopicName::from(&*topic),
                layout_epoch: Some(topic.layout_epoch()),
                kafka: None,
                ordering: None,
                transaction: Some((holder.transactional_id.clone(), Grpc)),
                payload: Payload::Records(Records {
                    records: request.to_vec(),
                    partition: None,
                    producer: Some(stamp),
                    has_own_timestamps: true,
                }),
            };
            let mut retries = Retries::within(self.timeout);
            while let Err(failure) = self.attempt(write()).await {
                retries.after(failure).await?;
            }
            sequence += 1;
        }
        Ok(())
    }

    async fn attempt(&self, write: Write) -> Result<(), Error> {
        let written = self.appender.produce(write, Pipelining::Alone).await?.await;
        let failures = written.results.into_iter().filter_map(|it| it.result.err());
        failures.min_by_key(Error::is_retriable).map_or(Ok(()), Err)
    }
}

/// Paces the repeats of one step.
struct Retries {
    deadline: Instant,
    backoff: Backoff,
}

impl Retries {
    fn within(patience: Duration) -> Self {
        Self {
            deadline: Instant::now() + patience,
            backoff: RETRY,
        }
    }

    /// Waits until the step may be repeated, or gives its failure back.
    async fn after(&mut self, failure: Error) -> Result<(), Error> {
        if !failure.is_retriable() || Instant::now() > self.deadline {
            return Err(failure);
        }
        self.backoff.wait().await;
        Ok(())
    }
}

/// A step's failure as the member is to see it, once the transaction can no longer commit.
///
/// No doubt is left about a write that no reader will get, and the member cannot be blamed for the node's own producer.
fn uncommitted(failure: Error) -> Error {
    use ErrorKind::{
        NotOwner, PartitionNotFound, ProducerFenced, TransactionAborted, TransactionNotFound,
    };
    let may_pass = [
        NotOwner,
        PartitionNotFound,
        ProducerFenced,
        TransactionAborted,
        TransactionNotFound,
    ];
    if !failure.outcome_unknown() && !may_pass.contains(&failure.kind) {
        return failure;
    }
    Error::unavailable(format!(
        "nothing was committed; join again, and the input comes again. The cause: {failure}"
    ))
}

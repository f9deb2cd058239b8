//! Records for any topics, and groups' offsets, that commit together. `pipeline` joins that to a consumer.

mod pipeline;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use millrace_proto::v1::{self, Verdict};
use uuid::Uuid;

pub use self::pipeline::{Output, Pipeline};
use crate::pool::NodePool;
use crate::{Error, ErrorCode, Offset, Producer, ProducerOptions, Record, TopicPartition};

/// How a transactional producer behaves. Start from `TransactionOptions::default()`.
#[derive(Clone, Debug)]
pub struct TransactionOptions {
    timeout: Duration,
    producer: ProducerOptions,
}

impl Default for TransactionOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            producer: ProducerOptions::default(),
        }
    }
}

impl TransactionOptions {
    /// How long after its first write a transaction is aborted. A minute by default, and an hour at most.
    ///
    /// If the process dies and is not started again, readers wait this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How records are batched. Each topic has a buffer of its own.
    pub fn producer(mut self, options: ProducerOptions) -> Self {
        self.producer = options;
        self
    }
}

/// Where the latest transaction stands.
#[derive(Debug)]
enum Stage {
    /// The transaction has sent nothing.
    Begun,
    Open,
    /// A write in the transaction has failed, so the transaction must not commit.
    Failed(Error),
    /// A commit has been asked for, and may have happened.
    Committing,
    Ended {
        committed: bool,
    },
}

/// Runs one [`Transaction`] after another.
///
/// After [`ErrorCode::ProducerFenced`] it is of no more use. After any other failure the next transaction may succeed.
#[derive(Debug)]
pub struct TransactionalProducer {
    pool: NodePool,
    id: String,
    options: TransactionOptions,
    producer: v1::Producer,
    topics: HashMap<String, Producer>,
    stage: Stage,
}

async fn init(pool: &NodePool, id: &str, timeout: Duration) -> Result<v1::Producer, Error> {
    let request = &v1::InitProducerRequest {
        transactional_id: id.into(),
        timeout_ms: timeout.as_millis().clamp(1, u32::MAX.into()) as u32,
        instance: Uuid::new_v4().as_u64_pair().1,
    };
    let response = pool.ask(|node| async move {
        node.answer(node.transactions().init_producer(request.clone()).await)
    });
    Ok(response.await?.producer.unwrap_or_default())
}

impl TransactionalProducer {
    pub(crate) async fn start(
        pool: &NodePool,
        id: &str,
        options: TransactionOptions,
    ) -> Result<Self, Error> {
        Ok(Self {
            producer: init(pool, id, options.timeout).await?,
            pool: pool.clone(),
            id: id.into(),
            options,
            topics: HashMap::new(),
            stage: Stage::Ended { committed: false },
        })
    }

    /// Begins a transaction, once the last is [resolved](Self::resolve). It costs nothing until something is sent.
    pub async fn begin(&mut self) -> Result<Transaction<'_>, Error> {
        self.resolve().await?;
        Ok(self.begin_resolved())
    }

    /// Whether the last transaction has committed. Ask it after a commit whose outcome was unknown. Cancel-safe.
    ///
    /// It finishes a commit that was asked for, and aborts any other.
    pub async fn resolve(&mut self) -> Result<bool, Error> {
        loop {
            self.stage = match self.stage {
                Stage::Ended { committed } => return Ok(committed),
                Stage::Begun => Stage::Ended { committed: false },
                Stage::Open | Stage::Failed(_) => {
                    self.topics.clear();
                    self.producer = match self.end(Verdict::Abort).await {
                        // The producer was idle for so long that its id was retired, and no other producer has taken the id.
                        Err(error) if error.code() == ErrorCode::TransactionNotFound => {
                            init(&self.pool, &self.id, self.options.timeout).await?
                        }
                        next => next?,
                    };
                    Stage::Ended { committed: false }
                }
                Stage::Committing => match self.end(Verdict::Commit).await {
                    Ok(next) => {
                        self.producer = next;
                        self.topics.values().for_each(|topic| topic.go_on_as(next));
                        Stage::Ended { committed: true }
                    }
                    Err(error) if error.code() == ErrorCode::TransactionAborted => {
                        Stage::Failed(error)
                    }
                    Err(error) => return Err(error.with_doubt(true)),
                },
            };
        }
    }

    fn begin_resolved(&mut self) -> Transaction<'_> {
        self.stage = Stage::Begun;
        Transaction(self)
    }

    fn end(&self, verdict: Verdict) -> impl Future<Output = Result<v1::Producer, Error>> + use<> {
        let request = v1::EndTransactionRequest {
            transactional_id: self.id.clone(),
            producer: Some(self.producer),
            verdict: verdict.into(),
        };
        let pool = self.pool.clone();
        async move {
            let request = &request;
            let response = pool.ask(|node| async move {
                node.answer(node.transactions().end_transaction(request.clone()).await)
            });
            Ok(response.await?.producer.unwrap_or_default())
        }
    }

    async fn send_offsets(&self, offsets: v1::SendOffsetsRequest) -> Result<(), Error> {
        let request = &v1::SendOffsetsRequest {
            transactional_id: self.id.clone(),
            producer: Some(self.producer),
            ..offsets
        };
        let sent = self.pool.ask(|node| async move {
            node.answer(node.transactions().send_offsets(request.clone()).await)
        });
        sent.await.map(drop)
    }

    async fn flush(&self) -> Result<(), Error> {
        let flushed = join_all(self.topics.values().map(Producer::flush)).await;
        flushed.into_iter().collect()
    }

    async fn queue(
        &mut self,
        topic: &str,
        partition: Option<u32>,
        record: Record,
    ) -> Result<(), Error> {
        if !self.topics.contains_key(topic) {
            let options = self.options.producer.clone();
            let transaction = Some((&*self.id, self.producer));
            let producer = Producer::start(&self.pool, topic, options, transaction).await?;
            self.topics.insert(topic.into(), producer);
        }
        self.topics[topic].queue(partition, record).await.map(drop)
    }

    /// Notes that something is about to be sent, unless the transaction has failed.
    fn open(&mut self) -> Result<(), Error> {
        if let Stage::Failed(error) = &self.stage {
            return Err(error.clone());
        }
        self.stage = Stage::Open;
        Ok(())
    }

    fn note(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        result.inspect_err(|error| self.stage = Stage::Failed(error.clone()))
    }

    /// Commits, if everything has been `sent`. Otherwise it aborts.
    async fn conclude(&mut self, sent: Result<(), Error>) -> Result<(), Error> {
        let (failure, stage) = match (sent, &self.stage) {
            (_, Stage::Failed(error)) => (Some(error.clone()), Stage::Open),
            (Err(error), _) => (Some(error), Stage::Open),
            (Ok(()), Stage::Begun) => (None, Stage::Ended { committed: true }),
            (Ok(()), _) => (None, Stage::Committing),
        };
        self.stage = stage;
        if self.resolve().await? {
            return Ok(());
        }
        // The abort succeeded, so this producer has not been replaced. These codes then mean only that the transaction timed out
        // or that the consumer lost its partition, and the next transaction may succeed.
        let transient = [
            ErrorCode::ProducerFenced,
            ErrorCode::TransactionAborted,
            ErrorCode::TransactionNotFound,
            ErrorCode::MemberFenced,
            ErrorCode::NotOwner,
        ];
        Err(match failure {
            Some(error) if !error.is_retriable() && !transient.contains(&error.code()) => {
                error.with_doubt(false)
            }
            Some(error) => Error::retriable(ErrorCode::TransactionAborted, error.to_string()),
            None => Error::retriable(
                ErrorCode::TransactionAborted,
                "it ran out of time, or an operator ended it; commit sooner, or raise its timeout",
            ),
        }
        .context("the transaction was aborted"))
    }
}

/// Records and offsets that commit together or not at all. Dropping it aborts it.
///
/// Once anything in it has failed, it cannot commit.
#[derive(Debug)]
#[must_use = "a transaction that is not committed is aborted"]
pub struct Transaction<'a>(&'a mut TransactionalProducer);

impl Transaction<'_> {
    /// Queues a record, as [`Producer::send`] does. Only a commit shows that it is stored.
    pub async fn send(&mut self, topic: &str, record: Record) -> Result<(), Error> {
        self.queue(topic, None, record).await
    }

    /// Like [`send`](Self::send), to this partition whatever the key.
    pub async fn send_to(
        &mut self,
        topic: &str,
        partition: u32,
        record: Record,
    ) -> Result<(), Error> {
        self.queue(topic, Some(partition), record).await
    }

    /// Adds the next offsets to read for a group that has no members. A [`Pipeline`] does it for a member.
    ///
    /// Find where to go on with [`Admin::settled_offsets`](crate::Admin::settled_offsets).
    pub async fn send_offsets(
        &mut self,
        group: &str,
        offsets: impl IntoIterator<Item = (TopicPartition, Offset)>,
    ) -> Result<(), Error> {
        self.0.open()?;
        // The transaction stays failed if this future is dropped before the answer comes.
        let message = "`send_offsets` was cancelled";
        self.0.stage = Stage::Failed(Error::retriable(ErrorCode::TransactionAborted, message));
        let offsets = offsets.into_iter().map(|(named, offset)| named.at(offset));
        let request = v1::SendOffsetsRequest {
            group: group.into(),
            offsets: offsets.collect(),
            ..Default::default()
        };
        let sent = self.0.send_offsets(request).await;
        self.0.stage = Stage::Open;
        self.0.note(sent)
    }

    /// Waits until every record so far is stored. Readers of committed records still see none.
    pub async fn flush(&mut self) -> Result<(), Error> {
        let flushed = self.0.flush().await;
        self.0.note(flushed)
    }

    /// Resolves once a majority has synced every record and the verdict.
    ///
    /// After an error it has not committed, unless the [outcome is unknown](Error::outcome_unknown). Then ask
    /// [`resolve`](TransactionalProducer::resolve). [`ErrorCode::TransactionAborted`] means that it may well work next time.
    pub async fn commit(self) -> Result<(), Error> {
        let flushed = self.0.flush().await;
        self.0.conclude(flushed).await
    }

    /// Aborts it, and waits for that. It will not commit, even if this fails.
    pub async fn abort(self) -> Result<(), Error> {
        self.0.resolve().await.map(drop)
    }

    async fn queue(
        &mut self,
        topic: &str,
        partition: Option<u32>,
        record: Record,
    ) -> Result<(), Error> {
        self.0.open()?;
        let queued = self.0.queue(topic, partition, record).await;
        self.0.note(queued)
    }
}

impl Drop for Transaction<'_> {
    /// Aborts in the background, so that readers need not wait for the next transaction or for the timeout.
    fn drop(&mut self) {
        if let (Stage::Open | Stage::Failed(_), Ok(runtime)) =
            (&self.0.stage, tokio::runtime::Handle::try_current())
        {
            self.0.topics.clear();
            runtime.spawn(self.0.end(Verdict::Abort));
        }
    }
}

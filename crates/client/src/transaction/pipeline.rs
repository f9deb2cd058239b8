//! The consume-transform-produce loop.

use futures_util::future::join;

use super::{Transaction, TransactionalProducer};
use crate::{Consumer, Error, ErrorCode, Record, StoredRecord, TopicPartition};

/// Reads records as a member of a group, and writes what comes of each exactly once, whatever fails.
///
/// ```no_run
/// # use millrace_client::{Client, Record};
/// # async fn example(client: Client) -> Result<(), millrace_client::Error> {
/// let producer = client.transactional_producer("shouter-1", Default::default()).await?;
/// let mut pipeline = client.pipeline("shouters", ["words"], Default::default(), producer).await?;
/// loop {
///     let (records, mut output) = pipeline.next().await?;
///     for record in records {
///         let word = record.value.unwrap_or_default();
///         output.send("shouts", Record::new(word.to_ascii_uppercase())).await?;
///     }
///     output.commit().await?;
/// }
/// # }
/// ```
///
/// Records whose output is not committed come again, here or at another member. So whatever else is done with them
/// may be done twice.
#[derive(Debug)]
pub struct Pipeline {
    consumer: Consumer,
    producer: TransactionalProducer,
}

impl Pipeline {
    pub(crate) fn new(consumer: Consumer, producer: TransactionalProducer) -> Self {
        Self { consumer, producer }
    }

    /// The next records of one partition, about 1 MiB at most, and the transaction for what comes of them. Cancel-safe.
    ///
    /// It waits for as long as there are none. After an error other than [`ErrorCode::ProducerFenced`], call it again.
    pub async fn next(&mut self) -> Result<(Vec<StoredRecord>, Output<'_>), Error> {
        // Resolve first, because asking the consumer for a record may release partitions.
        if !self.producer.resolve().await? {
            self.consumer.put_back();
        }
        let mut records = vec![self.consumer.next().await?];
        records.extend(std::iter::from_fn(|| self.consumer.more()));
        let output = Output {
            partition: records[0].topic_partition(),
            consumer: &self.consumer,
            transaction: self.producer.begin_resolved(),
        };
        Ok((records, output))
    }

    /// Aborts what is not committed, and leaves the group. Its partitions move at once.
    pub async fn close(mut self) -> Result<(), Error> {
        let resolved = self.producer.resolve().await;
        let closed = self.consumer.close().await;
        resolved.and(closed.map_err(|failure| failure.cause))
    }
}

/// What comes of some records. Dropping it aborts it, and the records come again.
#[derive(Debug)]
#[must_use = "the records come again unless this is committed"]
pub struct Output<'a> {
    transaction: Transaction<'a>,
    consumer: &'a Consumer,
    partition: TopicPartition,
}

impl Output<'_> {
    /// Queues a record, as [`Transaction::send`] does.
    pub async fn send(&mut self, topic: &str, record: Record) -> Result<(), Error> {
        self.transaction.send(topic, record).await
    }

    /// Like [`send`](Self::send), to this partition whatever the key.
    pub async fn send_to(
        &mut self,
        topic: &str,
        partition: u32,
        record: Record,
    ) -> Result<(), Error> {
        self.transaction.send_to(topic, partition, record).await
    }

    /// Commits the output together with the group's offset after the records.
    ///
    /// It returns false, with a warning in the log, if the transaction timed out or the partition was lost. The records
    /// then come again. After an error they do unless it has committed, which the pipeline finds out by itself.
    pub async fn commit(self) -> Result<bool, Error> {
        let producer = &mut *self.transaction.0;
        let mut sent = producer.open();
        if sent.is_ok() {
            let offsets = send_position(producer, self.consumer, &self.partition);
            let (flushed, offsets) = join(producer.flush(), offsets).await;
            sent = flushed.and(offsets);
        }
        match producer.conclude(sent).await {
            Err(error) if error.code() == ErrorCode::TransactionAborted => {
                tracing::warn!("{error} (its records will come again)");
                Ok(false)
            }
            concluded => concluded.map(|()| true),
        }
    }
}

async fn send_position(
    producer: &TransactionalProducer,
    consumer: &Consumer,
    partition: &TopicPartition,
) -> Result<(), Error> {
    let mut request = consumer.offsets_request(partition).await?;
    loop {
        let attachment = request.attachment;
        let refusal = match producer.send_offsets(request).await {
            Err(refusal) if refusal.code() == ErrorCode::MemberFenced => refusal,
            sent => return sent,
        };
        // The consumer may only have moved its stream to another node, in which case it still owns the partition.
        request = consumer.offsets_request(partition).await?;
        if request.attachment == attachment {
            return Err(refusal);
        }
    }
}

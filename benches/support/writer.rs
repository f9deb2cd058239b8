//! Writes of 1 KiB records, spread over a topic's partitions.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::future::try_join_all;
use millrace_client::{Client, NewTopic, Producer, ProducerOptions, Record};

const RECORD_BYTES: u64 = 1024;
/// A steady load is sent in this many parts a second.
const STEPS_PER_SECOND: u32 = 100;

/// A topic, and a producer with the default options.
pub struct Writer {
    producer: Producer,
    value: Bytes,
    acknowledged: Cell<ByteSize>,
}

impl Writer {
    /// The topic's name.
    pub const TOPIC: &str = "bench";

    /// Creates the topic, with a replica on every node.
    pub async fn create(client: &Client, partitions: u32) -> Result<Self> {
        Self::named(client, Self::TOPIC, partitions).await
    }

    /// The same, under another name.
    pub async fn named(client: &Client, name: &str, partitions: u32) -> Result<Self> {
        let topic = NewTopic::new(name).partitions(partitions);
        client.admin().create_topic(topic).await?;
        let mut value = vec![0; RECORD_BYTES as usize];
        fastrand::fill(&mut value);
        Ok(Self {
            producer: client.producer(name, ProducerOptions::default()).await?,
            value: value.into(),
            acknowledged: Cell::default(),
        })
    }

    /// Writes at least `size` as fast as it can, and waits for the acknowledgements.
    pub async fn write(&self, size: ByteSize) -> Result<()> {
        let records = size.as_u64().div_ceil(RECORD_BYTES);
        for _ in 0..records {
            self.producer.send(self.record()).await?;
        }
        self.producer.flush().await?;
        self.acknowledged
            .update(|sum| sum + ByteSize(records * RECORD_BYTES));
        Ok(())
    }

    /// Writes one record to each partition, and waits for the acknowledgements.
    pub async fn write_to_each(&self) -> Result<()> {
        let writes = (0..self.producer.partition_count())
            .map(async |partition| self.producer.send_to(partition, self.record()).await?.await);
        try_join_all(writes).await?;
        Ok(())
    }

    /// Does `work` while writing `per_second`. After a stall the writes hurry until they are on schedule again.
    pub async fn keep_writing<T>(
        &self,
        per_second: ByteSize,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let writing = async {
            let mut steps = tokio::time::interval(Duration::from_secs(1) / STEPS_PER_SECOND);
            loop {
                steps.tick().await;
                self.write(ByteSize(per_second.as_u64() / u64::from(STEPS_PER_SECOND)))
                    .await?;
            }
        };
        tokio::select! {
            failure = writing => failure,
            outcome = work => outcome,
        }
    }

    /// How much [`write`](Self::write) and [`keep_writing`](Self::keep_writing) have had acknowledged.
    pub fn acknowledged(&self) -> ByteSize {
        self.acknowledged.get()
    }

    fn record(&self) -> Record {
        Record::new(self.value.clone())
    }
}

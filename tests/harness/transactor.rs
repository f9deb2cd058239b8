//! A transactional producer on generated stubs. A clone goes on in the transaction that it was cloned in.

use millrace_proto::v1::{self, Error, Record, Verdict};

use super::{Api, DEADLINE, GROUP, answer, base_offset, group_offset, text_records, to_partition};

#[derive(Clone)]
pub struct Transactor {
    pub api: Api,
    pub id: String,
    pub producer: v1::Producer,
}

impl Transactor {
    /// One whose transactions never time out.
    pub async fn start(api: &Api, id: &str) -> Self {
        Self::start_with(api, id, 10 * DEADLINE.as_millis() as u32)
            .await
            .unwrap()
    }

    pub async fn start_with(api: &Api, id: &str, timeout_ms: u32) -> Result<Self, Error> {
        let request = v1::InitProducerRequest {
            transactional_id: id.into(),
            timeout_ms,
            instance: 0,
        };
        let producer = answer(api.transactions().init_producer(request).await)?
            .producer
            .unwrap();
        Ok(Self {
            api: api.clone(),
            id: id.into(),
            producer,
        })
    }

    /// The next write of the transaction, yet to be sent.
    pub fn request(
        &mut self,
        topic: &str,
        partition: u32,
        records: Vec<Record>,
    ) -> v1::ProduceRequest {
        let producer = Some(self.producer);
        self.producer.sequence += 1;
        v1::ProduceRequest {
            producer,
            transactional_id: self.id.clone(),
            ..to_partition(topic, partition, records)
        }
    }

    /// Writes to a partition of `log`, and returns the first offset.
    pub async fn write(&mut self, partition: u32, values: &[&str]) -> Result<u64, Error> {
        self.write_records("log", partition, text_records(values))
            .await
    }

    pub async fn write_records(
        &mut self,
        topic: &str,
        partition: u32,
        records: Vec<Record>,
    ) -> Result<u64, Error> {
        let request = self.request(topic, partition, records);
        Ok(base_offset(&self.api.produce(request).await?.results[0]))
    }

    /// Sends [`GROUP`]'s offset in partition 0 of `log`, as this member.
    pub async fn send_offset(&self, member: &str, offset: u64) -> Result<(), Error> {
        let request = v1::SendOffsetsRequest {
            transactional_id: self.id.clone(),
            producer: Some(self.producer),
            group: GROUP.into(),
            member_id: member.into(),
            attachment: 0,
            redoes_aborted: false,
            offsets: vec![group_offset("log", 0, offset)],
        };
        answer(self.api.transactions().send_offsets(request).await).map(drop)
    }

    pub fn ending(&self, verdict: Verdict) -> v1::EndTransactionRequest {
        v1::EndTransactionRequest {
            transactional_id: self.id.clone(),
            producer: Some(self.producer),
            verdict: verdict.into(),
        }
    }

    pub async fn end(&mut self, verdict: Verdict) -> Result<(), Error> {
        self.producer = answer(
            self.api
                .transactions()
                .end_transaction(self.ending(verdict))
                .await,
        )?
        .producer
        .unwrap();
        Ok(())
    }
}

//! Reads. There are no fetch sessions, so each request names all its partitions and each response answers for all.
//!
//! Aborted records are left out for a client that reads committed ones, so it is told of no aborted transactions.

mod splice;

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use millrace_broker::{Gathered, Quota, Wanted};
use millrace_record::Batch;

use self::splice::splice;
use crate::call::{Call, Named, isolation};
use crate::codes::of_partition;
use crate::frame::Fault;

const MAX_BYTES: usize = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(60);
/// Roughly what a fetch takes for each partition that it names, for as long as it waits.
const PARTITION_BYTES: usize = 512;

impl Call {
    pub async fn fetch(&self, request: FetchRequest) -> Result<Vec<Bytes>, Fault> {
        let mut response = FetchResponse::default();
        if request.session_id != 0 && request.session_epoch > 0 {
            response.error_code = ResponseError::FetchSessionIdNotFound.code();
            return splice(self.envelope, &response, Vec::new());
        }
        let named: Vec<_> = request
            .topics
            .iter()
            .map(|it| Named(&it.topic, it.topic_id))
            .collect();
        let size = |bytes: i32| MAX_BYTES.min(bytes.max(0) as usize);
        let (mut wanted, mut places, mut has_failure) = (Vec::new(), Vec::new(), false);
        let mut records = Vec::new();
        for (asked, topic) in request.topics.iter().zip(self.topics(&named).await?) {
            let mut partitions = Vec::new();
            for asked in &asked.partitions {
                let led = self.led(&topic, asked.partition, asked.current_leader_epoch);
                let mut data = PartitionData::default()
                    .with_partition_index(asked.partition)
                    .with_high_watermark(-1);
                match (led, asked.fetch_offset.try_into()) {
                    (Ok(led), Ok(offset)) => {
                        places.push((response.responses.len(), partitions.len(), records.len()));
                        wanted.push(Wanted {
                            topic: led.topic,
                            partition: led.partition,
                            offset,
                            max_bytes: size(asked.partition_max_bytes),
                        });
                    }
                    (led, _) => {
                        data.error_code =
                            led.err().unwrap_or(ResponseError::OffsetOutOfRange).code();
                        has_failure = true;
                    }
                }
                partitions.push(data);
                records.push(Vec::new());
            }
            let topic = FetchableTopicResponse::default().with_topic(asked.topic.clone());
            response.responses.push(
                topic
                    .with_topic_id(asked.topic_id)
                    .with_partitions(partitions),
            );
        }

        // The first partitions of a wide request would otherwise fill every response.
        let turn = *self.client.fetch_turn.lock() % wanted.len().max(1);
        wanted.rotate_left(turn);
        places.rotate_left(turn);
        let quota = Quota {
            min_bytes: if has_failure {
                0
            } else {
                size(request.min_bytes)
            },
            max_bytes: size(request.max_bytes),
            max_wait: MAX_WAIT.min(Duration::from_millis(request.max_wait_ms.max(0) as u64)),
            isolation: isolation(request.isolation_level),
        };
        let caller = &self.client.caller;
        let _waiting = caller.inflow.hold(records.len() * PARTITION_BYTES);
        let gathered = self.access.gather(&wanted, quota, &caller.outflow).await;
        let served = gathered
            .iter()
            .position(|it| it.as_ref().is_ok_and(|it| !it.batches.is_empty()));
        *self.client.fetch_turn.lock() = turn + served.map_or(0, |first| first + 1);
        for ((topic, partition, place), gathered) in places.into_iter().zip(gathered) {
            let data = &mut response.responses[topic].partitions[partition];
            match gathered {
                Ok(Gathered {
                    start,
                    stable,
                    end,
                    batches,
                }) => {
                    (data.high_watermark, data.last_stable_offset) = (end as i64, stable as i64);
                    data.log_start_offset = start as i64;
                    records[place] = batches.into_iter().map(Batch::into_bytes).collect();
                }
                Err(error) => data.error_code = of_partition(&error).code(),
            }
        }
        splice(self.envelope, &response, records)
    }
}

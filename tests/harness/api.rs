//! A thin client: generated stubs with gRPC's default limits, one node, and no retries.

use std::ops::Range;

use millrace_proto::v1::cluster_service_client::ClusterServiceClient;
use millrace_proto::v1::group_service_client::GroupServiceClient;
use millrace_proto::v1::record_service_client::RecordServiceClient;
use millrace_proto::v1::topic_service_client::TopicServiceClient;
use millrace_proto::v1::transaction_service_client::TransactionServiceClient;
use millrace_proto::v1::{self, Error, Partition, Record};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::{
    DEADLINE, base_offset, eventually, fetch_request, require, text_records, to_partition,
};

/// The services of one node.
#[derive(Clone)]
pub struct Api {
    pub channel: Channel,
}

/// A call's answer, or the error that the node sent. A failure of the transport fails the test.
pub fn answer<T>(result: Result<Response<T>, Status>) -> Result<T, Error> {
    result.map(Response::into_inner).map_err(|status| {
        Error::from_status(&status).unwrap_or_else(|| panic!("no error is attached to {status:?}"))
    })
}

impl Api {
    pub fn new(address: &str) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        Self {
            channel: endpoint.timeout(DEADLINE).connect_lazy(),
        }
    }

    pub fn records(&self) -> RecordServiceClient<Channel> {
        RecordServiceClient::new(self.channel.clone())
    }

    pub fn groups(&self) -> GroupServiceClient<Channel> {
        GroupServiceClient::new(self.channel.clone())
    }

    pub fn transactions(&self) -> TransactionServiceClient<Channel> {
        TransactionServiceClient::new(self.channel.clone())
    }

    pub fn topics(&self) -> TopicServiceClient<Channel> {
        TopicServiceClient::new(self.channel.clone())
    }

    pub fn cluster(&self) -> ClusterServiceClient<Channel> {
        ClusterServiceClient::new(self.channel.clone())
    }

    /// Waits until the node answers, with a status that meets `condition`.
    pub async fn status_when(
        &self,
        what: &str,
        condition: impl Fn(&v1::GetStatusResponse) -> bool,
    ) -> v1::GetStatusResponse {
        eventually(what, async || {
            let status = self.cluster().get_status(v1::GetStatusRequest {}).await;
            require(
                status.map_err(|error| error.to_string())?.into_inner(),
                &condition,
            )
        })
        .await
    }

    pub async fn status(&self) -> v1::GetStatusResponse {
        self.status_when("the node answers", |_| true).await
    }

    /// Creates a topic with the default replicas and settings.
    pub async fn create(&self, name: &str, partition_count: u32) -> v1::Topic {
        let request = v1::CreateTopicRequest {
            name: name.into(),
            partition_count,
            ..Default::default()
        };
        self.create_as(request).await.unwrap()
    }

    pub async fn create_as(&self, request: v1::CreateTopicRequest) -> Result<v1::Topic, Error> {
        Ok(answer(self.topics().create_topic(request).await)?
            .topic
            .unwrap())
    }

    pub async fn describe(&self, name: &str) -> Result<v1::DescribeTopicResponse, Error> {
        answer(
            self.topics()
                .describe_topic(v1::DescribeTopicRequest { name: name.into() })
                .await,
        )
    }

    pub async fn list(&self) -> Vec<v1::Topic> {
        let page = self
            .topics()
            .list_topics(v1::ListTopicsRequest::default())
            .await;
        answer(page).unwrap().topics
    }

    pub async fn resize(&self, name: &str, partition_count: u32) -> Result<v1::Topic, Error> {
        let request = v1::ResizeTopicRequest {
            force: false,
            name: name.into(),
            partition_count,
        };
        Ok(answer(self.topics().resize_topic(request).await)?
            .topic
            .unwrap())
    }

    pub async fn delete(&self, name: &str, topic_id: &str) -> Result<(), Error> {
        let request = v1::DeleteTopicRequest {
            name: name.into(),
            topic_id: topic_id.into(),
        };
        answer(self.topics().delete_topic(request).await).map(drop)
    }

    /// Waits until each of a topic's partitions meets `condition`.
    pub async fn partitions_when(
        &self,
        topic: &str,
        what: &str,
        condition: impl Fn(&Partition) -> bool,
    ) -> Vec<Partition> {
        eventually(what, async || {
            let described = self.describe(topic).await.map_err(|error| error.message)?;
            require(described.partitions, |all| all.iter().all(&condition))
        })
        .await
    }

    /// The node that leads a topic's partition 0.
    pub async fn leader(&self, topic: &str) -> u32 {
        let led = self.partitions_when(topic, "there is a leader", |partition| {
            partition.leader.is_some()
        });
        led.await[0].leader()
    }

    /// The term in which each batch of a topic's partition 0 was stored, from an offset on.
    pub async fn terms(&self, topic: &str, offset: u64) -> Vec<i32> {
        let request = v1::FetchRequest {
            format: v1::Format::Batches.into(),
            ..fetch_request(topic, 0, offset)
        };
        let batches = self.fetch(request).await.unwrap().batches;
        let term = |bytes| millrace_record::Batch::parse(bytes).unwrap().leader_epoch();
        batches.into_iter().map(term).collect()
    }

    /// Each partition's end offset, once all have leaders.
    pub async fn end_offsets(&self, topic: &str) -> Vec<u64> {
        let known = self.partitions_when(topic, "the ends are known", |partition| {
            partition.end_offset.is_some()
        });
        known.await.iter().map(Partition::end_offset).collect()
    }

    pub async fn produce(&self, request: v1::ProduceRequest) -> Result<v1::ProduceResponse, Error> {
        answer(self.records().produce(request).await)
    }

    /// Appends a record for each value, and returns the first one's offset.
    pub async fn append(&self, topic: &str, partition: u32, values: &[&str]) -> u64 {
        let response = self
            .produce(to_partition(topic, partition, text_records(values)))
            .await;
        base_offset(&response.unwrap().results[0])
    }

    /// Appends each of `numbers` as a record of its own, to the partitions in turn.
    pub async fn deal(&self, topic: &str, partitions: u32, numbers: Range<u32>) {
        for number in numbers {
            self.append(topic, number % partitions, &[&number.to_string()])
                .await;
        }
    }

    pub async fn fetch(&self, request: v1::FetchRequest) -> Result<v1::FetchResponse, Error> {
        answer(self.records().fetch(request).await)
    }

    /// Reads until it has passed `offsets`, and checks that the records' offsets count up without a gap.
    pub async fn read_range(
        &self,
        topic: &str,
        partition: u32,
        offsets: Range<u64>,
    ) -> Vec<Record> {
        let (mut records, mut next) = (Vec::new(), offsets.start);
        while next < offsets.end {
            let request = v1::FetchRequest {
                max_wait_ms: 30_000,
                ..fetch_request(topic, partition, next)
            };
            let response = self.fetch(request).await.unwrap();
            assert!(
                !response.records.is_empty(),
                "{topic}-{partition} ends at {next}, not {}",
                offsets.end
            );
            for record in response.records {
                assert_eq!(record.offset, Some(next));
                records.push(record);
                next += 1;
            }
            assert_eq!(response.next_offset, next);
        }
        records
    }

    /// All the records of each partition.
    pub async fn read(&self, topic: &str) -> Vec<Vec<Record>> {
        let mut partitions = Vec::new();
        for (partition, end) in (0..).zip(self.end_offsets(topic).await) {
            partitions.push(self.read_range(topic, partition, 0..end).await);
        }
        partitions
    }

    /// All the values of each partition, as text.
    pub async fn read_values(&self, topic: &str) -> Vec<Vec<String>> {
        self.read(topic)
            .await
            .iter()
            .map(|records| super::values(records))
            .collect()
    }
}

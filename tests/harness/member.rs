//! A group member on generated stubs, which does only what a test tells it to.

use millrace_proto::v1::consume_request::Request;
use millrace_proto::v1::consume_response::Event;
use millrace_proto::v1::{self, ConsumeRequest, ConsumeResponse, Error};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Api, DEADLINE, GROUP, answer, within_deadline};

/// The first message of a member of [`GROUP`] that reads `log`, and whose session never times out.
pub fn join_request() -> v1::Join {
    v1::Join {
        group: GROUP.into(),
        topics: vec!["log".into()],
        session_timeout_ms: 10 * DEADLINE.as_millis() as u32,
        ..Default::default()
    }
}

pub fn topic_partition(topic: &str, partition: u32) -> v1::TopicPartition {
    v1::TopicPartition {
        topic: topic.into(),
        partition,
        topic_id: String::new(),
    }
}

pub fn group_offset(topic: &str, partition: u32, offset: u64) -> v1::GroupOffset {
    v1::GroupOffset {
        previous: None,
        partition: Some(topic_partition(topic, partition)),
        offset,
        metadata: String::new(),
    }
}

/// Partitions of `log`.
pub fn log_partitions(partitions: &[u32]) -> v1::TopicPartitions {
    let partitions = partitions.iter().map(|&it| topic_partition("log", it));
    v1::TopicPartitions {
        partitions: partitions.collect(),
    }
}

/// One `Consume` call. Dropping it breaks the stream.
pub struct Member {
    requests: mpsc::Sender<ConsumeRequest>,
    responses: Streaming<ConsumeResponse>,
}

impl Member {
    /// A call whose first message is `first`.
    pub async fn call(api: &Api, first: Request) -> Self {
        let (requests, queued) = mpsc::channel(16);
        let request = Some(first);
        requests.send(ConsumeRequest { request }).await.unwrap();
        let call = api.groups().consume(ReceiverStream::new(queued)).await;
        Self {
            requests,
            responses: answer(call).unwrap(),
        }
    }

    pub async fn try_join(api: &Api, join: v1::Join) -> Result<Self, Error> {
        let mut member = Self::call(api, Request::Join(join)).await;
        assert!(matches!(member.try_next().await?, Some(Event::Joined(_))));
        Ok(member)
    }

    pub async fn join(api: &Api, join: v1::Join) -> Self {
        Self::try_join(api, join).await.unwrap()
    }

    /// If the call has ended, the responses say why.
    pub async fn send(&self, request: Request) {
        let request = Some(request);
        _ = self.requests.send(ConsumeRequest { request }).await;
    }

    /// The next event, or how the call ended.
    pub async fn try_next(&mut self) -> Result<Option<Event>, Error> {
        let message = within_deadline("the member is told something", self.responses.message());
        let message = answer(message.await.map(tonic::Response::new))?;
        Ok(message.and_then(|message| message.event))
    }

    /// The next event in a few words, as in "assigned 0@0 1@5", "revoked 1" or "records 0@3: a b c".
    pub async fn next(&mut self) -> String {
        let at = |it: &v1::GroupOffset| {
            format!(
                " {}@{}",
                it.partition.as_ref().unwrap().partition,
                it.offset
            )
        };
        let list = |it: v1::TopicPartitions| {
            String::from_iter(it.partitions.iter().map(|it| format!(" {}", it.partition)))
        };
        match self.try_next().await.unwrap() {
            None => "end".into(),
            Some(Event::Assigned(it)) => {
                format!("assigned{}", String::from_iter(it.offsets.iter().map(at)))
            }
            Some(Event::Revoked(it)) => format!("revoked{}", list(it)),
            Some(Event::Lost(it)) => format!("lost{}", list(it)),
            Some(Event::Records(it)) => {
                let values = super::values(&it.records).join(" ");
                format!("records{}: {values}", at(&it.next.unwrap()))
            }
            Some(Event::Sought(it)) => match it.result.unwrap() {
                v1::sought::Result::Offset(offset) => format!("sought {offset}"),
                v1::sought::Result::Error(error) => format!("not sought: {:?}", error.code()),
            },
            Some(Event::PartitionError(it)) => {
                format!("unreadable: {:?}", it.error.unwrap().code())
            }
            Some(other) => format!("{other:?}"),
        }
    }

    /// Commits. The answer must be the next event.
    pub async fn commit(&mut self, offsets: Vec<v1::GroupOffset>) -> Result<(), Error> {
        self.send(Request::Commit(v1::Commit { offsets })).await;
        match self.try_next().await? {
            Some(Event::Committed(committed)) => committed.error.map_or(Ok(()), Err),
            other => panic!("the commit was answered with {other:?}"),
        }
    }

    /// Checks that nothing is sent in the time that a commit takes.
    pub async fn is_left_alone(&mut self) {
        self.commit(Vec::new()).await.unwrap();
    }
}

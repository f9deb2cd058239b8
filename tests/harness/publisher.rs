//! A published stream on generated stubs, which does only what a test tells it to.

use millrace_proto::v1::{self, Error, PublishRequest, PublishResponse, Record};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Response, Streaming};

use super::{Api, answer, within_deadline};

pub async fn new_producer(api: &Api) -> i64 {
    let created = api
        .records()
        .create_producer(v1::CreateProducerRequest {})
        .await;
    answer(created).unwrap().producer_id
}

pub fn publication(
    topic: &str,
    producer_id: i64,
    sequence: u64,
    records: &[Record],
) -> PublishRequest {
    PublishRequest {
        topic: topic.into(),
        producer_id,
        sequence,
        records: records.into(),
    }
}

/// One `Publish` call. Dropping it breaks the stream.
pub struct Publisher {
    requests: Option<mpsc::UnboundedSender<PublishRequest>>,
    responses: Streaming<PublishResponse>,
    pub acknowledged: u64,
}

impl Publisher {
    pub async fn call(api: &Api) -> Self {
        let (requests, queued) = mpsc::unbounded_channel();
        let call = api
            .records()
            .publish(UnboundedReceiverStream::new(queued))
            .await;
        Self {
            requests: Some(requests),
            responses: answer(call).unwrap(),
            acknowledged: 0,
        }
    }

    /// Makes a whole call, and returns how far it was acknowledged and how it ended.
    pub async fn send_all(
        api: &Api,
        requests: impl IntoIterator<Item = PublishRequest>,
    ) -> (u64, Result<(), Error>) {
        let mut publisher = Self::call(api).await;
        requests.into_iter().for_each(|it| publisher.send(it));
        publisher.requests = None;
        let ending = publisher.until(u64::MAX).await;
        (publisher.acknowledged, ending)
    }

    /// If the call has ended, the responses say why.
    pub fn send(&self, request: PublishRequest) {
        _ = self.requests.as_ref().unwrap().send(request);
    }

    /// Reads one response. Returns false if the call has ended well instead.
    pub async fn next(&mut self) -> Result<bool, Error> {
        let Some(response) = answer(self.responses.message().await.map(Response::new))? else {
            return Ok(false);
        };
        assert!(response.acknowledged >= self.acknowledged);
        self.acknowledged = response.acknowledged;
        Ok(true)
    }

    /// Reads until the records before `number` are acknowledged, or the call ends.
    pub async fn until(&mut self, number: u64) -> Result<(), Error> {
        within_deadline("the records are acknowledged", async {
            while self.acknowledged < number && self.next().await? {}
            Ok(())
        })
        .await
    }
}

//! `RecordService`. Writes go on in `produce`, and reads in `fetch`.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use millrace_broker::{Error, Target};
use millrace_proto::v1::record_service_server::RecordService;
use millrace_proto::v1::{
    CreateProducerRequest, CreateProducerResponse, FetchRequest, FetchResponse, FetchStreamRequest,
    FetchStreamResponse, ListOffsetsRequest, ListOffsetsResponse, PartitionOffset, ProduceRequest,
    ProduceResponse, ProduceStreamRequest, ProduceStreamResponse, list_offsets_request,
    partition_offset,
};
use tonic::{Request, Response, Status, Streaming};

use crate::convert::{self, status};
use crate::{Front, Reply, fetch, produce, wire};

/// The most partitions that one ListOffsets may name.
const MAX_LISTED_PARTITIONS: usize = 10_000;

#[tonic::async_trait]
impl RecordService for Front {
    type ProduceStreamStream = BoxStream<'static, Result<ProduceStreamResponse, Status>>;
    type FetchStreamStream = BoxStream<'static, Result<FetchStreamResponse, Status>>;

    async fn produce(&self, request: Request<ProduceRequest>) -> Reply<ProduceResponse> {
        produce::once(&self.0, request.into_inner())
            .await
            .map(Response::new)
            .map_err(status)
    }

    async fn produce_stream(
        &self,
        requests: Request<Streaming<ProduceStreamRequest>>,
    ) -> Reply<Self::ProduceStreamStream> {
        Ok(Response::new(
            produce::stream(self.0.clone(), requests.into_inner()).boxed(),
        ))
    }

    async fn create_producer(
        &self,
        _: Request<CreateProducerRequest>,
    ) -> Reply<CreateProducerResponse> {
        let producer_id = self.0.cluster().new_producer_id().await.map_err(status)?;
        Ok(Response::new(CreateProducerResponse { producer_id }))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Reply<FetchResponse> {
        let outflow = wire::caller(request.extensions()).outflow;
        let fetched = fetch::once(&self.0, outflow, request.into_inner()).await;
        let (response, unsent) = fetched.map_err(status)?;
        let mut response = Response::new(response);
        response.extensions_mut().insert(Arc::new(unsent));
        Ok(response)
    }

    async fn fetch_stream(
        &self,
        requests: Request<Streaming<FetchStreamRequest>>,
    ) -> Reply<Self::FetchStreamStream> {
        let outflow = wire::caller(requests.extensions()).outflow;
        let responses = fetch::stream(&self.0, outflow, requests.into_inner()).await?;
        Ok(Response::new(responses.boxed()))
    }

    async fn list_offsets(
        &self,
        request: Request<ListOffsetsRequest>,
    ) -> Reply<ListOffsetsResponse> {
        let ListOffsetsRequest {
            topic,
            partitions,
            target,
            topic_id,
        } = request.into_inner();
        if partitions.len() > MAX_LISTED_PARTITIONS {
            return Err(status(Error::invalid(format!(
                "name at most {MAX_LISTED_PARTITIONS} partitions, or none for all"
            ))));
        }
        let target = match target {
            Some(list_offsets_request::Target::Timestamp(timestamp)) => Target::Time(timestamp),
            Some(list_offsets_request::Target::Position(position)) => {
                convert::position(position).map_err(status)?
            }
            None => Target::End,
        };
        let topic = convert::topic_name(topic, &topic_id).map_err(status)?;
        let found = self
            .0
            .find_offsets(&topic, partitions, target)
            .await
            .map_err(status)?;
        let offsets = found.into_iter().map(|(partition, found)| PartitionOffset {
            partition,
            timestamp: found.as_ref().ok().and_then(|found| found.timestamp),
            result: Some(match found {
                Ok(found) => partition_offset::Result::Offset(found.offset),
                Err(error) => partition_offset::Result::Error(convert::error(error)),
            }),
        });
        Ok(Response::new(ListOffsetsResponse {
            offsets: offsets.collect(),
        }))
    }
}

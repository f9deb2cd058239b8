//! `RecordService`. Writes go on in `produce` and `publish`, and reads in `fetch`.

use std::sync::Arc;

use millrace_broker::{Error, Target};
use millrace_proto::v1::record_service_server::RecordService;
use millrace_proto::v1::{
    CreateProducerRequest, CreateProducerResponse, FetchRequest, FetchResponse, FetchStreamRequest,
    FetchStreamResponse, ListOffsetsRequest, ListOffsetsResponse, PartitionOffset, ProduceRequest,
    ProduceResponse, ProduceStreamRequest, ProduceStreamResponse, PublishRequest, PublishResponse,
    list_offsets_request, partition_offset,
};
use tonic::{Request, Response, Streaming};

use crate::convert::{self, status};
use crate::streams::{self, Messages};
use crate::{Front, Reply, fetch, produce, publish, wire};

/// The most partitions that one ListOffsets may name.
const MAX_LISTED_PARTITIONS: usize = 10_000;

#[tonic::async_trait]
impl RecordService for Front {
    type ProduceStreamStream = Messages<ProduceStreamResponse>;
    type PublishStream = Messages<PublishResponse>;
    type FetchStreamStream = Messages<FetchStreamResponse>;

    async fn produce(&self, request: Request<ProduceRequest>) -> Reply<ProduceResponse> {
        let access = wire::access(&request)?;
        let response = produce::once(&access, request.into_inner()).await;
        response.map(Response::new).map_err(status)
    }

    async fn produce_stream(
        &self,
        requests: Request<Streaming<ProduceStreamRequest>>,
    ) -> Reply<Self::ProduceStreamStream> {
        let access = wire::access(&requests)?;
        let receive_budget = streams::caller(requests.extensions()).receive_budget;
        let responses = produce::stream(access, receive_budget, streams::requests(requests));
        Ok(streams::respond(responses))
    }

    async fn publish(
        &self,
        requests: Request<Streaming<PublishRequest>>,
    ) -> Reply<Self::PublishStream> {
        let access = wire::access(&requests)?;
        let receive_budget = streams::caller(requests.extensions()).receive_budget;
        let responses = publish::stream(access, receive_budget, streams::sized_requests(requests));
        Ok(streams::respond(responses))
    }

    async fn create_producer(
        &self,
        request: Request<CreateProducerRequest>,
    ) -> Reply<CreateProducerResponse> {
        let access = wire::access(&request)?;
        let producer_id = access.records().new_producer_id().await.map_err(status)?;
        Ok(Response::new(CreateProducerResponse { producer_id }))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Reply<FetchResponse> {
        let access = wire::access(&request)?;
        let send_budget = streams::caller(request.extensions()).send_budget;
        let fetched = fetch::once(&access, send_budget, request.into_inner()).await;
        let (response, unsent) = fetched.map_err(status)?;
        let mut response = Response::new(response);
        response.extensions_mut().insert(Arc::new(unsent));
        Ok(response)
    }

    async fn fetch_stream(
        &self,
        requests: Request<Streaming<FetchStreamRequest>>,
    ) -> Reply<Self::FetchStreamStream> {
        let access = wire::access(&requests)?;
        let send_budget = streams::caller(requests.extensions()).send_budget;
        let responses = fetch::stream(&access, send_budget, streams::requests(requests)).await?;
        Ok(streams::respond(responses))
    }

    async fn list_offsets(
        &self,
        request: Request<ListOffsetsRequest>,
    ) -> Reply<ListOffsetsResponse> {
        let access = wire::access(&request)?;
        let asked = request.into_inner();
        if asked.partitions.len() > MAX_LISTED_PARTITIONS {
            return Err(status(Error::invalid(format!(
                "name at most {MAX_LISTED_PARTITIONS} partitions, or none for all"
            ))));
        }
        let target = match asked.target {
            Some(list_offsets_request::Target::Timestamp(timestamp)) => Target::Time(timestamp),
            Some(list_offsets_request::Target::Position(position)) => {
                convert::position(position).map_err(status)?
            }
            None => Target::End,
        };
        let topic = convert::topic_name(asked.topic, &asked.topic_id).map_err(status)?;
        let isolation = convert::isolation(asked.isolation).map_err(status)?;
        let records = access.records();
        let found = records.find_offsets(&topic, asked.partitions, target, isolation);
        let found = found.await.map_err(status)?;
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

//! WriteTxnMarkers, as `kafka-transactions abort` sends it.
//!
//! Only a coordinator writes markers. It is told to abort the whole transaction, so that no part can commit.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use millrace_broker::Topic;

use crate::call::Call;
use crate::codes::{code, of_partition};
use crate::fault::Fault;

pub async fn write_txn_markers(
    call: &Call,
    request: WriteTxnMarkersRequest,
) -> Result<WriteTxnMarkersResponse, Fault> {
    let mut response = WriteTxnMarkersResponse::default();
    let transactions = call.access.transactions();
    for marker in &request.markers {
        let mut result = WritableTxnMarkerResult::default();
        for asked in &marker.topics {
            let topic = transactions.topic_to_abort_in(&asked.name).await;
            let topic = topic.map_err(|error| of_partition(&error));
            let mut answer = WritableTxnMarkerTopicResult::default();
            for &index in &asked.partition_indexes {
                let aborted = abort_for(call, marker, &topic, index).await;
                let outcome = WritableTxnMarkerPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(code(&aborted));
                answer.partitions.push(outcome);
            }
            result.topics.push(answer.with_name(asked.name.clone()));
        }
        result.producer_id = marker.producer_id;
        response.markers.push(result);
    }
    Ok(response)
}

async fn abort_for(
    call: &Call,
    marker: &WritableTxnMarker,
    topic: &Result<Arc<Topic>, ResponseError>,
    index: i32,
) -> Result<(), ResponseError> {
    let led = call.led(topic, index, -1)?;
    if marker.transaction_result {
        return Err(ResponseError::InvalidRequest);
    }
    let producer = (marker.producer_id.0, marker.producer_epoch);
    let transactions = call.access.transactions();
    let aborted = transactions.abort_in_partition(&led.topic, led.partition, producer);
    aborted.await.map_err(|error| of_partition(&error))
}

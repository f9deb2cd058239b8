//! WriteTxnMarkers, as `kafka-transactions abort` sends it.
//!
//! Only a coordinator writes markers. So this has it abort the whole transaction, which then cannot commit in part.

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
    for marker in &request.markers {
        let mut result = WritableTxnMarkerResult::default();
        for asked in &marker.topics {
            let topic = call
                .access
                .transactions()
                .topic_to_abort_in(&asked.name)
                .await;
            let topic = topic.map_err(|error| of_partition(&error));
            let mut answer = WritableTxnMarkerTopicResult::default();
            for &index in &asked.partition_indexes {
                let aborted = abort_for(call, marker, &topic, index).await;
                answer.partitions.push(
                    WritableTxnMarkerPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(code(&aborted)),
                );
            }
            result.topics.push(answer.with_name(asked.name.clone()));
        }
        response
            .markers
            .push(result.with_producer_id(marker.producer_id));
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
    let aborted =
        call.access
            .transactions()
            .abort_in_partition(&led.topic, led.partition, producer);
    aborted.await.map_err(|error| of_partition(&error))
}

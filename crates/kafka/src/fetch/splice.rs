//! Puts batches into a fetch response that was encoded without them, so that they reach the socket uncopied.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::protocol::Encodable;

use crate::fault::Fault;
use crate::frame::Envelope;

/// From this version on lengths are varints, and each structure ends in a count of tagged fields. A topic has
/// none, and nor has a partition with batches.
const FLEXIBLE: i16 = 12;

/// The parts of the frame. `batches` has a list for each partition, in the response's order.
pub fn splice(
    envelope: Envelope,
    response: &FetchResponse,
    mut batches: Vec<Vec<Bytes>>,
) -> Result<Vec<Bytes>, Fault> {
    let version = envelope.version;
    let mut frame = envelope.encode(response, usize::MAX)?;
    let (tag_bytes, length_bytes) = if version >= FLEXIBLE { (1, 1) } else { (0, 4) };
    let unwritable = |cause| Fault::Unwritable(format!("{cause}"));
    // Partitions end their topic and records end their partition, so places are found from the end, and parts too.
    let bare = FetchResponse::default();
    let endpoints = response.node_endpoints.clone();
    let with_endpoints = bare.clone().with_node_endpoints(endpoints);
    let endpoint_bytes = with_endpoints.compute_size(version).map_err(unwritable)?
        - bare.compute_size(version).map_err(unwritable)?;
    let mut parts = Vec::new();
    let mut topic_end = frame.len() - tag_bytes - endpoint_bytes;
    for topic in response.responses.iter().rev() {
        let mut partition_end = topic_end - tag_bytes;
        for partition in topic.partitions.iter().rev() {
            let batches = batches.pop().unwrap_or_default();
            if let bytes @ 1.. = batches.iter().map(Bytes::len).sum::<usize>() {
                parts.push(frame.split_off(partition_end - tag_bytes));
                debug_assert!(
                    frame.ends_with(&length(0, version)),
                    "a partition has empty records and no tagged fields"
                );
                frame.truncate(frame.len() - length_bytes);
                parts.extend(batches.into_iter().rev());
                parts.push(length(bytes, version));
            }
            partition_end -= partition.compute_size(version).map_err(unwritable)?;
        }
        topic_end -= topic.compute_size(version).map_err(unwritable)?;
    }
    parts.push(frame.slice(4..));
    let bytes: usize = parts.iter().map(Bytes::len).sum();
    let bytes = i32::try_from(bytes).map_err(|_| Fault::TooLarge(bytes))?;
    parts.push(Bytes::copy_from_slice(&bytes.to_be_bytes()));
    parts.reverse();
    Ok(parts)
}

fn length(bytes: usize, version: i16) -> Bytes {
    let mut field = BytesMut::new();
    match version {
        FLEXIBLE.. => prost::encoding::encode_varint(bytes as u64 + 1, &mut field),
        _ => field.put_u32(bytes as u32),
    }
    field.freeze()
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::ApiKey;
    use kafka_protocol::messages::fetch_response::{
        FetchableTopicResponse, NodeEndpoint, PartitionData,
    };

    use super::*;
    use crate::apis::APIS;
    use crate::codes::text;

    #[test]
    fn the_parts_are_what_the_library_would_encode_in_every_version() {
        let api = APIS.iter().find(|api| api.key == ApiKey::Fetch).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for version in api.versions.clone().cycle().take(300) {
            let (mut response, mut batches) = (FetchResponse::default(), Vec::new());
            for _ in 0..random.usize(..4) {
                let partitions = (0..random.i32(0..4))
                    .map(|index| PartitionData::default().with_partition_index(index));
                let topic = FetchableTopicResponse::default().with_partitions(partitions.collect());
                let name = text("t".repeat(random.usize(1..200)));
                response.responses.push(topic.with_topic(name));
            }
            if version >= 16 {
                response.node_endpoints = vec![NodeEndpoint::default(); random.usize(..3)];
            }
            let mut whole = response.clone();
            for partition in whole.responses.iter_mut().flat_map(|it| &mut it.partitions) {
                let own = (0..random.usize(..3))
                    .map(|_| Bytes::from(vec![random.u8(..); random.usize(1..200)]));
                let own = Vec::from_iter(own);
                partition.records = Some(own.concat().into());
                batches.push(own);
            }
            let envelope = Envelope {
                key: api.key,
                version,
                correlation_id: 7,
            };
            let spliced = splice(envelope, &response, batches).unwrap().concat();
            let expected = envelope.encode(&whole, usize::MAX).unwrap();
            assert_eq!(spliced, expected, "{version}");
        }
    }
}

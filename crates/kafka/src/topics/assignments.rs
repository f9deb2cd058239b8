//! The counts and the nodes that a request gives to new partitions.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{
    InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor, InvalidRequest,
};
use kafka_protocol::messages::BrokerId;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use millrace_broker::{Assignment, Topic};
use millrace_record::NodeId;

use crate::codes::Refused;

/// A count that the client leaves to the cluster.
const DEFAULT: i32 = -1;

/// The numbers of partitions and of replicas, where they are given.
pub fn counts_of(asked: &CreatableTopic) -> Result<(Option<u32>, Option<u32>), Refused> {
    let count = |count: i32, what: &str, code| match count {
        DEFAULT => Ok(None),
        1.. => Ok(Some(count as u32)),
        _ => Err(Refused::new(
            code,
            format!("a topic cannot have {count} {what}; ask for 1 or more, or -1 for the default"),
        )),
    };
    let factor = asked.replication_factor.into();
    let replicas = count(factor, "replicas", InvalidReplicationFactor)?;
    let partitions = count(asked.num_partitions, "partitions", InvalidPartitions)?;
    Ok((partitions, replicas))
}

fn nodes(brokers: &[BrokerId]) -> Result<Vec<NodeId>, Refused> {
    let nodes = brokers.iter().map(|it| it.0.try_into().map(NodeId));
    let nodes = nodes.collect::<Result<_, _>>();
    nodes.map_err(|_| Refused::new(InvalidReplicaAssignment, "a node's id cannot be negative"))
}

pub fn of_new_topic(asked: &CreatableTopic) -> Result<Assignment, Refused> {
    let counts = (asked.num_partitions, asked.replication_factor.into());
    if !asked.assignments.is_empty() && counts != (DEFAULT, DEFAULT) {
        let message = "the request gives both an assignment and a count; give one or the other";
        return Err(Refused::new(InvalidRequest, message));
    }
    let given = asked.assignments.iter();
    let by_index = BTreeMap::from_iter(given.map(|it| (it.partition_index, &it.broker_ids)));
    let expected = 0..asked.assignments.len() as i32;
    if !by_index.keys().copied().eq(expected) {
        let message = "the assignment skips or repeats a partition; number them from 0 on";
        return Err(Refused::new(InvalidReplicaAssignment, message));
    }
    let partitions = by_index.into_values().map(|brokers| nodes(brokers));
    partitions.collect::<Result<_, _>>().map(Assignment)
}

pub fn of_growth(asked: &CreatePartitionsTopic, topic: &Topic) -> Result<Assignment, Refused> {
    let Some(given) = &asked.assignments else {
        return Ok(Assignment::default());
    };
    let added = (asked.count as usize).saturating_sub(topic.partitions.len());
    let replicas = topic.replica_count() as usize;
    // A topic that was created with two replicas has three, so its owner may know of two alone.
    let fits = |count| count == replicas || (count, replicas) == (2, 3);
    if given.len() != added || !given.iter().all(|it| fits(it.broker_ids.len())) {
        let message = format!("give {replicas} nodes for each of the {added} new partitions");
        return Err(Refused::new(InvalidReplicaAssignment, message));
    }
    let partitions = given.iter().map(|it| nodes(&it.broker_ids));
    partitions.collect::<Result<_, _>>().map(Assignment)
}

//! How many replicas the coordinator and the topics that took the default are to have, as the cluster gains nodes.

use crate::state::{SHARD_REPLICAS, State};
use crate::wire::{Founding, GrowTopics, ReplicaOrigin};
use crate::{Feature, Topic};

/// A topic has this many replicas unless its owner names a number, or there are fewer nodes.
pub const DEFAULT_REPLICAS: usize = 3;
/// The coordinator survives the loss of two nodes wherever the metadata and a topic can.
const WIDE_SHARD_REPLICAS: usize = 5;

pub fn shard_replicas(state: &State) -> usize {
    // An older release that came to lead the metadata would take the added replicas away again.
    match state.supports(Feature::Level4) && state.staying_nodes() >= WIDE_SHARD_REPLICAS {
        true => WIDE_SHARD_REPLICAS,
        false => SHARD_REPLICAS,
    }
}

/// Whether a topic took the default in a cluster that was too small for it, and the cluster has the nodes now.
pub fn is_due(topic: &Topic, state: &State, founding: &Founding) -> bool {
    (topic.replicas as usize) < DEFAULT_REPLICAS
        && state.staying_nodes() >= DEFAULT_REPLICAS
        && state.supports(Feature::Level4)
        && match topic.replica_origin {
            ReplicaOrigin::Default => true,
            ReplicaOrigin::Chosen => false,
            // A replica on every node is what the default gave. Fewer than that must have been asked for.
            ReplicaOrigin::Unrecorded => {
                topic.replicas as usize >= nodes_at_creation(topic, state, founding)
            }
        }
}

/// The command that raises the number of replicas of every topic that is due, if any is.
pub fn due_topics(state: &State, founding: &Founding) -> Option<GrowTopics> {
    let topics = state.topics.values();
    let due = topics.filter(|topic| is_due(topic, state, founding));
    let ids = Vec::from_iter(due.map(|topic| topic.id.to_string()));
    (!ids.is_empty()).then_some(GrowTopics {
        ids,
        replicas: DEFAULT_REPLICAS as u32,
    })
}

/// Topics and the metadata's replicas take their ids from one sequence, which shows whether a node or a topic came
/// first.
fn nodes_at_creation(topic: &Topic, state: &State, founding: &Founding) -> usize {
    let members = state.metadata.members.iter();
    let earlier = members.filter(|member| member.replica.0 < topic.serial());
    earlier.count().max(founding.incarnations.len())
}

#[cfg(test)]
mod tests {
    use millrace_record::TopicId;

    use super::*;
    use crate::state::LEVEL;
    use crate::wire::command::Kind;
    use crate::wire::{AlterTopic, CreateTopic, NodeRecord, Placement};

    fn node(id: u32) -> NodeRecord {
        NodeRecord {
            id,
            incarnation: format!("first {id}"),
            max_level: LEVEL,
            ..NodeRecord::default()
        }
    }

    fn create(state: &mut State, name: &str, nodes: &[u32], origin: ReplicaOrigin) {
        let create = CreateTopic {
            id: TopicId::random().to_string(),
            name: name.into(),
            partitions: vec![Placement {
                nodes: nodes.into(),
            }],
            replica_origin: origin.into(),
            ..CreateTopic::default()
        };
        state.apply(Kind::CreateTopic(create)).unwrap();
    }

    #[test]
    fn only_topics_that_took_the_default_grow_and_only_once_there_are_three_nodes() {
        let founding = Founding {
            incarnations: [(1, node(1).incarnation)].into(),
            ..Founding::default()
        };
        let mut state = State::founded(&founding);
        state.apply(Kind::RegisterNode(node(1))).unwrap();
        create(&mut state, "chosen", &[1], ReplicaOrigin::Chosen);
        create(&mut state, "chosen-late", &[1], ReplicaOrigin::Default);
        create(&mut state, "default", &[1], ReplicaOrigin::Default);
        create(&mut state, "old-1-of-1", &[1], ReplicaOrigin::Unrecorded);
        state.apply(Kind::AdmitNode(node(2))).unwrap();
        create(&mut state, "old-1-of-2", &[1], ReplicaOrigin::Unrecorded);
        create(&mut state, "old-2-of-2", &[1, 2], ReplicaOrigin::Unrecorded);
        assert_eq!(due_topics(&state, &founding), None);

        state.apply(Kind::AdmitNode(node(3))).unwrap();
        let growth = due_topics(&state, &founding).unwrap();
        let overtaking = AlterTopic {
            id: state.topics["chosen-late"].id.to_string(),
            replicas: Some(1),
            chooses_replicas: true,
            ..AlterTopic::default()
        };
        state.apply(Kind::AlterTopic(overtaking)).unwrap();
        state.apply(Kind::GrowTopics(growth)).unwrap();

        let state = State::restore(&state.export()).unwrap();
        let grown = state.topics.values().filter(|topic| topic.replicas == 3);
        assert_eq!(
            Vec::from_iter(grown.map(|topic| topic.name.as_str())),
            ["default", "old-1-of-1", "old-2-of-2"]
        );
        assert_eq!(due_topics(&state, &founding), None);
    }
}

//! Chooses nodes for new partitions. The choice travels in the command, so releases may choose differently.

use millrace_record::NodeId;

/// What a node holds already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCounts {
    /// Partitions that prefer the node as their leader.
    pub leaders: u32,
    pub replicas: u32,
}

impl ReplicaCounts {
    /// The counts with one more replica, which has this rank among its partition's.
    pub fn with(self, rank: usize) -> Self {
        Self {
            leaders: self.leaders + u32::from(rank == 0),
            replicas: self.replicas + 1,
        }
    }
}

/// A node that could take replicas.
pub struct Candidate {
    pub node: NodeId,
    /// The node is up, and has free space.
    pub up: bool,
    /// Empty if the node names no rack.
    pub rack: String,
    /// In all topics.
    pub load: ReplicaCounts,
    /// In the topic that is being placed, whose own spread comes first.
    pub in_topic: ReplicaCounts,
}

/// The nodes of each of `count` partitions, preferred leader first. A node that is down is used only if it must be,
/// and so is a second node in a rack.
pub fn place(mut nodes: Vec<Candidate>, count: u32, replicas: usize) -> Vec<Vec<NodeId>> {
    let place_one = |_| {
        nodes.sort_by_key(|node| {
            let load = (node.in_topic.leaders, node.load.leaders, node.load.replicas);
            (!node.up, load, node.node)
        });
        let (leader, followers) = nodes.split_first_mut().expect("a cluster has a node");
        // Ties go to those that will lead last, because the other nodes are about to get a replica anyway.
        followers.reverse();
        followers.sort_by_key(|node| (!node.up, node.in_topic.replicas, node.load.replicas));
        for next in 0..replicas - 1 {
            let (chosen, rest) = followers.split_at_mut(next);
            let crowding = |node: &Candidate| {
                let others = chosen.iter().chain([&*leader]);
                let beside = others.filter(|it| it.rack == node.rack && !node.rack.is_empty());
                (!node.up, beside.count())
            };
            let best = (0..rest.len()).min_by_key(|&index| crowding(&rest[index]));
            rest[..=best.unwrap_or(0)].rotate_right(1);
        }
        let followers = &mut followers[..replicas - 1];
        // The successor differs from one partition to the next, so a dead node's partitions spread over the rest.
        followers.sort_by_key(|node| node.node);
        followers.rotate_left(leader.load.leaders as usize % (replicas - 1).max(1));
        leader.load.leaders += 1;
        leader.in_topic.leaders += 1;
        let chosen = nodes[..replicas].iter_mut().map(|node| {
            node.load.replicas += 1;
            node.in_topic.replicas += 1;
            node.node
        });
        chosen.collect()
    };
    (0..count).map(place_one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(count: u32) -> Vec<Candidate> {
        let node = |id| Candidate {
            node: NodeId(id),
            up: true,
            rack: String::new(),
            load: ReplicaCounts::default(),
            in_topic: ReplicaCounts::default(),
        };
        (0..count).map(node).collect()
    }

    fn spread<'a>(nodes: u32, chosen: impl Iterator<Item = &'a NodeId>) -> u32 {
        let mut counts = vec![0; nodes as usize];
        chosen.for_each(|node| counts[node.0 as usize] += 1);
        counts.iter().max().unwrap() - counts.iter().min().unwrap()
    }

    #[test]
    fn leaders_and_replicas_are_spread_evenly_on_distinct_nodes() {
        for size in 1..=7 {
            for replicas in 1..=size as usize {
                for count in 1..40 {
                    let placed = place(nodes(size), count, replicas);
                    assert!(placed.iter().all(|nodes| nodes.len() == replicas && spread(size, nodes.iter()) <= 1));
                    assert!(spread(size, placed.iter().map(|nodes| &nodes[0])) <= 1);
                    assert!(
                        spread(size, placed.iter().flatten()) <= 1 + u32::from(size > 3),
                        "{size} {replicas} {count}"
                    );
                }
            }
        }
    }

    #[test]
    fn replicas_go_to_different_racks() {
        let mut nodes = nodes(7);
        nodes
            .iter_mut()
            .for_each(|node| node.rack = (node.node.0 / 3).to_string());
        for nodes in place(nodes, 20, 3) {
            let mut racks: Vec<_> = nodes.iter().map(|node| node.0 / 3).collect();
            racks.sort_unstable();
            assert_eq!(racks, [0, 1, 2]);
        }
    }

    #[test]
    fn a_nodes_partitions_have_different_successors() {
        let placed = place(nodes(3), 6, 3);
        let led = placed.iter().filter(|nodes| nodes[0] == NodeId(0));
        let successors = led.map(|nodes| nodes[1].0);
        assert_eq!(successors.collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn a_node_that_is_down_leads_nothing_and_holds_only_what_it_must() {
        for replicas in [2, 3] {
            let mut nodes = nodes(3);
            nodes[0].up = false;
            for nodes in place(nodes, 6, replicas) {
                assert_ne!(nodes[0], NodeId(0));
                assert_eq!(nodes.contains(&NodeId(0)), replicas == 3);
            }
        }
    }
}

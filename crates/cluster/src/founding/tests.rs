use super::*;

fn node(node: u32) -> Introduction {
    let peers = (1..=3)
        .map(|node| (node, format!("host{node}:1")))
        .collect();
    Introduction {
        node,
        incarnation: format!("first {node}"),
        peers,
        uptime_ms: LISTENING_MS,
        ..Introduction::default()
    }
}

fn answers<const N: usize>(others: [Introduction; N]) -> BTreeMap<u32, Introduction> {
    others
        .into_iter()
        .map(|other| (other.node, other))
        .collect()
}

/// Node `id`, once nodes 1 to 3 have founded a cluster.
fn member(id: u32) -> Introduction {
    let Next::Record(founding) = node(1).decide(&answers([node(2), node(3)])).unwrap() else {
        panic!("the lowest id founds");
    };
    Introduction {
        founding: Some(founding),
        ..node(id)
    }
}

#[test]
fn only_the_lowest_id_founds_and_only_once_all_have_answered() {
    assert_eq!(node(1).decide(&answers([node(2)])).unwrap(), Next::Wait);
    assert_eq!(
        node(2).decide(&answers([node(1), node(3)])).unwrap(),
        Next::Wait
    );
    let fresh = Introduction {
        uptime_ms: LISTENING_MS - 1,
        ..node(3)
    };
    assert_eq!(
        node(1).decide(&answers([node(2), fresh])).unwrap(),
        Next::Wait
    );
    let member = member(2);
    let founding = member.founding.clone().unwrap();
    assert_eq!(founding.incarnations[&3], "first 3");
    assert_eq!(
        node(3).decide(&answers([member])).unwrap(),
        Next::Record(founding)
    );
}

#[test]
fn two_wiped_nodes_found_no_second_cluster() {
    let wiped = |id| Introduction {
        incarnation: "second".into(),
        ..node(id)
    };
    assert_eq!(wiped(1).decide(&answers([wiped(2)])).unwrap(), Next::Wait);
    assert_eq!(
        wiped(1).decide(&answers([wiped(2), member(3)])).unwrap(),
        Next::Apply(3)
    );
}

#[test]
fn no_cluster_is_founded_with_a_node_that_has_set_a_folder_aside() {
    let damaged = |id| Introduction {
        was_member: true,
        ..node(id)
    };
    assert_eq!(
        damaged(1).decide(&answers([node(2), node(3)])).unwrap(),
        Next::Wait
    );
    assert_eq!(
        node(1).decide(&answers([node(2), damaged(3)])).unwrap(),
        Next::Wait
    );
}

#[test]
fn of_two_nodes_with_different_lines_the_later_stops_and_the_earlier_waits() {
    let mut later = Introduction {
        uptime_ms: 1,
        ..node(2)
    };
    later.peers.remove(&3);
    assert!(matches!(
        later.decide(&answers([node(1)])),
        Err(JoinError::DifferentPeers { .. })
    ));
    assert_eq!(
        node(1).decide(&answers([later, node(3)])).unwrap(),
        Next::Wait
    );
}
